#!/usr/bin/env python
"""Compares a release's GGUF files with llama.cpp's own, in llama.cpp itself.

Both tools calibrate on the same text. llama-perplexity measures every file against the original
in FP16, on the second half of each window. It needs a llama.cpp tree built for this CPU:

    cmake -B build -DCMAKE_BUILD_TYPE=Release
    cmake --build build --target llama-imatrix llama-quantize llama-perplexity

Each figure is added to --results, and one that is there already is not measured again. The steps on
the way are kept in --folder, so the same command resumes. pages.py draws the plot.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import results
import torch
from results import Row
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
SAMPLES = 64
THEIRS, IN_LLAMA_CPP = "llama.cpp", "{engine: llama.cpp}"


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

    def kl(self, file: Path) -> tuple[float, float]:
        """The mean, and its standard error."""

        def run(model: Path, logits: Path, *flags: str) -> str:
            reading = self._reading(model, self._given.text, self._given.windows)
            return self._run("perplexity", *reading, "--kl-divergence-base", logits, *flags)

        logits = once(self._folder / "logits.bin", lambda to: run(self._original, to))
        printed = once(
            self._folder / f"{file.stem}-{file.stat().st_mtime_ns}.log",
            lambda to: to.write_text(run(file, logits, "--kl-divergence")),
        )
        mean, error = re.findall(r"Mean\s+KLD:\s+(\S+)\s+±\s+(\S+)", printed.read_text())[0]
        return float(mean), float(error)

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


def compare(given: argparse.Namespace) -> Table:
    peer = Peer(given)

    def row(tool: str, flags: str) -> Row:
        """The one in the results, or else a new one without figures."""
        new = Row("gguf gguf-plot", given.model, tool, flags, scoring=IN_LLAMA_CPP)
        return next((each for each in results.read(given.results) if each.key == new.key), new)

    def theirs(scheme: str) -> Row:
        if not (found := row(THEIRS, scheme)).kl:
            file = peer.quantized(scheme)
            found = found.measured(file.stat().st_size, *peer.kl(file), version=given.version)
            results.record(found, given.results)
        return found

    def ours(label: str) -> Row:
        fewer = "" if given.samples == SAMPLES else f" --samples {given.samples}"
        return row(results.OURS, f"release --schemes {label}{fewer}")

    rivals = {scheme: theirs(scheme) for scheme in filter(None, given.schemes.split(","))}
    for rival in map(theirs, filter(None, given.at_size_of.split(","))):
        rivals[f"{rival.megabytes}MB"] = rival
    if missing := [label for label in rivals if not ours(label).kl]:
        version = results.commit()
        made = compress.release(
            given.model,
            given.folder / "release",
            schemes=missing,
            calib=given.calib,
            samples=given.samples,
            seq_len=WINDOW,
            text=given.text,
            windows=1,  # The card's own figures are not used here.
        )
        for entry in (each for each in made.entries if each.label in missing):
            file = made.path / entry.path
            found = ours(entry.label).measured(file.stat().st_size, *peer.kl(file), version=version)
            results.record(found, given.results)
    rows = []
    for label, rival in rivals.items():
        own = ours(label)
        size, kl = float(own.megabytes) / float(rival.megabytes), float(own.kl) / float(rival.kl)
        rows.append([label, own.megabytes, own.kl, rival.kl, f"{size:.3f}×", f"{kl:.2f}×"])
    header = ["Scheme", "MB", "KL", "llama.cpp's KL", "Size ratio", "KL ratio"]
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
    parser.add_argument("--results", type=Path, default=results.RESULTS)
    parser.add_argument("--version", required=True, help="llama.cpp's, for the results")
    parser.add_argument("--schemes", default=SCHEMES, help="files that both tools make")
    parser.add_argument("--at-size-of", default="", help="files whose size is our target")
    parser.add_argument("--samples", type=int, default=SAMPLES)
    parser.add_argument("--windows", type=int, default=32)
    print(compare(parser.parse_args()).markdown())


if __name__ == "__main__":
    main()
