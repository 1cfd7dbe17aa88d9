# mypy: disable-error-code="no-untyped-def"
"""One tile decoder for each leaf, which reads the checkpoint's own layout.

A tile lies within one group, so it is a matrix of levels and a scale for each row. Apart from the
tables' levels, they are exact in FP16 and BF16. Small floats are decoded by their bits, because
sm_80 has no FP8 casts.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from compress.formats import Dense, Float8, Format, Integer, Weight
from compress.formats.normal_float import level_table


@dataclass(frozen=True)
class Leaf:
    """A weight, as the decoders take it."""

    kind: str
    bits: int
    has_zeros: bool
    arguments: tuple[torch.Tensor | int, ...]

    @staticmethod
    def of(weight: Weight) -> "Leaf":
        format, tensors = weight.format, weight.tensors
        codes = tensors["values" if isinstance(format, Dense) else "codes"]
        extras = [
            tensors.get(name) for name in ("tables", "row_scales", "global_scale", "exponents")
        ]
        extra = next((t for t in extras if t is not None), level_table(codes.device))
        scales, zeros = tensors.get("scales", codes), tensors.get("zeros", codes)
        pointers = [tensor.contiguous() for tensor in (codes, scales, zeros, extra)]
        strides = [tensor.shape[1] for tensor in pointers[:3]]
        scale_rows = format.block_rows if isinstance(format, Float8) else 1
        bits = getattr(format, "bits", 8 if isinstance(format, Float8) else 4)
        return Leaf(format.kind, bits, "zeros" in tensors, (*pointers, *strides, scale_rows))


def has_byte_levels(format: Format) -> bool:
    if isinstance(format, Integer):
        return format.symmetric or format.bits < 8
    return format.kind in ("nested_integer", "ternary")


@triton.jit
def _fields(row_starts, index, mask, BITS: tl.constexpr):
    """Field `index` of the bit streams that begin at `row_starts`."""
    bit = index * BITS
    word = tl.load(row_starts + bit // 8, mask=mask, other=0).to(tl.int32)
    if 8 % BITS != 0:
        straddles = bit % 8 + BITS > 8
        word |= tl.load(row_starts + bit // 8 + 1, mask=mask & straddles, other=0).to(tl.int32) << 8
    return (word >> (bit % 8)) & ((1 << BITS) - 1)


@triton.jit
def _codes(row_starts, first, columns, BITS: tl.constexpr, COLUMNS: tl.constexpr):
    if BITS == 4:
        byte = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        pairs = tl.load(row_starts + byte, mask=byte < (columns + 1) // 2, other=0)
        codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.int32)
    else:
        column = first + tl.arange(0, COLUMNS)[None, :]
        if BITS == 8:
            codes = tl.load(row_starts + column, mask=column < columns, other=0).to(tl.int32)
        else:
            codes = _fields(row_starts, column, column < columns, BITS)
    return codes


@triton.jit
def _ternary_digits(row_starts, first, columns, COLUMNS: tl.constexpr):
    column = first + tl.arange(0, COLUMNS)[None, :]
    byte = tl.load(row_starts + column // 80 * 16 + column % 16, mask=column < columns, other=0)
    place = column // 16 % 5
    power = tl.where(place & 1 != 0, 3, 1) * tl.where(place & 2 != 0, 9, 1)
    return (byte.to(tl.int32) * tl.where(place == 4, 81, power) & 255) * 3 >> 8


@triton.jit
def _small_float(codes, BITS: tl.constexpr, MANTISSA: tl.constexpr):
    """Its fields go where FP16 has them, which leaves only the exponent's bias to put right."""
    sign = codes >> (BITS - 1) << 15
    bits = sign | (codes & ((1 << (BITS - 1)) - 1)) << (10 - MANTISSA)
    unbiased = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return unbiased * (1 << (16 - (1 << (BITS - MANTISSA - 2))))


@triton.jit
def decode_levels(
    codes, zeros, extra, row, first, group, columns,
    KIND: tl.constexpr, BITS: tl.constexpr, HAS_ZEROS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """[rows, COLUMNS], from column `first` on. `codes` and `zeros` point at each row's start."""
    if KIND == "ternary":
        levels = _ternary_digits(codes[:, None], first, columns, COLUMNS) - 1
    elif KIND == "windowed":
        levels = _windowed(codes[:, None], extra, first, columns, COLUMNS)
    elif KIND == "signed":
        levels = _signed(codes[:, None], zeros[:, None], extra, first, columns, BITS, COLUMNS)
    else:
        tile = _codes(codes[:, None], first, columns, BITS, COLUMNS)
        levels = levels_of(tile, zeros[:, None], extra, row[:, None], group, KIND, BITS, HAS_ZEROS)
    return levels


@triton.jit
def levels_of(
    tile, zeros, extra, row, group, KIND: tl.constexpr, BITS: tl.constexpr, HAS_ZEROS: tl.constexpr
):
    """What a tile of codes stands for. `zeros` and `row` are [rows, 1]."""
    if KIND == "float8":
        levels = _small_float(tile, 8, 3)
    elif KIND == "nvfp4" or KIND == "mxfp4":
        levels = _small_float(tile, 4, 1)
    elif KIND == "nf4":
        levels = tl.load(extra + tile)
    elif KIND == "codebook":
        levels = tl.load(extra + (row << BITS) + tile)
    elif HAS_ZEROS:
        levels = tile - _fields(zeros, group, row + group >= 0, BITS)
    else:
        levels = tile - (1 << (BITS - 1))
    return levels


@triton.jit
def _windowed(row_starts, exponents, first, columns, COLUMNS: tl.constexpr):
    column = first + tl.arange(0, COLUMNS)[None, :]
    run, inside = row_starts + column // 16 * 24, column < columns
    power = tl.load(exponents + _fields(run, column % 16, inside, 4)).to(tl.int32) << 23
    rest = tl.load(run + 8 + column % 16, mask=inside, other=0).to(tl.int32)
    return (power | (rest & 127) << 16 | rest >> 7 << 31).to(tl.float32, bitcast=True)


@triton.jit
def _signed(signs, left, right, first, columns, RANK: tl.constexpr, COLUMNS: tl.constexpr):
    column = first + tl.arange(0, COLUMNS)[None, :]
    size = tl.zeros((signs.shape[0], COLUMNS), tl.float32)
    for k in tl.static_range(RANK):
        across = tl.load(right + k * columns + column, mask=column < columns, other=0)
        size += tl.load(left + k).to(tl.float32) * across.to(tl.float32)
    return tl.where(_fields(signs, column, column < columns, 1) != 0, -size, size)


@triton.jit
def decode_scales(scales, extra, row, KIND: tl.constexpr):
    """FP32 [rows]. `scales` points at the group's."""
    if KIND == "codebook" or KIND == "windowed" or KIND == "signed":
        scale = tl.full(row.shape, 1.0, tl.float32)
    elif KIND == "nvfp4":
        scale = _small_float(tl.load(scales).to(tl.int32), 8, 3) * tl.load(extra)
    elif KIND == "mxfp4":
        scale = (tl.load(scales).to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif KIND == "nested_integer":
        scale = tl.load(scales).to(tl.float32) * tl.load(extra + row)
    else:
        scale = tl.load(scales).to(tl.float32)
    return scale
