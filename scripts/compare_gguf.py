#!/usr/bin/env python
"""Compares a release's GGUF files with llama.cpp's own, in llama.cpp itself.

Both tools calibrate on the same text. llama-perplexity measures every file against the original
in FP16, on the second half of each window. It needs a llama.cpp tree built for this CPU:

    cmake -B build -DCMAKE_BUILD_TYPE=Release
    cmake --build build --target llama-imatrix llama-quantize llama-perplexity

Each figure is added to --table, and one that is there already is not measured again. The steps on
the way are kept in --folder, so the same command resumes. size_curve.py draws the table.
"""

import argparse
import csv
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoTokenizer

import compress
from compress.display import Table
from compress.kernels.precision import has_bf16_matmuls
from compress.models.source import hub
from compress.text.documents import documents
from compress.text.samples import draw_samples
from compress.util.files import atomic_path

SCHEMES = "Q2_K,Q3_K_M,IQ4_XS,Q4_K_M,Q5_K_M,Q6_K,Q8_0"
WINDOW = 512
THEIRS, NAMED, MIXED = "llama.cpp", "compress: the same types", "compress: its own mix"
COLUMNS = "model", "series", "made by", "MB", "KL"


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout + done.stderr


def once(path: Path, write: Callable[[Path], object]) -> Path:
    if not path.exists():
        print(f"Making {path.name}", file=sys.stderr)
        with atomic_path(path) as draft:
            write(draft)
    return path


class Peer:
    """llama.cpp's tools, on one model."""

    def __init__(self, given: argparse.Namespace) -> None:
        self._given, self._folder = given, given.folder / "llama.cpp"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._threads = torch.get_num_threads()

    def quantized(self, scheme: str) -> Path:
        text = once(self._folder / "calibration.txt", self._write_samples)
        matrix = once(self._folder / "imatrix.gguf", lambda to: self._write_importance(text, to))
        flags = "--imatrix", matrix, self._original
        return once(
            self._folder / f"{scheme}.gguf",
            lambda to: self._run("quantize", *flags, to, scheme, self._threads),
        )

    def kl(self, file: Path) -> float:
        def run(model: Path, logits: Path, *flags: str) -> str:
            reading = self._reading(model, self._given.text, self._given.windows)
            return self._run("perplexity", *reading, "--kl-divergence-base", logits, *flags)

        logits = once(self._folder / "logits.bin", lambda to: run(self._original, to))
        printed = once(
            self._folder / f"{file.stem}-{file.stat().st_mtime_ns}.log",
            lambda to: to.write_text(run(file, logits, "--kl-divergence")),
        )
        return float(re.findall(r"Mean\s+KLD:\s+(\S+)", printed.read_text())[0])

    @cached_property
    def _original(self) -> Path:
        return self._converted("F16")

    def _converted(self, dtype: str) -> Path:
        script = self._given.llama_cpp / "convert_hf_to_gguf.py"
        flags = hub.locate(self._given.model).folder, "--outtype", dtype.lower(), "--outfile"
        path = self._folder / f"{dtype}.gguf"
        return once(path, lambda to: output_of(sys.executable, script, *flags, to))

    def _write_importance(self, text: Path, to: Path) -> None:
        model = self._converted("BF16" if has_bf16_matmuls(torch.device("cpu")) else "F16")
        reading = self._reading(model, text, self._given.samples)
        self._run("imatrix", *reading, "--no-ppl", "--parse-special", "-o", to)

    def _write_samples(self, to: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(self._given.model)
        texts = documents(self._given.calib, tokenizer)
        samples = draw_samples(texts, tokenizer, self._given.samples, WINDOW, 0)
        # The last sample is repeated, as tokenizing again can give a few tokens fewer.
        to.write_text("".join(map(tokenizer.decode, [*samples, samples[-1]])), encoding="utf-8")

    def _reading(self, model: Path, text: Path, windows: int) -> list[object]:
        sizes = "-c", WINDOW, "-b", WINDOW, "--chunks", windows, "-t", self._threads
        return ["-m", model, "-f", text, *sizes]

    def _run(self, tool: str, *flags: object) -> str:
        folder = self._given.programs or self._given.llama_cpp / "build/bin"
        return output_of(folder / f"llama-{tool}", *flags)


class Figures:
    """One model's rows of the table: the megabytes and the KL, by series and scheme."""

    def __init__(self, path: Path, model: str) -> None:
        self._path, self._model = path, model
        once(path, lambda to: to.write_text(",".join(COLUMNS) + "\n"))

    def get(self, series: str, scheme: str) -> tuple[float, float] | None:
        key = [self._model, series, f"{scheme}.gguf"]
        rows = (row for row in csv.reader(self._path.read_text().splitlines()) if row[:3] == key)
        return next(((float(row[3]), float(row[4])) for row in rows), None)

    def add(self, series: str, scheme: str, file: Path, kl: float) -> None:
        megabytes = f"{file.stat().st_size // 100_000 / 10:.1f}"
        with self._path.open("a", newline="") as table:
            row = self._model, series, f"{scheme}.gguf", megabytes, f"{kl:.3g}"
            csv.writer(table, lineterminator="\n").writerow(row)


def compare(given: argparse.Namespace) -> Table:
    peer, figures = Peer(given), Figures(given.table, given.model)
    wanted = [(NAMED, scheme) for scheme in given.schemes.split(",") if scheme]
    wanted += [(MIXED, scheme) for scheme in given.at_size_of.split(",") if scheme]
    for _, scheme in wanted:
        if not figures.get(THEIRS, scheme):
            file = peer.quantized(scheme)
            figures.add(THEIRS, scheme, file, peer.kl(file))

    def label(series: str, scheme: str) -> str:
        return scheme if series == NAMED else f"{figures.get(THEIRS, scheme)[0]}MB"

    if missing := {label(*each): each for each in wanted if not figures.get(*each)}:
        made = compress.release(
            given.model,
            given.folder / "release",
            schemes=list(missing),
            calib=given.calib,
            samples=given.samples,
            seq_len=WINDOW,
            text=given.text,
            windows=1,  # The card's own figures are not used here.
        )
        for entry in (each for each in made.entries if each.label in missing):
            file = made.path / entry.path
            figures.add(*missing[entry.label], file, peer.kl(file))
    rows = []
    for series, scheme in wanted:
        (size, kl), (their_size, their_kl) = (figures.get(s, scheme) for s in (series, THEIRS))
        ratios = f"{size / their_size:.3f}×", f"{kl / their_kl:.2f}×"
        rows.append([series, scheme, f"{size:.1f}", f"{kl:.3g}", f"{their_kl:.3g}", *ratios])
    header = ["Series", "Scheme", "MB", "KL", "llama.cpp's KL", "Size ratio", "KL ratio"]
    return Table(header, rows, title=given.model)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source tree")
    parser.add_argument("--programs", type=Path, help="default: build/bin in that tree")
    parser.add_argument("--calib", required=True)
    parser.add_argument("--text", type=Path, required=True, help="a plain text to score")
    parser.add_argument("--folder", type=Path, required=True, help="one for each model and text")
    parser.add_argument("--table", type=Path, default=Path("docs/figures/gguf.csv"))
    parser.add_argument("--schemes", default=SCHEMES, help="files that both tools make")
    parser.add_argument("--at-size-of", default="", help="files whose size is our target")
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--windows", type=int, default=32)
    print(compare(parser.parse_args()).markdown())


if __name__ == "__main__":
    main()
