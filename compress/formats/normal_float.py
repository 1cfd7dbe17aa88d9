"""Sixteen fixed levels that are densest near zero, times a group's scale."""

from functools import cache
from typing import ClassVar, Literal

import torch

from compress.formats.base import Tensors, TensorSpec, register_format
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.grid import SMALLEST_HALF, Grid, half_scale, stretches_from

LEVELS = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)


@cache
def level_table(device: torch.device, levels: tuple[float, ...] = LEVELS) -> torch.Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=device)


@register_format
class NormalFloat(Grid):
    """NF4, whose levels are quantiles of the normal distribution.

    QLoRA (Dettmers et al., 2023): https://arxiv.org/abs/2305.14314
    """

    kind = "nf4"
    table: ClassVar[tuple[float, ...]] = LEVELS

    @property
    def label(self) -> str:
        return f"{self.kind}, {self.grouping}"

    def specs(self) -> dict[str, TensorSpec]:
        codes = self.packed_spec(self.columns, 4)
        return {"codes": codes, "scales": self.scale_spec(torch.float16)}

    def decode(self, tensors: Tensors) -> torch.Tensor:
        codes = unpack_bits(tensors["codes"], 4, self.columns)
        return self.levels(codes, self.by_column(tensors["scales"])[None])

    def stretches(self) -> list[float]:
        return stretches_from(0.8, 1.08, 6)

    def fit(self, group: torch.Tensor, stretch: float, frame: torch.Tensor) -> torch.Tensor:
        return half_scale(group.abs().amax(0) * stretch)[None]

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        table = level_table(values.device, self.table)
        edges = (table[1:] + table[:-1]) / 2
        return torch.bucketize((values / params[0]).contiguous(), edges).float()

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return level_table(codes.device, self.table)[codes.int()].mul_(params[0])

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        return {"codes": pack_bits(codes, 4), "scales": params[0].half().contiguous()}


@register_format
class NonLinear(NormalFloat):
    """llama.cpp's IQ4_NL. Its levels are bytes, none of them is 0, and a scale may be negative."""

    kind = "iq4_nl"
    table = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    group_size: Literal[32] = 32

    def stretches(self) -> list[float]:
        return stretches_from(0.86, 1.16, 11) + stretches_from(-0.98, -1.22, 5)[1:]

    def fit(self, group: torch.Tensor, stretch: float, frame: torch.Tensor) -> torch.Tensor:
        low, high = group.amin(0), group.amax(0)
        return half_scale(torch.where(high > -low, high, low) * (stretch / -127))[None]

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return nearest_non_linear(values / params[0], as_codes=True)

    def round(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return nearest_non_linear(values / params[0]).mul_(params[0])

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        # Only a scale of 0 keeps a group of zeros exact.
        return super().pack(codes, params * (params != SMALLEST_HALF))


def nearest_non_linear(ratios: torch.Tensor, as_codes: bool = False) -> torch.Tensor:
    """Returns the nearest levels of IQ4_NL, or their codes. It overwrites the ratios."""
    halves = ratios.nan_to_num_().clamp_(-128, 127).mul_(2).add_(256).int()
    codes, levels = _nearest_by_halves(ratios.device)
    return (codes if as_codes else levels).index_select(0, halves.flatten()).view(ratios.shape)


@cache
def _nearest_by_halves(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The code and the level for each half step. A look-up is quicker than a search."""
    table = level_table(device, NonLinear.table)
    middles = (torch.arange(512, device=device) - 255.5) / 2
    codes = (middles[:, None] - table).abs().argmin(1)
    return codes.float(), table[codes]
