"""docs/figures/speeds.csv, which holds the speeds in the docs as ratios of runs taken in turns."""

from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Self

import results
import torch

SPEEDS = results.RESULTS.with_name("speeds.csv")

Pair = tuple[float, float]  # Our figure and the other's, from one turn.


@dataclass(frozen=True)
class Speed:
    """One of our figures, held against another's. The figure and the ratio are medians."""

    table: str
    what: str
    against: str
    unit: str
    figure: str = ""
    ratio: str = ""
    lowest: str = ""  # Of the turns' ratios.
    highest: str = ""
    version: str = ""  # Our commit.
    peer: str = ""  # The other tool's release.
    cpu: str = ""
    threads: str = ""

    @property
    def key(self) -> tuple[str, ...]:
        return self.table, self.what, self.against

    @classmethod
    def measured(
        cls, table: str, what: str, against: str, unit: str, turns: Sequence[Pair], peer: str = ""
    ) -> Self:
        ratios = [ours / other for ours, other in turns]
        spread = (min(ratios), max(ratios)) if len(ratios) > 1 else ()
        figures = median(ours for ours, _ in turns), median(ratios), *spread
        return cls(
            table,
            what,
            against,
            unit,
            *map(_rounded, figures),
            version=results.commit(),
            peer=peer,
            cpu=results.cpu(),
            threads=str(torch.get_num_threads()),
        )

    @property
    def rival(self) -> str:
        return f"{self.against} ({self.peer})" if self.peer else self.against

    @property
    def spread(self) -> str:
        return f"{self.lowest} to {self.highest}" if self.lowest else ""

    def __str__(self) -> str:
        ratio = f"{self.ratio}× ({self.spread})" if self.spread else f"{self.ratio}×"
        return f"{self.what}: {self.figure} {self.unit}, or {ratio} against {self.against}"


def read(path: Path = SPEEDS) -> list[Speed]:
    return results.read_table(Speed, path)


def report(speeds: Iterable[Speed], path: Path | None) -> None:
    """Prints each as soon as it is measured, and records it if there is a path."""
    for speed in speeds:
        print(speed, flush=True)
        if path:
            results.record(speed, path)


def add_record_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--record",
        type=Path,
        nargs="?",
        const=SPEEDS,
        metavar="FILE",
        help="also write the figures to this file, or to that of the docs",
    )


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
