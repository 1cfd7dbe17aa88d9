#!/usr/bin/env python
"""Compares our MLX export with mlx-lm's own 4-bit conversion, at the same size.

mlx-lm itself expands both, and they are scored by the protocol. Each figure is added to --results,
and one that is there already is not measured again. The same command resumes.
"""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import measure
import results
from results import Row

import compress
from compress.models.source import hub

# mlx-lm gives every matrix 4.5 bits. The blocks pay for a wider embedding.
FLAGS = "--export-to mlx --target-bits 4.37 --embedding-bits 6"


def convert(given: argparse.Namespace, source: Path, to: Path, how: str) -> Path:
    program = given.mlx / "bin/mlx_lm.convert"
    if not to.exists():
        subprocess.run([program, "--hf-path", source, "--mlx-path", to, how], check=True)
    return to


def theirs(given: argparse.Namespace) -> Path:
    return convert(given, hub.locate(given.model).folder, given.folder / "mlx-lm", "--quantize")


def ours(given: argparse.Namespace) -> Path:
    checkpoint = measure.checkpoint(Row("mlx", given.model, flags=FLAGS), given, results.commit())
    if not (exported := checkpoint.with_suffix(".mlx")).exists():
        compress.export(checkpoint, exported, format="mlx")
    return exported


def scored(given: argparse.Namespace, row: Row, folder: Path, version: str | None) -> Row:
    with TemporaryDirectory(dir=given.folder) as scratch:
        dense = convert(given, folder, Path(scratch, "dense"), "--dequantize")
        _, kl, stderr = measure.evaluated(dense, given.model, given.text)
    nbytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return row.measured(nbytes, kl, stderr, version=version)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--mlx", type=Path, required=True, help="an environment with mlx-lm")
    parser.add_argument("--calib", required=True, help="C4's validation text")
    parser.add_argument("--text", required=True, help="WikiText-2's test text")
    parser.add_argument("--folder", type=Path, required=True, help="one for each model")
    parser.add_argument("--results", type=Path, default=results.RESULTS)
    parser.add_argument("--version", required=True, help="mlx-lm's, for the results")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    measured = {row.key for row in results.read(given.results) if row.kl}
    for tool, flags, make, version in (
        ("mlx-lm", "4 bits in groups of 64", theirs, given.version),
        (results.OURS, FLAGS, ours, None),
    ):
        row = Row("mlx", given.model, tool, flags, scoring="{engine: mlx-lm}")
        if row.key not in measured:
            results.record(row := scored(given, row, make(given), version), given.results)
            print(row, flush=True)


if __name__ == "__main__":
    main()
