"""Weights of −1, 0 or 1 times a group's scale, five to a byte."""

import math

import torch
from torch.nn.functional import pad

from compress.formats.base import Tensors, TensorSpec, register_format
from compress.formats.bits import packed_width
from compress.formats.grid import Grid, half_scale, stretches_from

POWERS = (1, 3, 9, 27, 81)


@register_format
class Ternary(Grid):
    """80 columns take 16 bytes. A byte is a base-3 fraction, whose digits are 16 columns apart.

    So a digit takes two multiplications and no division, and 16 adjacent ones come at once.
    """

    kind = "ternary"

    @property
    def label(self) -> str:
        return f"ternary, {self.grouping}"

    @property
    def resident_bytes(self) -> int:
        """On a CPU, a digit takes two bits."""
        return max(self.nbytes, self.rows * (packed_width(self.columns, 2) + 2 * self.groups))

    def specs(self) -> dict[str, TensorSpec]:
        codes = self.packed_spec(16 * math.ceil(self.columns / 80), 8)
        return {"codes": codes, "scales": self.scale_spec(torch.float16)}

    def decode(self, tensors: Tensors) -> torch.Tensor:
        fractions = tensors["codes"].unflatten(1, (-1, 1, 16)).short()
        digits = (fractions * fractions.new_tensor(POWERS)[:, None] & 255) * 3 >> 8
        codes = digits.flatten(1)[:, : self.columns].float()
        return self.levels(codes, self.by_column(tensors["scales"])[None])

    def stretches(self) -> list[float]:
        return stretches_from(0.25, 0.8, 12)

    def fit(self, group: torch.Tensor, stretch: float, frame: torch.Tensor) -> torch.Tensor:
        return half_scale(group.abs().amax(0) * stretch)[None]

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (values / params[0]).round_().clamp_(-1, 1).add_(1)

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (codes - 1).mul_(params[0])

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        digits = pad(codes, (0, -self.columns % 80), value=1).unflatten(1, (-1, 5, 16)).int()
        numbers = (digits * digits.new_tensor(POWERS[::-1])[:, None]).sum(2).flatten(1)
        fractions = ((numbers * 256 + 242) // 243).to(torch.uint8)
        return {"codes": fractions, "scales": params[0].half().contiguous()}
