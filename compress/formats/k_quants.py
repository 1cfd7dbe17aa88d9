"""llama.cpp's K-quants and IQ4_XS: groups with integer scales, under an FP16 unit for 256 columns.

Each such block has a header of bytes. The sizes are GGUF's, but codes and scales are our plain
streams of bits. A type is one of the short classes that end this file.
"""

from abc import abstractmethod
from typing import ClassVar, Literal

import torch
from pydantic import Field

from compress.formats.base import Tensors, TensorSpec, register_format
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.grid import Grid, half_scale
from compress.formats.normal_float import NonLinear, level_table, nearest_non_linear

BLOCK = 256


def _between(first: float, last: float, count: int) -> tuple[float, ...]:
    """Evenly spaced values. Those nearest the middle come first, so that they win ties."""
    values = (first + (last - first) * index / (count - 1) for index in range(count))
    return tuple(sorted(values, key=lambda value: abs(2 * value - first - last)))


class KQuant(Grid):
    """The params are a group's whole step and offset, its integer fields, and its block's unit."""

    bits: ClassVar[int]
    scale_bits: ClassVar[int]
    # Whether a group has an offset as well as a scale. If not, its scale has a sign.
    has_offsets: ClassVar[bool]
    # The stretch that a block's widest group can reach. Error feedback widens groups after their
    # unit is set, but narrow codes gain by clipping.
    headroom: ClassVar[float] = 1.05
    searched: ClassVar[tuple[float, ...]]  # The stretches. A negative one flips the scale's sign.
    columns: int = Field(gt=0, multiple_of=BLOCK)

    @property
    def block_groups(self) -> int:
        return BLOCK // self.group_size

    @property
    def field_columns(self) -> int:
        """The columns for which a header has one field of `scale_bits`."""
        return self.group_size

    @property
    def input_noise(self) -> float:
        """The error of llama.cpp's INT8 inputs, one scale a block, over that of the codes.

        It is for the input channel that sets the block's step. A group's codes span about four
        standard deviations, and a second outlier in the block comes free, which halves it.
        """
        return BLOCK / 127**2 / (4 / 2**self.bits) ** 2 / 2

    @property
    def header_bytes(self) -> int:
        return (2 + BLOCK // self.field_columns * self.scale_bits // 8) * (1 + self.has_offsets)

    def specs(self) -> dict[str, TensorSpec]:
        headers = self.packed_spec(self.columns // BLOCK * self.header_bytes, 8)
        return {"codes": self.packed_spec(self.columns, self.bits), "scales": headers}

    def headers(self, tensors: Tensors) -> torch.Tensor:
        """The blocks' headers, as uint8 [blocks, header_bytes]."""
        if tensors["scales"].is_floating_point():
            return tensors["scales"].detach()[:, :-1].byte()
        return tensors["scales"].reshape(-1, self.header_bytes)

    def with_factors(self, tensors: Tensors, factors: torch.Tensor) -> torch.Tensor:
        """The scales as training has them: each header in floats, and then its block's factor."""
        return torch.cat([self.headers(tensors).to(factors), factors[:, None]], 1)

    @abstractmethod
    def units(self, tensors: Tensors) -> torch.Tensor:
        """The units of the scales and of any offsets, as FP16 [blocks, 1 or 2]."""

    @abstractmethod
    def fields(self, tensors: Tensors) -> torch.Tensor:
        """The scales and any offsets, as integers [blocks, 1 or 2, block_groups]."""

    @abstractmethod
    def _needs(self, groups: torch.Tensor) -> torch.Tensor:
        """The least unit at which each of groups [rows, groups, columns] fits."""

    def steps(self, tensors: Tensors) -> torch.Tensor:
        """The groups' whole steps and any offsets, as FP32 [blocks, 1 or 2, block_groups]."""
        steps = self.fields(tensors) * self.units(tensors).float()[..., None]
        scales = tensors["scales"]
        return steps * scales[:, -1, None, None] if scales.is_floating_point() else steps

    def rescaled(self, tensors: Tensors, factors: torch.Tensor) -> torch.Tensor:
        """The headers, with each block's weights multiplied by its one of `factors` [blocks]."""
        units = (self.units(tensors) * factors[:, None]).half().view(torch.uint8)
        headers = self.headers(tensors).clone()
        headers[:, slice(4) if self.has_offsets else slice(-2, None)] = units
        return headers.view(self.rows, -1)

    def decode(self, tensors: Tensors) -> torch.Tensor:
        parts = self.steps(tensors)
        codes = unpack_bits(tensors["codes"], self.bits, self.columns).float()
        groups = codes.view(-1, self.block_groups, self.group_size)
        return self.levels(groups, parts.transpose(0, 1)[..., None]).view(self.rows, self.columns)

    def check(self, tensors: Tensors) -> None:
        if not self.units(tensors).isfinite().all():
            raise ValueError("its scales are not finite")

    def stretches(self) -> list[float]:
        return list(self.searched)

    def frame(self, weight: torch.Tensor) -> torch.Tensor:
        needs = self._needs(weight.unflatten(1, (-1, self.group_size)))
        units = half_scale(self.headroom * needs.unflatten(1, (-1, self.block_groups)).amax(2))
        return units.repeat_interleave(self.block_groups, 1)

    def _packed(self, codes: torch.Tensor, *parts: torch.Tensor) -> Tensors:
        headers = torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)
        return {"codes": pack_bits(codes, self.bits), "scales": headers.view(len(codes), -1)}


class AffineKQuant(KQuant):
    """weight = unit · scale · code − offsets' unit · offset.

    A header has the two units, then the scales, then the offsets.
    """

    has_offsets = True
    shifts: ClassVar[tuple[float, ...]] = _between(-0.56, 0.56, 8)  # Of the levels, in steps.

    @property
    def _top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def _offset_unit(self) -> int:
        """We store offsets in this many of the scales' unit, so that both use their range."""
        return 1 << (self.bits - 1)

    def units(self, tensors: Tensors) -> torch.Tensor:
        return self.headers(tensors)[:, :4].contiguous().view(torch.float16)

    def fields(self, tensors: Tensors) -> torch.Tensor:
        fields = unpack_bits(self.headers(tensors)[:, 4:], self.scale_bits, 2 * self.block_groups)
        return fields.view(-1, 2, self.block_groups)

    def _needs(self, groups: torch.Tensor) -> torch.Tensor:
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        steps = torch.maximum((high - low) / self._top, -low / self._offset_unit)
        return steps / ((1 << self.scale_bits) - 1)

    def candidates(
        self, group: torch.Tensor, importance: torch.Tensor, frame: torch.Tensor
    ) -> torch.Tensor:
        stretches, shifts = group.new_tensor(self.searched), group.new_tensor(self.shifts)
        return self._fit(group, stretches[:, None], shifts[:, None, None], frame).flatten(1, 2)

    def fit(self, group: torch.Tensor, stretch: float, frame: torch.Tensor) -> torch.Tensor:
        return self._fit(group, stretch, 0.0, frame)

    def _fit(
        self,
        group: torch.Tensor,
        stretch: torch.Tensor | float,
        shift: torch.Tensor | float,
        frame: torch.Tensor,
    ) -> torch.Tensor:
        """The levels are centred on the group's range, and then moved by `shift` steps."""
        low, high = group.amin(0).clamp(max=0), group.amax(0).clamp(min=0)
        most, offset_unit = (1 << self.scale_bits) - 1, frame * self._offset_unit
        scale = ((high - low) * stretch / (self._top * frame)).round().clamp(1, most)
        offset = (scale * frame * (self._top / 2 + shift) - (high + low) / 2) / offset_unit
        offset = offset.round().clamp(0, most) * (low < 0)
        params = scale * frame, offset * offset_unit, scale, offset, frame
        return torch.stack(torch.broadcast_tensors(*params))

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (values + params[1]).div_(params[0]).round_().clamp_(0, self._top)

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (codes * params[0]).sub_(params[1])

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        *_, scales, offsets, frames = params.reshape(len(params), -1, self.block_groups)
        units = (frames[:, :1] * frames.new_tensor([1, self._offset_unit])).half()
        fields = torch.cat([scales, offsets], dim=1).to(torch.uint8)
        return self._packed(codes, units, pack_bits(fields, self.scale_bits))


class SignedKQuant(KQuant):
    """weight = unit · scale · (code − 2^(bits − 1)).

    A header has the scales in two's complement, then their unit.
    """

    has_offsets = False

    @property
    def _lowest(self) -> int:
        """The level that is farthest from zero."""
        return -(1 << (self.bits - 1))

    def units(self, tensors: Tensors) -> torch.Tensor:
        return self.headers(tensors)[:, -2:].contiguous().view(torch.float16)

    def fields(self, tensors: Tensors) -> torch.Tensor:
        fields = unpack_bits(self.headers(tensors)[:, :-2], self.scale_bits, self.block_groups)
        spare = 8 - self.scale_bits
        return ((fields << spare).view(torch.int8) >> spare)[:, None]

    def _needs(self, groups: torch.Tensor) -> torch.Tensor:
        return groups.abs().amax(2) / (-self._lowest * ((1 << (self.scale_bits - 1)) - 1))

    def candidates(
        self, group: torch.Tensor, importance: torch.Tensor, frame: torch.Tensor
    ) -> torch.Tensor:
        stretches = group.new_tensor(self.searched)[:, None]
        return self._fit(group, stretches, frame.expand(len(stretches), -1))

    def fit(self, group: torch.Tensor, stretch: float, frame: torch.Tensor) -> torch.Tensor:
        return self._fit(group, stretch, frame)

    def _fit(
        self, group: torch.Tensor, stretch: torch.Tensor | float, frame: torch.Tensor
    ) -> torch.Tensor:
        """At a positive stretch, the group's larger side gets the farthest level."""
        low, high = group.amin(0), group.amax(0)
        wanted = torch.where(high > -low, high, low) * stretch / (self._lowest * frame)
        most = 1 << (self.scale_bits - 1)
        scale = wanted.abs().round_().clamp_(min=1).copysign_(wanted).clamp_(-most, most - 1)
        return torch.stack([scale * frame, scale, frame])

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (values / params[0]).round_().sub_(self._lowest).clamp_(0, (1 << self.bits) - 1)

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (codes + self._lowest).mul_(params[0])

    def round(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (values / params[0]).round_().clamp_(self._lowest, -self._lowest - 1).mul_(params[0])

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        _, scales, frames = params.reshape(len(params), -1, self.block_groups)
        fields = scales.to(torch.int8).view(torch.uint8) & ((1 << self.scale_bits) - 1)
        return self._packed(codes, pack_bits(fields, self.scale_bits), frames[:, :1].half())


@register_format
class Q2K(AffineKQuant):
    kind, bits, scale_bits = "q2_k", 2, 4
    group_size: Literal[16] = 16
    headroom, searched = 0.9, (1.0, 0.92, 0.83, 0.74, 0.64)
    shifts = (0, -0.15, 0.15, -0.3, 0.3, -0.45, 0.45)


@register_format
class Q3K(SignedKQuant):
    kind, bits, scale_bits = "q3_k", 3, 6
    group_size: Literal[16] = 16
    searched = (1.0, 0.78, 0.84, 0.89, 0.94, 1.06, 1.12, 1.2, -1.0, -1.08, -1.16, -1.25, -1.35)


@register_format
class Q4K(AffineKQuant):
    kind, bits, scale_bits = "q4_k", 4, 6
    group_size: Literal[32] = 32
    searched = (1.0, *_between(0.82, 1.06, 11))


@register_format
class Q5K(AffineKQuant):
    kind, bits, scale_bits = "q5_k", 5, 6
    group_size: Literal[32] = 32
    searched = (1.0, *_between(0.9, 1.08, 11))


@register_format
class Q6K(SignedKQuant):
    kind, bits, scale_bits = "q6_k", 6, 8
    group_size: Literal[16] = 16
    searched = (1.0, *_between(0.96, 1.16, 23), *_between(-0.99, -1.16, 24))


@register_format
class IQ4XS(SignedKQuant):
    """Its codes name the levels of IQ4_NL."""

    kind, bits, scale_bits = "iq4_xs", 4, 6
    group_size: Literal[32] = 32
    searched = (1.0, 0.88, 0.92, 0.96, 1.04, 1.08, 1.13, 1.19, -1.0, -1.04, -1.08, -1.13, -1.19)

    @property
    def _lowest(self) -> int:
        return int(NonLinear.table[0])

    def _fit(
        self, group: torch.Tensor, stretch: torch.Tensor | float, frame: torch.Tensor
    ) -> torch.Tensor:
        params = super()._fit(group, stretch, frame)
        params[:2] *= group.any(0)  # No level is 0, so only a scale of 0 keeps zeros exact.
        return params

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return nearest_non_linear(values / params[0], as_codes=True)

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return level_table(codes.device, NonLinear.table)[codes.int()].mul_(params[0])

    def round(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return nearest_non_linear(values / params[0]).mul_(params[0])
