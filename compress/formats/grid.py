"""Formats in which each weight is rounded to one of the levels of its group."""

import math
from abc import abstractmethod
from typing import ClassVar

import torch
from pydantic import Field

from compress.formats.base import Format, Tensors, TensorSpec
from compress.formats.bits import packed_width

SMALLEST_HALF = 2.0**-24


class InGroups(Format):
    """A group is a run of adjacent columns in one row, with one scale. The last may be short."""

    group_size: int = Field(gt=0)

    @property
    def groups(self) -> int:
        return math.ceil(self.columns / self.group_size)

    @property
    def grouping(self) -> str:
        return f"groups of {self.group_size}" if self.groups > 1 else "per-channel"

    def by_column(self, by_group: torch.Tensor) -> torch.Tensor:
        """Repeats values [rows, groups] for each column of their group, as FP32."""
        width = min(self.group_size, self.columns)
        return by_group.float().repeat_interleave(width, 1)[:, : self.columns]

    def packed_spec(self, count: int, bits: int) -> TensorSpec:
        return TensorSpec((self.rows, packed_width(count, bits)), torch.uint8)

    def scale_spec(self, dtype: torch.dtype) -> TensorSpec:
        return TensorSpec((self.rows, self.groups), dtype)


class Grid(InGroups):
    """A format that any rounding method can aim at.

    A group's levels are set by a few numbers, `params`, such as a scale. Methods pass groups as
    [columns, rows], so that one column is contiguous, and params as [count, rows].

    Attributes:
        span: How many adjacent columns are coded together. `encode` then takes whole spans.
    """

    span: ClassVar[int] = 1

    @abstractmethod
    def fit(self, group: torch.Tensor, stretch: float, frame: torch.Tensor) -> torch.Tensor:
        """Params that cover `stretch` times the group's range, rounded as they will be stored."""

    @abstractmethod
    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        """The nearest levels' codes, from 0 to 255, as floats."""

    @abstractmethod
    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        """The values that codes stand for."""

    @abstractmethod
    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        """The stored tensors, from uint8 codes [rows, columns] and params [count, rows, groups]."""

    def round(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return self.levels(self.encode(values, params), params)

    def encode_span(
        self, values: torch.Tensor, params: torch.Tensor, whitening: torch.Tensor
    ) -> torch.Tensor:
        """The codes for one span [span, rows] whose errors are least after `whitening` @ them."""
        return self.encode(values, params)

    def frame(self, weight: torch.Tensor) -> torch.Tensor:
        """A scale that several groups share, broadcastable to [rows, groups]. `fit` gets it."""
        return weight.new_ones(())

    def stretches(self) -> list[float]:
        """The stretches that a scale search tries. Clipping a group's extremes often pays."""
        return stretches_from(0.72, 1.1, 14)

    def candidates(
        self, group: torch.Tensor, importance: torch.Tensor, frame: torch.Tensor
    ) -> torch.Tensor:
        """The params worth trying, as [count, candidates, rows]."""
        return torch.stack([self.fit(group, stretch, frame) for stretch in self.stretches()], 1)


def stretches_from(low: float, high: float, count: int) -> list[float]:
    """Evenly spaced stretches, after a 1 that comes first so that it wins ties."""
    return [1.0, *torch.linspace(low, high, count, dtype=torch.float64).tolist()]


def half_scale(scale: torch.Tensor) -> torch.Tensor:
    """The scale as FP16 stores it, but never 0, which would make the codes 0 / 0."""
    scale = scale.half().float()
    return torch.where(scale == 0, SMALLEST_HALF, scale)
