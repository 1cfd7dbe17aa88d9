"""Figures as tables, for the terminal, notebooks, the page and the card alike."""

from collections.abc import Sequence

from compress.display import Table, size
from compress.eval.records import Protocol, Score, Speed, TaskScore

WORST_LAYERS = 5
ABSENT = "–"


def figure(score: Score, name: str, form: str) -> str:
    value, error = getattr(score, name), getattr(score, f"{name}_stderr")
    if value is None:
        return ABSENT
    form = ".2e" if value >= 1e6 else form
    return f"{value:{form}}" + (f" ±{error:{form}}" if error else "")


def accuracy_table(scores: Sequence[Score], protocol: Protocol, notes: Sequence[str]) -> Table:
    forms = {"kl": ".4f", "kl_median": ".4f", "kl_p99": ".3f"}
    forms |= {"perplexity": ".2f", "top1_agreement": ".1%"}
    rows = [
        [
            score.name,
            size(score.weight_bytes) if score.weight_bytes else ABSENT,
            *(figure(score, name, form) for name, form in forms.items()),
        ]
        for score in scores
    ]
    header = ("Model", "Size", "KL", "Median KL", "99% KL", "Perplexity", "Top-1 agreement")
    scored = (
        f"Scored on {protocol.windows} windows of {protocol.window} tokens: {protocol.text}. "
        "KL is in nats a token, and ± is one standard error."
    )
    if protocol.decoded_tokens:
        scored += f" Only each window's last {protocol.decoded_tokens} count, decoded one by one."
    caches = [
        f"{score.name}'s KV cache is {score.kv.spec}: {score.kv.bits_per_value:.2f} bits a value."
        for score in scores
        if score.kv
    ]
    return Table(header, rows, [scored, *caches, *notes], "Accuracy")


def retrieval_table(scores: Sequence[Score]) -> Table:
    rows = [
        (
            *(score.name, str(cell.length), f"{cell.depth:.0%}"),
            f"{cell.first:.0%} ({cell.ordinary_first:.0%})",
            f"{cell.second:.0%} ({cell.ordinary_second:.0%})",
        )
        for score in scores
        for cell in (score.kv.retrieval if score.kv else ())
    ]
    note = (
        "Two numbers are hidden in the text, and asked for in turn on one cache. "
        "In brackets is the same model with its ordinary cache."
    )
    header = ("Model", "Length", "Depth", "First question", "Second question")
    return Table(header, rows, [note], "Retrieval")


def task_table(scores: Sequence[Score]) -> Table:
    def row(name: str, task: TaskScore) -> list[str]:
        cells = [f"{task.task}, {task.metric}", name]
        cells.append(ABSENT if task.score is None else f"{task.score:.4f}")
        if task.difference is None:
            return [*cells, "", "", "", ""]
        better = (task.difference > 0) == task.higher_is_better
        return [
            *cells,
            f"{task.difference:+.4f}",
            "{:+.4f} to {:+.4f}".format(*i) if (i := task.confidence_interval) else ABSENT,
            ABSENT if task.flipped is None else f"{task.flipped:.1%}",
            "within noise" if task.within_noise else "better" if better else "worse",
        ]

    rows = [row(score.name, task) for score in scores for task in score.tasks]
    counts = {task.task: task.questions for score in scores for task in score.tasks}
    note = f"Questions: {', '.join(f'{count:,} of {task}' for task, count in counts.items())}."
    header = ("Task", "Model", "Score", "Difference", "95% interval", "Flipped", "Verdict")
    return Table(header, sorted(rows, key=lambda row: row[0]), [note], "Tasks")


def generation_table(scores: Sequence[Score]) -> Table:
    rows = [
        (
            score.name,
            f"{found.median_shared_tokens:g} of {found.new_tokens}",
            f"{round(found.identical * found.prompts)} of {found.prompts}",
        )
        for score in scores
        if (found := score.generations)
    ]
    header = ("Model", "Tokens before diverging, median", "Identical continuations")
    return Table(header, rows, (), "Greedy generations, against the original's")


def sample_table(scores: Sequence[Score]) -> Table:
    answers: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for score in scores:
        for sample in score.generations.samples if score.generations else ():
            answers.setdefault((sample.prompt, sample.original), []).append(
                (score.name, sample.model)
            )
    rows = [
        (name, text.replace("\n", "↵"))
        for (prompt, original), others in answers.items()
        for name, text in (("Prompt", prompt), ("original", original), *others)
    ]
    return Table(None, rows, (), "Side by side")


def layer_table(scores: Sequence[Score]) -> Table:
    rows = [
        (score.name, name, f"{error:.2g}")
        for score in scores
        for name, error in list(score.layer_errors.items())[:WORST_LAYERS]
    ]
    return Table(("Model", "Layer", "Relative squared error"), rows, (), "Layers that lost most")


def speed_tables(scores: Sequence[Score]) -> list[Table]:
    """Rates are also shown as multiples of the first model's, where that is the original."""
    timed = [(score, speed) for score in scores for speed in score.speed]
    if not timed:
        return []
    timed.sort(key=lambda pair: _shape(pair[1]))
    originals = {_shape(s): s for s in scores[0].speed} if len(scores) > 1 else {}

    def spread(speed: Speed, name: str) -> str:
        (low, high), value = speed.spread[name], getattr(speed, name)
        return f" ±{(high - low) / 2 / value:.0%}" if speed.repeats > 1 and value else ""

    def rate(speed: Speed, name: str) -> str:
        original, value = originals.get(_shape(speed), speed), getattr(speed, name)
        ratio = "" if original is speed else f", {value / getattr(original, name):.2f}×"
        return f"{value:.1f}{spread(speed, name)}{ratio}"

    rates, costs = [], []
    for score, s in timed:
        which = [score.name, f"{s.batch_size} × {s.prompt_tokens}"]
        first = f"{s.first_token_seconds:.3f} s{spread(s, 'first_token_seconds')}"
        rates.append([*which, first, rate(s, "prefill"), rate(s, "decode")])
        memory = [size(getattr(s, n)) + spread(s, n) for n in ("resident_memory", "peak_memory")]
        load = f"{s.load_seconds:.2f} s{spread(s, 'load_seconds')}"
        energy = ABSENT
        if s.joules_per_token is not None:
            energy = f"{s.joules_per_token:.3g} J{spread(s, 'joules_per_token')}"
        costs.append([*which, size(score.weight_bytes or 0), *memory, load, energy])
    note = (
        f"Medians of {s.repeats} fresh processes for each model, in turns, with {s.new_tokens} new "
        "tokens; ± is half the range."
    )
    header = ("Model", "Batch × prompt")
    rate_header = (*header, "First token", "Prefill, tokens/s", "Decode, tokens/s")
    cost_header = (*header, "On disk", "Resident", "Peak", "Load", "Energy a token")
    notes = [note, *(_reached(score.name, s) for score, s in timed if s.bandwidth_fraction)]
    return [Table(rate_header, rates, notes, "Speed"), Table(cost_header, costs, (), "Cost")]


def throughput_table(scores: Sequence[Score]) -> Table:
    """As `speed_tables`, for models that don't continue text."""
    timed = [(score, each) for score in scores for each in score.throughput]
    timed.sort(key=lambda pair: (pair[1].batch_size, len(pair[1].inputs), pair[1].inputs))
    originals = {(t.batch_size, t.inputs): t for t in scores[0].throughput}
    rows = []
    for score, t in timed:
        (low, high), rate = t.spread["inputs_per_second"], t.inputs_per_second
        original = originals.get((t.batch_size, t.inputs), t)
        spread = f" ±{(high - low) / 2 / rate:.0%}" if t.repeats > 1 else ""
        ratio = "" if original is t else f", {rate / original.inputs_per_second:.2f}×"
        speeds = f"{rate:.4g}{spread}{ratio}", f"{1000 * t.batch_seconds:.1f} ms"
        costs = size(score.weight_bytes or 0), size(t.peak_memory), f"{t.load_seconds:.2f} s"
        rows.append([score.name, f"{t.batch_size} × {t.inputs}", *speeds, *costs])
    note = f"Medians of {t.repeats} fresh processes for each model, in turns; ± is half the range."
    header = ("Model", "Batch", "Inputs/s", "Latency", "On disk", "Peak memory", "Load")
    return Table(header, rows, [note], "Speed")


def _reached(name: str, s: Speed) -> str:
    bandwidth, arithmetic = (s.machine_bandwidth or 0) / 1e9, (s.machine_arithmetic or 0) / 1e9
    return (
        f"{name} at {s.batch_size} × {s.prompt_tokens}: "
        f"decode reached {s.bandwidth_fraction:.0%} of {bandwidth:.0f} GB/s, "
        f"and prefill {s.arithmetic_fraction:.0%} of {arithmetic:.0f} GOP/s."
    )


def _shape(speed: Speed) -> tuple[int, int]:
    return speed.batch_size, speed.prompt_tokens


def failures(scores: Sequence[Score]) -> list[str]:
    return [f"{score.name} failed: {score.error}" for score in scores if score.error]
