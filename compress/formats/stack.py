"""BitStack's sum of levels, of which any number of the first can be used alone."""

from typing import Self

import torch
from pydantic import Field

from compress.formats.base import Format, Tensors, TensorSpec, register_format
from compress.formats.bits import packed_width, unpack_bits


@register_format
class Stack(Format):
    """A level is a sign for each weight, times a magnitude of low rank: left · right."""

    kind = "stack"
    rank: int = Field(gt=0, le=16)
    # For each level, the loss that it removes for each of its bytes. They never rise.
    gains: tuple[float, ...] = Field(min_length=1, max_length=16)

    @property
    def label(self) -> str:
        return f"{len(self.gains)} levels of signs"

    def first(self, levels: int) -> Self:
        return self.model_copy(update={"gains": self.gains[:levels]})

    def specs(self) -> dict[str, TensorSpec]:
        level = {
            "signs": TensorSpec((self.rows, packed_width(self.columns, 1)), torch.uint8),
            "left": TensorSpec((self.rows, self.rank), torch.bfloat16),
            "right": TensorSpec((self.rank, self.columns), torch.bfloat16, by_row=False),
        }
        return {f"{k}_{index}": s for index in range(len(self.gains)) for k, s in level.items()}

    def levels(self, tensors: Tensors) -> list[list[torch.Tensor]]:
        names = ("signs", "left", "right")
        return [[tensors[f"{name}_{index}"] for name in names] for index in range(len(self.gains))]

    def decode(self, tensors: Tensors) -> torch.Tensor:
        first, *others = (
            (1 - 2.0 * unpack_bits(signs, 1, self.columns)) * (left.float() @ right.float())
            for signs, left, right in self.levels(tensors)
        )
        return sum(others, first)
