#!/usr/bin/env python
"""Compares a release's GGUF files with llama.cpp's files of the same names, in llama.cpp itself.

Both tools calibrate on the same samples. llama-perplexity measures every file against the original
in FP16, on the second half of each window. It needs a llama.cpp tree built for this CPU:

    cmake -B build -DCMAKE_BUILD_TYPE=Release
    cmake --build build --target llama-imatrix llama-quantize llama-perplexity

Each step's result is kept in --folder, so the same command resumes.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoTokenizer

import compress
from compress.display import Table
from compress.models.source import hub
from compress.text.documents import documents
from compress.text.samples import draw_samples
from compress.util.files import atomic_path

SCHEMES = "Q2_K,Q3_K_M,IQ4_XS,Q4_K_M,Q5_K_M,Q6_K,Q8_0"
WINDOW = 512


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
        self._original = once(self._folder / "F16.gguf", self._convert)

    def quantized(self, scheme: str) -> Path:
        text = once(self._folder / "calibration.txt", self._write_samples)
        reading = self._reading(self._original, text, self._given.samples)
        matrix = once(
            self._folder / "imatrix.gguf",
            lambda to: self._run("imatrix", *reading, "--no-ppl", "--parse-special", "-o", to),
        )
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

    def _convert(self, to: Path) -> None:
        script = self._given.llama_cpp / "convert_hf_to_gguf.py"
        folder = hub.locate(self._given.model).folder
        output_of(sys.executable, script, folder, "--outtype", "f16", "--outfile", to)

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
    parser.add_argument("--schemes", default=SCHEMES)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--windows", type=int, default=32)
    given = parser.parse_args()

    peer, schemes = Peer(given), given.schemes.split(",")
    theirs = {scheme: peer.quantized(scheme) for scheme in schemes}
    their_kl = {scheme: peer.kl(file) for scheme, file in theirs.items()}
    made = compress.release(
        given.model,
        given.folder / "release",
        schemes=schemes,
        calib=given.calib,
        samples=given.samples,
        seq_len=WINDOW,
        text=given.text,
        windows=given.windows,
    )
    rows = []
    for entry in (each for each in made.entries if each.label in schemes):
        kl, other = peer.kl(made.path / entry.path), their_kl[entry.label]
        sizes = (
            f"{entry.nbytes / 1e6:.1f}",
            f"{entry.nbytes / theirs[entry.label].stat().st_size:.3f}×",
        )
        losses = f"{kl:.3g}", f"{other:.3g}", f"{kl / other:.2f}×", f"{entry.accuracy.kl:.3g}"
        rows.append([entry.label, *sizes, *losses])
    header = ["Scheme", "MB", "Size ratio", "KL", "llama.cpp's own", "KL ratio", "KL in the card"]
    print(Table(header, rows, title=given.model).markdown())


if __name__ == "__main__":
    main()
