"""The decomposing step."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from compress.decompose.factors import NETWORKS
from compress.recipe.section import Patterns, Section, named_fraction

FAMILIES = ("svd", *NETWORKS, "auto")


class Decompose(Section):
    """Replaces matrices by factors.

    Attributes:
        kind: The kind of step. `decompose: svd:0.2` is short for this and the spec.
        spec: `svd`, `tucker`, `tt`, `ring` or `auto`, and the fraction to remove.
        rank: With the spec `svd` alone, one rank in place of a fraction.
        targets: Patterns of the matrices. With none, every projection of every block.
        embedding: Whether the embedding and the head take part too.
        uniform: Whether every matrix loses the same fraction.
        calibrated: Whether the factors are fitted to data, or to the weights alone.
        error_correction: How far the factors make up for earlier layers' error, from 0 to 1.
    """

    kind: Literal["decompose"] = "decompose"
    spec: str
    rank: int | None = Field(default=None, gt=0)
    targets: Patterns = ()
    embedding: bool = False
    uniform: bool = False
    calibrated: bool = True
    error_correction: float = Field(default=1.0, ge=0, le=1)

    @field_validator("spec", mode="before")
    @classmethod
    def _plain_spec(cls, spec: object) -> str:
        return "svd" if str(spec).strip().lower() == "svd" else "{}:{:g}".format(*_read(spec))

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        if (self.spec == "svd") != (self.rank is not None):
            raise ValueError("give a fraction, as in svd:0.2, or in a recipe `svd` with a rank")
        return self

    @property
    def families(self) -> tuple[str, ...]:
        family = self.spec.partition(":")[0]
        if family == "auto":
            return ("svd", *NETWORKS) if self.needs_sensitivity else ("svd",)
        return (family,)

    @property
    def fraction(self) -> float:
        return _read(self.spec)[1]

    @property
    def needs_data(self) -> bool:
        return self.calibrated

    @property
    def needs_sensitivity(self) -> bool:
        return self.calibrated and not self.uniform and self.rank is None


def _read(spec: object) -> tuple[str, float]:
    return named_fraction(spec, "decomposition", FAMILIES, "svd:0.2")
