"""The pruning step."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from compress.errors import unknown
from compress.prune.experts import EXPERTS
from compress.prune.masks import MASKS
from compress.prune.pattern import Pattern
from compress.prune.units import UNITS
from compress.recipe.section import Patterns, Section, named_fraction

LONGEST_RUN = 64
BLOCK_CHOICES = {
    "sensitivity": "Removes the blocks whose absence adds the least loss.",
    "late": "Removes the blocks before the last, without data.",
}
# For each kind, its methods, and those of them that need no data. The default comes first in both.
METHODS: dict[str, tuple[list[str], list[str]]] = {
    "N:M": (list(MASKS), ["magnitude"]),
    "unstructured": (list(MASKS), ["magnitude"]),
    "width": (list(UNITS), ["extremes", "magnitude"]),
    "heads": (["obs", "structprune", "magnitude"], ["magnitude"]),
    "depth": (list(BLOCK_CHOICES), ["late"]),
    "experts": (list(EXPERTS), []),
}


class Prune(Section):
    """Removes weights, units, heads, blocks or experts.

    Attributes:
        kind: The kind of step. `prune: 2:4` is short for this and the spec.
        spec: N:M, or a fraction of `unstructured`, `width`, `heads`, `depth` or `experts`.
        method: How they are chosen. The default follows the spec.
        targets: For sparsity, patterns of the matrices. With none, every projection of every block.
        uniform: Whether every block loses as much, so that a plain config can describe the result.
        permute: For N:M, whether the columns are reordered first.
        error_correction: How far the weights make up for earlier layers' error, from 0 to 1.
    """

    kind: Literal["prune"] = "prune"
    spec: str
    method: str = ""
    targets: Patterns = ()
    uniform: bool = False
    permute: bool = False
    error_correction: float = Field(default=1.0, ge=0, le=1)

    @classmethod
    def _defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"method": METHODS[read_spec(given.get("spec", ""))[0]][0][0]}

    @field_validator("spec", mode="before")
    @classmethod
    def _plain_spec(cls, spec: object) -> str:
        what, fraction, run = read_spec(spec)
        return f"{round((1 - fraction) * run)}:{run}" if run else f"{what}:{fraction:g}"

    @field_validator("method")
    @classmethod
    def _plain_method(cls, method: str) -> str:
        return method.strip().lower()

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        if self.method not in METHODS[self.what][0]:
            raise unknown(f"method for {self.what} pruning", self.method, METHODS[self.what][0])
        if self.targets and self.pattern is None:
            raise ValueError(f"{self.what} pruning takes no targets: protect blocks with ignore")
        if self.permute and self.what != "N:M":
            raise ValueError("only N:M pruning permutes")
        return self

    @property
    def what(self) -> str:
        return read_spec(self.spec)[0]

    @property
    def fraction(self) -> float:
        """The fraction that is removed."""
        return read_spec(self.spec)[1]

    @property
    def pattern(self) -> Pattern | None:
        """The sparsity pattern, or None if the step makes matrices smaller instead."""
        what, fraction, run = read_spec(self.spec)
        return Pattern(1 - fraction, run) if what in ("N:M", "unstructured") else None

    @property
    def chooses_units(self) -> bool:
        """Whether it picks MLP units or heads by data, for which it weighs the outputs."""
        return self.what in ("width", "heads") and self.needs_data

    @property
    def nests(self) -> bool:
        """Whether it only sorts the units, and leaves the width to be chosen at loading."""
        return self.what == "width" and UNITS[self.method].nests

    @property
    def needs_data(self) -> bool:
        return self.method not in METHODS[self.what][1]


def read_spec(spec: object) -> tuple[str, float, int | None]:
    """The kind, the fraction removed, and for N:M its M."""
    if found := re.fullmatch(r"\s*(\d{1,9})\s*:\s*(\d{1,9})\s*", str(spec)):
        kept, run = map(int, found.groups())
        if not 0 < kept < run <= LONGEST_RUN:
            raise ValueError(
                f"{kept}:{run} is no pattern: N:M keeps N of each M, and 0 < N < M ≤ {LONGEST_RUN}"
            )
        return "N:M", 1 - kept / run, run
    return *named_fraction(spec, "pruning", METHODS.keys() - {"N:M"}, "2:4 or width:0.25"), None
