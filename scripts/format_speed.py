#!/usr/bin/env python
"""Times each weight format's CPU matmul, in turns with plain integers of the same bits.

    python scripts/format_speed.py [SCHEME ...]

The weights are random, and too large for the CPU's caches. Decode is one token, and prefill 96.
"""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from timeit import repeat
from typing import Any

import speeds
import torch
from speeds import Speed

from compress.formats import Weight
from compress.kernels import prepare
from compress.pipeline.plan.treatment import Treatment
from compress.recipe import Quantize
from compress.solve import Problem

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from weights import random_matrix, rounded

Step = dict[str, Any]
DRAWN_ROWS, COLUMNS, TURNS = 128, 2048, 5
PHASES = {"decode": (1 << 16, 1), "prefill": (1 << 10, 96)}  # Rows and tokens.
CPU = torch.device("cpu")

# The formats by the bits of their codes. "trellis" is the method on integers of those bits.
FORMATS = {
    2: ("W2A16_ASYM", "TERNARY", "Q2_K", "CODEBOOK2", "trellis"),
    3: ("Q3_K", "IQ3_S", "CODEBOOK3", "trellis"),
    4: (
        *("W4A16_ASYM", "Q4_0", "Q4_K", "IQ4_NL", "IQ4_XS", "NF4", "MXFP4A16", "NVFP4A16"),
        *("CODEBOOK4", "trellis"),
    ),
    5: ("Q5_0", "Q5_K", "trellis"),
    6: ("Q6_K",),
    8: ("Q8_0", "FP8A16"),
}


def random_weight(step: Step, rows: int, columns: int) -> Weight:
    """Returns a weight in the step's format, made quickly by repeating a few random rows."""
    matrix = random_matrix(DRAWN_ROWS, columns) / columns**0.5
    if step.get("method") == "trellis":  # It has no nearest level.
        drawn = Treatment(torch.bfloat16, Quantize(**step)).solve_alone(Problem(matrix))
    else:
        drawn = rounded(step, matrix)
    whole = drawn.format.with_rows(rows)
    specs, copies = whole.specs(), -(-rows // DRAWN_ROWS)
    tiled = {n: torch.cat([t] * copies)[: specs[n].shape[0]] for n, t in drawn.tensors.items()}
    return Weight(whole, tiled)


def format_speeds(only: Iterable[str], phase: str) -> Iterator[Speed]:
    """Times all formats, or those named, on torch's current number of threads."""
    wanted, (rows, tokens) = set(only), PHASES[phase]
    for bits, names in FORMATS.items():
        if not (chosen := [name for name in names if not wanted or name in wanted]):
            continue
        plain = f"W{bits}A16"
        integers = _timer({"scheme": plain}, rows, tokens)
        for name in chosen:
            step = {"scheme": plain, "method": name} if name == "trellis" else {"scheme": name}
            own = _timer(step, rows, tokens)
            turns = [(own(), integers()) for _ in range(TURNS)]
            what = "A trellis" if name == "trellis" else f"`{name}`"
            yield Speed.measured(f"format-{phase}", what, f"`{plain}`", "GMAC/s", turns)


def _timer(step: Step, rows: int, tokens: int) -> Callable[[], float]:
    """Makes a function that gives the best rate of a few matmuls."""
    kernel = prepare(random_weight(step, rows, COLUMNS), CPU)
    multiply = partial(kernel.multiply, random_matrix(tokens, COLUMNS))
    return lambda: rows * COLUMNS * tokens / min(repeat(multiply, number=1, repeat=3)) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCHEME", help="or `trellis`; default: all")
    parser.add_argument("--phase", choices=PHASES, default="decode")
    speeds.add_record_flag(parser)
    given = parser.parse_args()
    if unknown := set(given.names).difference(*FORMATS.values()):
        parser.error(f"these are not among the formats that it times: {', '.join(unknown)}")
    speeds.report(format_speeds(given.names, given.phase), given.record)


if __name__ == "__main__":
    main()
