"""`compress.bench`."""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import torch
from pydantic import BaseModel

from compress.checkpoint.caches import ORDINARY, check_spec
from compress.display import Table, Tabular, progress, size
from compress.errors import CompressError
from compress.eval import tables
from compress.eval.baseline import find_baseline
from compress.eval.records import Hardware, Score, Speed, Throughput, hardware, versions
from compress.eval.subjects import Name, StoredSubject, open_stored
from compress.eval.timing import Workload
from compress.models.device import choose_device
from compress.models.source.config import context_length
from compress.util.memory import free_memory

EXPANDED = "transformers unpacks {}, so its speed and memory here are not those of its own engine."
UNUSED = set(Score.model_fields) - {"name", "kind", "weight_bytes", "error", "speed", "throughput"}


class Benchmark(Tabular, BaseModel):
    """The speed and memory of a model and of its original.

    They are in each score's `speed` or, for a model that doesn't continue text, its `throughput`.
    """

    model: Score
    baseline: Score | None
    versions: dict[str, str]
    hardware: Hardware
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude={"model": UNUSED, "baseline": UNUSED})

    def tables(self) -> list[Table]:
        original = [self.baseline.model_copy(update={"name": "original"})] if self.baseline else []
        notes = [f"On {self.hardware}.", *self.warnings, *tables.failures(original)]
        if self.model.throughput:
            table = tables.throughput_table([*original, self.model])
            return [replace(table, notes=[*table.notes, *notes])]
        rates, costs = tables.speed_tables([*original, self.model])
        return [rates, replace(costs, notes=notes)]


def bench(
    model: Name,
    *,
    baseline: Name | None = None,
    prompt_tokens: int | Sequence[int] = Workload.prompt_tokens,
    new_tokens: int = Workload.new_tokens,
    batch_size: int | Sequence[int] = Workload.batch_size,
    threads: int | None = None,
    repeats: int = Workload.repeats,
    kv: str | None = None,
    prune_tokens: float | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
) -> Benchmark:
    """Measures a model's speed and memory beside its original's. The keywords mirror the flags.

    Args:
        model: A folder or a Hub name. Each run loads it in a fresh process.
        baseline: The original. By default it is the checkpoint's source.
        prompt_tokens: The length of the prompt, or several. An encoder's texts have up to this.
        new_tokens: How many tokens to generate.
        batch_size: The number of sequences, or several. Each is tried with each prompt length.
        threads: The CPU threads to use. The default is torch's number.
        repeats: The runs of each model and shape, whose median is reported.
        kv: A quantized KV cache to generate with, such as "int4".
        prune_tokens: The fraction of its tokens that a classifier drops, as in `load`.
        device: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
        trust_remote_code: Whether to run Python code that comes with the model.
    """
    check_spec(kv)
    common = Workload(
        new_tokens=_counts("--new-tokens", [new_tokens], least=2)[0],
        threads=0 if threads is None else _counts("--threads", [threads])[0],
        repeats=_counts("--repeats", [repeats])[0],
        device=str(choose_device(device)),
        trust_remote_code=trust_remote_code,
        kv=kv,
        prune_tokens=prune_tokens,
    )
    workloads = [
        replace(common, batch_size=batch, prompt_tokens=prompt)
        for batch in _counts("--batch-size", batch_size)
        for prompt in _counts("--prompt-tokens", prompt_tokens)
    ]
    subject = open_stored(model, trust_remote_code)
    subjects = [subject]
    is_causal = subject.continues_text()
    if kv is not None and not is_causal:
        raise CompressError("--kv is for causal language models: leave it out")
    longest = context_length(subject.config()) if is_causal else None
    if longest and any(work.prompt_tokens + work.new_tokens > longest for work in workloads):
        raise CompressError(
            f"the model's context is {longest} tokens: lower --prompt-tokens or --new-tokens"
        )
    warnings = []
    if baseline is not None:
        subjects.append(open_stored(baseline, trust_remote_code))
    elif kv is not None:
        subjects.append(subject)
        warnings.append("The original here is the same model, with its ordinary cache.")
    elif prune_tokens is not None:
        subjects.append(subject)
        warnings.append("The original here is the same model, with all of its tokens.")
    elif origin := find_baseline(subject):
        subjects.append(origin)
    else:
        warnings.append("The original is not known: name it with --baseline.")
    warnings += [EXPANDED.format(each.name) for each in subjects if each.is_expanded]
    scores = [Score(name=s.name, kind=s.kind, weight_bytes=s.weight_bytes) for s in subjects]
    original = scores[1] if len(scores) > 1 else None
    time_in_turns(list(zip(subjects, scores, strict=True)), workloads, original)
    if not (scores[0].speed or scores[0].throughput):
        raise CompressError(f"{subject.name} {scores[0].error}")
    return Benchmark(
        model=scores[0],
        baseline=original,
        versions=versions(),
        hardware=hardware(torch.device(common.device), common.threads),
        warnings=warnings + tables.failures(scores[:1]),
    )


def _counts(flag: str, given: int | Sequence[int], least: int = 1) -> list[int]:
    numbers: list[Any] = list(given) if isinstance(given, list | tuple | range) else [given]
    if not numbers or not all(isinstance(number, int) and number >= least for number in numbers):
        shown = ",".join(map(repr, numbers)) or "empty"
        raise CompressError(f"{flag} is {shown}: give whole numbers from {least} up")
    return sorted(set(numbers))


def time_in_turns(
    models: Sequence[tuple[StoredSubject, Score]],
    workloads: Sequence[Workload],
    original: Score | None,
) -> None:
    """Adds the speeds to the scores. Models take turns, so that drift affects them all alike."""

    def workload_of(work: Workload, score: Score) -> Workload:
        if score is not original:
            return work
        return replace(work, kv=work.kv and ORDINARY, prune_tokens=None)

    with progress("Timing", len(models) * sum(work.repeats for work in workloads)) as advance:
        for work in workloads:
            work = replace(work, threads=work.threads or torch.get_num_threads())
            runs, failed = defaultdict(list), set()
            for _, (index, (subject, score)) in product(range(work.repeats), enumerate(models)):
                try:
                    if index not in failed:
                        runs[index].append(_measure_apart(subject, workload_of(work, score)))
                except CompressError as error:
                    score.error = score.error or str(error)
                    failed.add(index)
                advance(1)
            for index in runs.keys() - failed:
                score = models[index][1]
                summary = _summary(runs[index], workload_of(work, score))
                if "inputs" in summary:
                    score.throughput.append(Throughput.model_validate(summary))
                else:
                    score.speed.append(Speed.model_validate(summary))


def _measure_apart(subject: StoredSubject, workload: Workload) -> dict[str, Any]:
    """Times one run in a fresh process, so that one model's memory is not counted for another."""
    free = free_memory(torch.device(workload.device))
    if subject.weight_bytes > free:  # Mapped from disk, it would crawl and never fail.
        raise CompressError(f"could not be timed: it does not fit in the {size(free)} that is free")
    arguments = [str(subject.path), json.dumps(asdict(workload))]
    if subject.location.base is not None:
        arguments.append(str(subject.location.base.folder.absolute()))
    # With our own search path: a clone in the working folder may have no kernels built.
    command = [sys.executable, "-P", "-m", "compress.eval.timing", *arguments]
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run(command, capture_output=True, text=True, check=False, env=settings)
    if finished.returncode:
        killed = finished.returncode < 0 or not finished.stderr.strip()
        reason = "it was killed, perhaps for memory" if killed else finished.stderr.splitlines()[-1]
        raise CompressError(f"could not be timed: {reason}")
    return json.loads(finished.stdout.splitlines()[-1])


def _summary(runs: list[dict[str, Any]], workload: Workload) -> dict[str, Any]:
    words = {name: value for name, value in runs[0].items() if isinstance(value, str)}
    columns = {name: [run[name] for run in runs] for name in runs[0] if name not in words}
    columns = {name: values for name, values in columns.items() if None not in values}
    medians = {name: type(v[0])(statistics.median(v)) for name, v in columns.items()}
    spread = {name: (min(values), max(values)) for name, values in columns.items()}
    return asdict(workload) | words | medians | {"spread": spread}
