"""What all parts of a decoder on a GPU share: a step's inputs, norms and projections."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import rms_norm

from compress.kernels.base import Kernel
from compress.kernels.triton.leaves import Stacked


class Step(NamedTuple):
    """The inputs of a step. Each row is one token, and a sequence may have several in a row."""

    embedded: torch.Tensor  # FP32 [rows, width]
    rotations: torch.Tensor  # FP32 [rows, all tables' cosines and sines]
    layer_inputs: torch.Tensor  # FP32 [rows, layers * width], which may have no width.
    table: torch.Tensor  # int64 [rows, layers, 3], as step.py and recurrence.py read it.
    dtype: torch.dtype  # Of the caches, and of the matmuls' inputs.

    def clone(self) -> "Step":
        embedded, rotations, layer_inputs, table = (x.clone() for x in self[:4])
        return Step(embedded, rotations, layer_inputs, table, self.dtype)

    def copy_(self, other: "Step") -> None:
        for mine, theirs in zip(self[:4], other[:4], strict=True):
            mine.copy_(theirs)


class Norm(NamedTuple):
    weight: torch.Tensor  # FP32.
    eps: float

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """In FP32, for each of the vectors that lie end to end along the last axis."""
        vectors = x.float().unflatten(-1, (-1, len(self.weight)))
        return rms_norm(vectors, self.weight.shape, self.weight, self.eps).flatten(-2)


class Rope(NamedTuple):
    """Where a table's angles are among a row's rotations. With no pairs, nothing is rotated."""

    offset: int
    pairs: int


class Projection:
    def __init__(self, parts: Sequence[Kernel], bias: torch.Tensor | None) -> None:
        self.parts, self._weights, self.bias = parts, Stacked(parts), bias
        self.rows = sum(part.format.rows for part in parts)
        self.columns = parts[0].format.columns

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = self._weights.multiply(x).contiguous()
        return y if self.bias is None else y.add_(self.bias)
