#!/usr/bin/env python
"""Measures our rows of docs/figures/results.csv that have no figures, by docs/performance.md.

    python scripts/measure.py --calib c4.jsonl --text wikitext2.txt --table schemes

To measure a row again, empty its KL. The same command resumes, even within a row, and several
processes can share the rows. pages.py then writes the tables and plots.
"""

import argparse
import shlex
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import results
import together
import torch
import yaml
from filelock import FileLock, Timeout
from results import Row
from transformers import AutoModelForCausalLM, AutoTokenizer
from xxhash import xxh3_64_hexdigest

import compress
from compress.eval.decoding import DECODED, Decoding
from compress.eval.dense import FastMatmuls
from compress.eval.text import read_text
from compress.recipe import RunOptions

CALIBRATION = "--samples 64 --seq-len 512"
CACHE_WINDOWS, CACHE_WINDOW = 16, 1024


def digest(*parts: str) -> str:
    return xxh3_64_hexdigest(repr(parts).encode())


def label_of(row: Row, version: str) -> str:
    """The name of a row's checkpoint. Rows that differ only in their scoring share it."""
    return digest(version, row.model, row.flags, row.steps)


def flags_of(row: Row, calib: str) -> list[str]:
    if row.flags == results.OWN_TEXT:
        return []
    return ["--calib", calib, *shlex.split(f"{CALIBRATION} {row.flags}")]


def make_together(rows: list[Row], given: argparse.Namespace, version: str) -> None:
    """Makes the missing checkpoints that can share a pass, unless another process is at them."""
    runs: dict[str, dict[str, RunOptions]] = defaultdict(dict)
    for row in rows:
        options, label = together.options_of(flags_of(row, given.calib)), label_of(row, version)
        if options and not (row.steps or (given.folder / label).exists()):
            runs[row.model][label] = options
    for plans in (group for model, each in runs.items() for group in together.groups(model, each)):
        with suppress(Timeout), ExitStack() as locks:
            for label in plans:
                locks.enter_context(FileLock(given.folder / f"{label}.lock", blocking=False))
            if not any((given.folder / label).exists() for label in plans):
                together.make(plans, given.calib, given.folder / digest(*plans), given.folder)


def checkpoint(row: Row, given: argparse.Namespace, version: str) -> Path:
    folder = given.folder / label_of(row, version)
    flags: list[Any] = flags_of(row, given.calib)
    if row.steps:
        folder.with_suffix(".yaml").write_text(row.steps, encoding="utf-8")
        flags += ["--recipe", folder.with_suffix(".yaml")]
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "config.json").exists():
            command = [sys.executable, "-m", "compress", "run", row.model, "-o", folder, *flags]
            subprocess.run(command, check=True)
    return folder


def evaluated(
    subject: Any, baseline: str, text: str | Path
) -> tuple[int | None, float, float | None]:
    """A model's bytes, its KL, and that one's standard error."""
    (score,) = compress.evaluate(subject, baseline=baseline, text=text).models
    if score.kl is None:
        sys.exit(score.error)
    return score.weight_bytes, score.kl, score.kl_stderr


def score_weights(
    row: Row,
    given: argparse.Namespace,
    version: str,
    text: str | None = None,
    **loading: Any,
) -> Row:
    scored = next(given.texts.glob(f"{text}.*"), None) if text else given.text
    if scored is None:
        sys.exit(f"{given.texts} has no file named {text}: docs/calibration.md says what it holds.")
    folder = checkpoint(row, given, version)
    if not loading:
        return row.measured(*evaluated(folder, row.model, scored), version=version)
    nbytes = compress.load(folder, **loading).get_memory_footprint()
    _, *kl = evaluated(compress.load(folder, dtype=torch.float32, **loading), row.model, scored)
    return row.measured(nbytes, *kl, version=version)


@cache
def original(name: str, text: str) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """The model, the windows that score a cache, and its log-probabilities at their ends."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    windows = read_text(text, tokenizer, CACHE_WINDOWS, CACHE_WINDOW, papers=False).windows
    logits = [model(ids[None], logits_to_keep=DECODED + 1).logits[0, :-1] for ids in windows]
    return model, windows, torch.stack(logits).log_softmax(-1)


@torch.no_grad()
def score_cache(row: Row, given: argparse.Namespace, version: str, kv: str) -> Row:
    with FastMatmuls():
        model, windows, p = original(row.model, given.text)
        factory = compress.make_cache(model, kv, calib=given.calib).factory
        decoding = Decoding(model, factory.new_cache)
        q = torch.stack(list(decoding.logits(windows))).log_softmax(-1)
    kl = (p.exp() * (p - q)).sum(-1).mean(1)
    return row.measured(
        None, float(kl.mean()), float(kl.std()) / len(kl) ** 0.5, decoding.bits, version
    )


def is_due(row: Row, given: argparse.Namespace) -> bool:
    is_asked = given.table in (None, *row.tables.split()) and given.match in " ".join(row.key)
    is_scored_here = row.tool == results.OURS and "engine" not in scoring_of(row)
    return is_asked and is_scored_here and not row.kl


def scoring_of(row: Row) -> dict[str, Any]:
    return yaml.safe_load(row.scoring) or {}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calib", required=True, help="C4's validation text")
    parser.add_argument("--text", required=True, help="WikiText-2's test text")
    parser.add_argument("--texts", type=Path, default=Path(), help="a folder of the other texts")
    parser.add_argument("--table", help="only the rows of this table")
    parser.add_argument("--match", default="", help="only the rows that contain these words")
    parser.add_argument("--together", action="store_true", help="plain schemes share one pass")
    parser.add_argument("--results", type=Path, default=results.RESULTS)
    parser.add_argument("--folder", type=Path, default=Path("build/measure"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    version = results.commit()
    rows = [row for row in results.read(given.results) if is_due(row, given)]
    if given.together:
        make_together(rows, given, version)
    for row in rows:
        lock = FileLock(given.folder / f"{digest(*row.key)}.lock", blocking=False)
        with suppress(Timeout), lock:
            if row in results.read(given.results):
                scoring = scoring_of(row)
                score = score_cache if "kv" in scoring else score_weights
                results.record(measured := score(row, given, version, **scoring), given.results)
                print(measured, flush=True)


if __name__ == "__main__":
    main()
