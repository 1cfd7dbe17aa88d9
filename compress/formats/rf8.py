"""RF8: a weight keeps its two leading set bits, so that a product with it is two shifts and a sum.

From the work on generalized Gaussian priors for language models. The layout of the byte is ours,
and our kernels multiply in floats, so it is no faster than FP8.
"""

from functools import cache
from typing import ClassVar

import torch

from compress.formats.base import Tensors, TensorSpec, register_format
from compress.formats.grid import Grid
from compress.formats.small_floats import power_below

SIGN = 128
SMALLEST_SCALE = 2.0**-80


@cache
def magnitudes(device: torch.device) -> torch.Tensor:
    """The 128 of them, rising. Code 4e + d is 2^(e − 31) · (1 + 2^(d − 4)), but code 0 is zero."""
    codes = torch.arange(SIGN, device=device)
    return torch.exp2(codes // 4 - 31.0) * (1 + torch.exp2(codes % 4 - 4.0)) * (codes > 0)


@register_format
class Rf8(Grid):
    """A sign, five bits for the first set bit and two for the second. Scales are powers of two."""

    kind = "rf8"
    bits: ClassVar[int] = 8

    @property
    def label(self) -> str:
        return f"rf8, {self.grouping}"

    def specs(self) -> dict[str, TensorSpec]:
        return {
            "codes": self.packed_spec(self.columns, 8),
            "scales": self.scale_spec(torch.float32),
        }

    def trainable(self) -> list[str]:
        return []

    def decode(self, tensors: Tensors) -> torch.Tensor:
        return self.levels(tensors["codes"], self.by_column(tensors["scales"])[None])

    def stretches(self) -> list[float]:
        return [1.0]

    def fit(self, group: torch.Tensor, stretch: float, frame: torch.Tensor) -> torch.Tensor:
        return 2 * power_below(group.abs().amax(0)).clamp(min=SMALLEST_SCALE)[None]

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        table = magnitudes(values.device)
        codes = torch.bucketize(
            (values / params[0]).abs().contiguous(), (table[1:] + table[:-1]) / 2
        )
        return (codes + SIGN * values.signbit()).float()

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        table = magnitudes(codes.device)
        return torch.cat([table, -table])[codes.int()].mul_(params[0])

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        return {"codes": codes.contiguous(), "scales": params[0].contiguous()}
