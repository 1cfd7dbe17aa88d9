"""Integers in groups: weight = scale · (code − zero)."""

import torch
from pydantic import Field

from compress.formats.base import Tensors, TensorSpec, register_format
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.grid import Grid, half_scale, stretches_from

# The fewer the levels, the more it pays to clip.
SMALLEST_STRETCH = {2: 0.4, 3: 0.58, 4: 0.72}


@register_format
class Integer(Grid):
    """Unsigned codes and an FP16 scale for each group.

    A symmetric group's zero is 2^(bits − 1). Its scale may be negative, which gives the one extra
    level to whichever side has the largest value. An asymmetric group stores its zero.
    """

    kind = "integer"
    bits: int = Field(ge=2, le=8)
    symmetric: bool = True

    @property
    def label(self) -> str:
        return f"int{self.bits}{'' if self.symmetric else ' asymmetric'}, {self.grouping}"

    def specs(self) -> dict[str, TensorSpec]:
        codes, zeros = (self.packed_spec(count, self.bits) for count in (self.columns, self.groups))
        specs = {"codes": codes, "scales": self.scale_spec(torch.float16)}
        return specs if self.symmetric else {**specs, "zeros": zeros}

    def decode(self, tensors: Tensors) -> torch.Tensor:
        codes, zeros = tensors["codes"], self.zeros(tensors)
        if not codes.is_floating_point():  # In training, they come unpacked.
            codes = unpack_bits(codes, self.bits, self.columns).float()
        codes = codes - (1 << (self.bits - 1) if zeros is None else self.by_column(zeros))
        return codes.mul_(self.by_column(tensors["scales"]))

    def zeros(self, tensors: Tensors) -> torch.Tensor | None:
        """The zero points as uint8 [rows, groups], if they are stored."""
        return None if self.symmetric else unpack_bits(tensors["zeros"], self.bits, self.groups)

    def stretches(self) -> list[float]:
        return stretches_from(SMALLEST_STRETCH.get(self.bits, 0.86), 1.1, 14)

    def candidates(
        self, group: torch.Tensor, importance: torch.Tensor, frame: torch.Tensor
    ) -> torch.Tensor:
        return self.fit(group, group.new_tensor(self.stretches())[:, None], frame)

    def fit(
        self, group: torch.Tensor, stretch: float | torch.Tensor, frame: torch.Tensor
    ) -> torch.Tensor:
        # The range always includes 0, so that 0 is a level.
        low, high = group.amin(0).clamp(max=0), group.amax(0).clamp(min=0)
        middle, top = 1 << (self.bits - 1), (1 << self.bits) - 1
        span = (
            torch.where(high > -low, high, low) / -middle if self.symmetric else (high - low) / top
        )
        scale = half_scale(span * stretch)
        if self.symmetric:
            return torch.stack([scale, torch.full_like(scale, middle)])
        return torch.stack([scale, (-low * stretch / scale).round().clamp(0, top)])

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (values / params[0]).round_().add_(params[1]).clamp_(0, (1 << self.bits) - 1)

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (codes - params[1]).mul_(params[0])

    def round(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        if not self.symmetric:
            return super().round(values, params)
        middle, scale = 1 << (self.bits - 1), params[0]
        return (values / scale).round_().clamp_(-middle, middle - 1).mul_(scale)

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        tensors = {"codes": pack_bits(codes, self.bits), "scales": params[0].half().contiguous()}
        if not self.symmetric:
            tensors["zeros"] = pack_bits(params[1].to(torch.uint8), self.bits)
        return tensors
