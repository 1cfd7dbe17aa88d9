#!/usr/bin/env python
"""Times each weight format's CPU matmul, in turns with plain integers of the same bits.

    python scripts/format_speed.py [SCHEME ...]

The weights are random, and too large for the CPU's caches. Decode is one token, and prefill 96.
"""

import argparse
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Any, NamedTuple

import torch

from compress.formats import Weight
from compress.kernels import cpu, prepare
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


class Speed(NamedTuple):
    """A format's GMAC/s, and their ratio to those of the integers, by phase."""

    name: str
    bits: int
    rates: dict[str, float]
    ratios: dict[str, float]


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


def format_speeds(only: Iterable[str] = ()) -> Iterator[Speed]:
    """Times all formats, or those named, on torch's current number of threads."""
    wanted = set(only)
    for bits, names in FORMATS.items():
        if not (chosen := [name for name in names if not wanted or name in wanted]):
            continue
        plain = f"W{bits}A16"
        integers = _timers({"scheme": plain})
        for name in (plain, *chosen):
            step = {"scheme": plain, "method": name} if name == "trellis" else {"scheme": name}
            timers, rates, ratios = integers if name == plain else _timers(step), {}, {}
            for phase, (rows, tokens) in PHASES.items():
                turns = [(min(timers[phase]()), min(integers[phase]())) for _ in range(TURNS)]
                rates[phase] = rows * COLUMNS * tokens / median(own for own, _ in turns) / 1e9
                ratios[phase] = 1 if name == plain else median(other / own for own, other in turns)
            yield Speed(name, bits, rates, ratios)


def _timers(step: Step) -> dict[str, partial[list[float]]]:
    """For each phase, a function that times a few matmuls."""
    weight, timers = random_weight(step, PHASES["decode"][0], COLUMNS), {}
    for phase, (rows, tokens) in PHASES.items():
        kernel = prepare(weight.take(slice(rows)), CPU)
        multiply = partial(kernel.multiply, random_matrix(tokens, COLUMNS))
        timers[phase] = partial(repeat, multiply, number=1, repeat=3)
    return timers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCHEME", help="or `trellis`; default: all")
    names = parser.parse_args().names
    if unknown := set(names).difference(*FORMATS.values()):
        parser.error(f"these are not among the formats that it times: {', '.join(unknown)}")
    print(f"{cpu.instruction_set()}, {torch.get_num_threads()} threads\n")
    print("| Format | Bits | Decode, GMAC/s | Ratio | Prefill, GMAC/s | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for speed in format_speeds(names):
        cells = [f"{speed.rates[phase]:.1f} | {speed.ratios[phase]:.2f}×" for phase in PHASES]
        print(f"| `{speed.name}` | {speed.bits} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
