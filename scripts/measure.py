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
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import results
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

CALIBRATION = "--samples 64 --seq-len 512"
CACHE_WINDOWS, CACHE_WINDOW = 16, 1024


def digest(*parts: str) -> str:
    return xxh3_64_hexdigest(repr(parts).encode())


def checkpoint(row: Row, given: argparse.Namespace, version: str) -> Path:
    """Rows that differ only in their scoring share it."""
    folder = given.folder / digest(version, row.model, row.flags, row.steps)
    flags: list[Any] = []
    if row.flags != results.OWN_TEXT:
        flags = ["--calib", given.calib, *shlex.split(f"{CALIBRATION} {row.flags}")]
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


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calib", required=True, help="C4's validation text")
    parser.add_argument("--text", required=True, help="WikiText-2's test text")
    parser.add_argument("--texts", type=Path, default=Path(), help="a folder of the other texts")
    parser.add_argument("--table", help="only the rows of this table")
    parser.add_argument("--match", default="", help="only the rows that contain these words")
    parser.add_argument("--results", type=Path, default=results.RESULTS)
    parser.add_argument("--folder", type=Path, default=Path("build/measure"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    version = results.commit()
    for row in results.read(given.results):
        scoring = yaml.safe_load(row.scoring) or {}
        is_asked = given.table in (None, *row.tables.split()) and given.match in " ".join(row.key)
        if row.tool != results.OURS or "engine" in scoring or not is_asked:
            continue
        lock = FileLock(given.folder / f"{digest(*row.key)}.lock", blocking=False)
        with suppress(Timeout), lock:
            if not row.kl and row in results.read(given.results):
                score = score_cache if "kv" in scoring else score_weights
                results.record(measured := score(row, given, version, **scoring), given.results)
                print(measured, flush=True)


if __name__ == "__main__":
    main()
