"""A size or a loss to meet, in place of a scheme."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from compress.recipe.section import Section

FLAGS = {
    "size": "--target-size",
    "bits": "--target-bits",
    "memory": "--target-memory",
    "max_kl": "--max-kl",
}


def read_size(given: object) -> int:
    """Bytes, from a whole number of them or from text with a unit. MB is 10⁶, and MiB 2²⁰."""
    if type(given) is int and given >= 10_000:
        return given
    text = str(given).strip()
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|(b|bytes))?", text, re.I)
    if not found:
        raise ValueError(f"{text[:40]!r} is no size: write it like 4GB, 3.5GiB or 800MB")
    number, prefix, binary, plain = found.groups()
    if not (prefix or plain):
        raise ValueError(f"{text} has no unit: write it like {text}MB or {text}GB")
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


Size = Annotated[int, BeforeValidator(read_size)]


class Target(Section):
    """A budget, for which each matrix's format is chosen. It has one of the four kinds.

    Attributes:
        size: On disk, such as `4GB`.
        bits: For each weight of the blocks, on disk.
        memory: For the weights, the KV cache and activations.
        context: The tokens that `memory` has a cache for.
        max_kl: The most KL on held-out text.
        calibrated: Whether the choice and the solvers use data.
        trellis: Whether trellises are on offer. Plain integers decode faster.
    """

    size: Size | None = None
    bits: float | None = Field(default=None, ge=2, le=16)
    memory: Size | None = None
    context: int | None = Field(default=None, gt=0)
    max_kl: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    calibrated: bool = True
    trellis: bool = True

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        given = [flag for name, flag in FLAGS.items() if getattr(self, name) is not None]
        if self.context is not None and self.memory is None:
            raise ValueError("--context goes with --target-memory")
        if len(given) != 1:
            raise ValueError(f"give one target, not {' and '.join(given) or 'none'}")
        if self.max_kl and not self.calibrated:
            raise ValueError("--max-kl is measured on text, and --effort fast uses none")
        return self
