"""`compress.evaluate`."""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from compress.checkpoint.caches import check_spec
from compress.display import log
from compress.errors import CompressError, unknown
from compress.eval.baseline import check_same_words, find_baseline
from compress.eval.card import has_card, write_card, write_output_card
from compress.eval.decoding import decoded_count
from compress.eval.dense import FastMatmuls
from compress.eval.gates import Gates
from compress.eval.original import Original, fingerprint
from compress.eval.output_report import OutputEvaluation
from compress.eval.outputs import compare_outputs
from compress.eval.overlap import was_calibrated_on
from compress.eval.page import page_path, write_page
from compress.eval.records import Protocol, Score, hardware, versions
from compress.eval.report import Evaluation
from compress.eval.scorer import Scorer, keeping_failure
from compress.eval.speed import time_in_turns
from compress.eval.subjects import (
    PLAIN,
    Model,
    Name,
    StoredSubject,
    Subject,
    cast_by_layer,
    name_of,
    open_subject,
)
from compress.eval.tasks import Tasks
from compress.eval.text import read_text, text_written_by
from compress.eval.timing import Workload
from compress.models.device import choose_device
from compress.models.source.config import context_length
from compress.text.documents import TextSource, paths_of
from compress.util.store import open_cache

PROTOCOLS = {"quick": (32, 512), "papers": (None, 2048)}  # Windows, and their length.

Scored = tuple[Subject, Score]


def evaluate(
    *models: Model | Sequence[Model],
    baseline: Model | None = None,
    base: Name | None = None,
    text: TextSource | None = None,
    text_column: str | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    protocol: str = "quick",
    windows: int | None = None,
    seq_len: int | None = None,
    kv: str | None = None,
    layercast: bool = False,
    prune_tokens: float | None = None,
    integer_only: bool = False,
    tasks: Name | Sequence[Name] | None = None,
    limit: int | None = None,
    num_fewshot: int | None = None,
    speed: bool | None = None,
    html: Name | None = None,
    card: bool = False,
    max_kl: float | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    min_overlap: float | None = None,
    min_correlation: float | None = None,
    max_wer: float | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
) -> Evaluation | OutputEvaluation:
    """Scores models beside their original, on the same tokens. The keywords mirror the flags.

    Args:
        models: Folders, Hub names, adapters, GGUF files or models in memory. None is changed.
        baseline: The original, of any of those kinds. By default it is the checkpoint's source.
        base: For adapters in `models`, a base to take the place of the one that they name.
        text: What to score, from any source in docs/calibration.md. The default is WikiText-2.
        text_column: The column that holds the text, or several separated by commas.
        tokenizer: The tokenizer or processor, for models in memory that came from no folder.
        protocol: "quick" scores 32 windows of 512 tokens, and "papers" all the text in 2,048s.
        windows: The most windows, or examples, to score.
        seq_len: The tokens in each window.
        kv: A quantized KV cache to decode through, such as "int4".
        layercast: Whether stored models are scored, and run their tasks, as that option of `load`.
        prune_tokens: The fraction of its tokens that a classifier drops, as in `load`.
        integer_only: Whether a classifier computes without floats, as in `load`.
        tasks: lm-eval's tasks, by name or YAML file.
        limit: The most questions of each task.
        num_fewshot: The examples in each task's prompt.
        speed: Whether to time the models too. By default they are timed for `html`.
        html: A file for a page with charts.
        card: Whether to put the figures in each checkpoint's model card.
        max_kl: A gate on the mean KL from the original.
        max_drop: A gate on the drop in a task's score. 0.01 is one point.
        min_agreement: A gate on how often the top choice is the original's.
        min_cosine: A gate on the cosine of an embedder's pooled vectors to the original's.
        min_overlap: A gate on the overlap of an embedder's ten nearest neighbours.
        min_correlation: A gate on the rank correlation of a reranker's scores.
        max_wer: A gate on the word error rate against the original's transcripts.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        trust_remote_code: Whether to run Python code that comes with a model.

    Returns:
        The report. A model that fails has an `error` in it, and a failed gate makes its `passed`
        false. Models that don't continue text get an `OutputEvaluation`.
    """
    names: list[Any] = []
    for given in models:
        names += given if isinstance(given, list | tuple) else [given]
    gates = Gates(
        max_kl, max_drop, min_agreement, min_cosine, min_overlap, min_correlation, max_wer
    )
    chosen = choose_device(device)
    _check_options(names, protocol, windows, seq_len, limit, num_fewshot)
    page = None if html is None else page_path(html, paths_of(text, "test"))
    check_spec(kv)

    scores = _named_scores(names)
    entries = _open(names, scores, base, trust_remote_code)
    is_causal = entries[0][0].continues_text()
    gates.check(tasks is not None or not is_causal)
    origin, warnings = _choose_origin(entries, baseline, gates, kv)
    if layercast:
        if speed or html:
            raise CompressError("--layercast is not timed: leave out --speed and --html")
        entries = [(cast_by_layer(subject), score) for subject, score in entries]
    tokenizer = tokenizer or _find_tokenizer(origin, entries)
    if origin.continues_text() != is_causal:
        raise CompressError(
            f"{origin.name} is another kind of model than {entries[0][0].name}: "
            "name the original with --baseline"
        )
    if card and not any(has_card(subject) for subject, _ in entries):
        raise CompressError("--card writes to a folder that `compress run` made: name one")
    if not is_causal:
        gates.check_scale(["accuracy"])
        if faults := [score.error for score in scores if score.error]:
            raise CompressError(faults[0])
        if tasks or kv or speed or html:
            raise CompressError(
                "--tasks, --kv, --speed and --html are for language models: leave them out, "
                "and time this one with `compress bench`"
            )
        subjects = [subject for subject, _ in entries]
        outputs = compare_outputs(
            origin,
            subjects,
            tokenizer,
            text,
            text_column,
            windows,
            seq_len,
            gates,
            chosen,
            prune_tokens,
            integer_only,
        )
        for subject, figures in zip(subjects, outputs.models, strict=True):
            if card and has_card(subject):
                write_output_card(outputs, figures, subject, origin, text)
        return outputs
    if prune_tokens is not None or integer_only:
        raise CompressError("--prune-tokens and --integer-only are for classifiers: leave them out")
    gates.check_applies({"kl", "top1_agreement", "accuracy"})
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # Of a processor.
    if tokenizer is None:
        is_stored = isinstance(origin, StoredSubject)
        remedy = "copy its files into the folder" if is_stored else "pass tokenizer="
        raise CompressError(f"{origin.name} has no tokenizer: {remedy}")
    count = windows or PROTOCOLS[protocol][0]
    length = _window(origin, protocol, seq_len)
    entries = _comparable(entries, scores, origin, tokenizer)
    scored = read_text(text, tokenizer, count, length, protocol == "papers", text_column)
    loaded = None if tasks is None else Tasks(tasks, limit, num_fewshot, trust_remote_code)
    if loaded:
        gates.check_scale(loaded.gated_metrics())
    for subject, score in entries:
        manifest = subject.manifest
        if scored and manifest and was_calibrated_on(manifest, text, scored.windows):
            warnings.append(
                f"{score.name} was calibrated on this text, so it scores too well on it: "
                "give another --text."
            )
    decoded = None
    if any(subject.cache_spec(kv) for subject, _ in entries):
        decoded = decoded_count(length)
        if loaded:
            warnings.append("Tasks that score a forward pass never read the cache.")
    for warning in warnings:
        log.warning("Warning: %s", warning)

    identity = fingerprint(origin), chosen.type, versions()
    with torch.random.fork_rng(), torch.no_grad(), open_cache(*identity) as cache:
        original = Original(origin, cache, chosen)
        with FastMatmuls():
            scored = scored or text_written_by(original, tokenizer, count or 1, length)
        scorer = Scorer(original, tokenizer, scored.windows, loaded, decoded)
        floor = scorer.noise_floor()
        for subject, score in entries:
            with keeping_failure(score):
                scorer.fill(score, subject, subject.cache_spec(kv))
    extras = {"lm-eval"} if loaded else set()
    extras |= {subject.kind for subject, _ in [*entries, (origin, None)] if subject.is_expanded}
    report = Evaluation(
        baseline=scorer.baseline,
        noise_floor=floor,
        models=scores,
        protocol=Protocol(
            name=protocol,
            text=scored.name,
            windows=len(scored.windows),
            window=length,
            stride=length,
            tokens_sha256=scorer.digest,
            noise_floor_windows=len(scorer.floor_windows),
            decoded_tokens=decoded,
            limit=limit,
            num_fewshot=num_fewshot,
        ),
        versions=versions(*sorted(extras)),
        hardware=hardware(chosen),
        warnings=warnings,
    )
    del original, scorer
    gc.collect()  # A loaded model refers to itself.
    entries = [(subject, score) for subject, score in entries if not score.error]
    if speed or (speed is None and page):
        _time(report, origin, entries, chosen, kv)
    report.failed_gates = [failure for score in scores for failure in gates.failures(score)]
    if page:
        write_page(report, page)
    for subject, score in entries:
        if card and has_card(subject) and not score.error:
            with keeping_failure(score):
                write_card(report, score, subject, origin, scored.public_name)
    return report


def _check_options(
    names: Sequence[object],
    protocol: str,
    windows: int | None,
    seq_len: int | None,
    limit: int | None,
    num_fewshot: int | None,
) -> None:
    if not names:
        raise CompressError("there is nothing to evaluate: name a model")
    if protocol not in PROTOCOLS:
        raise unknown("protocol", protocol, PROTOCOLS)
    bounds = {"windows": (windows, 1), "seq-len": (seq_len, 2)}
    bounds |= {"limit": (limit, 1), "num-fewshot": (num_fewshot, 0)}
    for flag, (value, least) in bounds.items():
        if value is not None and (not isinstance(value, int) or value < least):
            raise CompressError(f"--{flag} is {value}: give a whole number from {least} up")


def _named_scores(models: Sequence[Model]) -> list[Score]:
    """Models in memory can share a name, so those that do are numbered."""
    names = [name_of(model) for model in models]
    for index, model in enumerate(models):
        if isinstance(model, torch.nn.Module) and names[index] in names[:index]:
            names[index] += f" {index + 1}"
    return [Score(name=name) for name in names]


def _open(
    names: Sequence[Model], scores: list[Score], base: Name | None, trust_remote_code: bool
) -> list[Scored]:
    entries = []
    for name, score in zip(names, scores, strict=True):
        with keeping_failure(score):
            subject = open_subject(name, trust_remote_code, base)
            score.kind = subject.kind
            score.weight_bytes = subject.weight_bytes
            errors = sorted(subject.layer_errors().items(), key=lambda pair: -pair[1])
            score.layer_errors = dict(errors) if subject.manifest else {}
            entries.append((subject, score))
    if not entries:
        raise CompressError(scores[0].error)
    return entries


def _choose_origin(
    entries: list[Scored], baseline: Model | None, gates: Gates, kv: str | None
) -> tuple[Subject, list[str]]:
    """The model that all are compared with, and any warnings about that choice."""
    first = entries[0][0]
    if baseline is not None:
        return open_subject(baseline, first.trust_remote_code), []
    origins = {score.name: found for subject, score in entries if (found := find_baseline(subject))}
    for origin in origins.values():
        others = [name for name, other in origins.items() if not other.is_same(origin)]
        return origin, [f"{name} was made from another original than this one." for name in others]
    if first.kind == PLAIN and first.cache_spec(kv):
        return first, []
    # Against itself, a lone model would pass any gate.
    if first.kind == PLAIN and (len(entries) > 1 or not gates):
        return first, [f"No original is known, so {first.name} stands for it: see --baseline."]
    raise CompressError(f"the original of {first.name} is not known: name it with --baseline")


def _find_tokenizer(origin: Subject, entries: list[Scored]) -> PreTrainedTokenizerBase | None:
    """An original in memory may have no tokenizer, and then takes that of a model."""
    others = [] if isinstance(origin, StoredSubject) else [subject for subject, _ in entries]
    return next(filter(None, (subject.tokenizer() for subject in (origin, *others))), None)


def _window(origin: Subject, protocol: str, seq_len: int | None) -> int:
    length = seq_len or PROTOCOLS[protocol][1]
    longest = context_length(origin.config()) or length
    if seq_len and seq_len > longest:
        raise CompressError(f"the model's context is {longest} tokens: lower --seq-len")
    return min(length, longest)


def _comparable(
    entries: list[Scored], scores: list[Score], origin: Subject, tokenizer: PreTrainedTokenizerBase
) -> list[Scored]:
    """Leaves out, by name and before any scoring, the models that have another vocabulary."""
    # Converters respell added tokens.
    added = tokenizer.get_added_vocab()
    words = {word: index for word, index in tokenizer.get_vocab().items() if word not in added}
    for subject, score in entries:
        with keeping_failure(score):
            check_same_words(subject, origin, words)
    if all(score.error for score in scores):
        raise CompressError(entries[0][1].error)
    for score in scores:
        if score.error:
            log.warning("Leaving out %s: %s", score.name, score.error)
    return [(subject, score) for subject, score in entries if not score.error]


def _time(
    report: Evaluation, origin: Subject, entries: list[Scored], device: torch.device, kv: str | None
) -> None:
    """Adds speeds to the report. A model that cannot be timed only gets a warning."""
    work = Workload(device=str(device), trust_remote_code=origin.trust_remote_code, kv=kv)
    longest = context_length(origin.config())
    if longest and longest < work.prompt_tokens + work.new_tokens:
        work = replace(work, prompt_tokens=longest // 2, new_tokens=max(2, longest // 8))
    timed = []
    for subject, score in [(origin, report.baseline), *entries]:
        if isinstance(subject, StoredSubject) and not subject.is_expanded:
            timed.append((subject, score))
            continue
        reason = "timing needs a fresh process, so give its folder"
        if subject.is_expanded:
            reason = "transformers unpacks it, so it lacks the speed of its own engine"
        report.warnings.append(f"{score.name} was not timed: {reason}.")
    time_in_turns(timed, [work], report.baseline)
    for _, score in timed:
        if score.error:
            report.warnings.append(f"{score.name} {score.error}")
            score.error = None
