# mypy: disable-error-code="no-untyped-def"
"""One tile decoder for each leaf, on the layout of layout.py.

A code becomes a float by being set into the mantissa of a constant, two at a time, as in Marlin.
A `leaf` is (codes, scales, zeros, extra, mask, rows), and `row` is [ROWS, 1], within its rows.
"""

import triton
import triton.language as tl

from compress.kernels.triton.fields import fields, stored_scale
from compress.kernels.triton.layout import TILE_COLUMNS

TILE = tl.constexpr(TILE_COLUMNS)


@triton.jit
def _plane(words, first, BITS: tl.constexpr):
    """[ROWS, TILE / 2] words, each with two adjacent fields in its halves."""
    loaded = tl.load(words + first // TILE * (4 * BITS) + tl.arange(0, 4 * BITS)[None, :])
    shifted = tl.interleave(loaded, loaded >> 8)
    shifted = tl.interleave(shifted, shifted >> 4)
    if BITS < 4:
        shifted = tl.interleave(shifted, shifted >> 2)
    if BITS < 2:
        shifted = tl.interleave(shifted, shifted >> 1)
    return shifted & (((1 << BITS) - 1) * 0x10001)


@triton.jit
def _pairs(codes, row, first, SPAN: tl.constexpr, BITS: tl.constexpr):
    words = codes + row * (SPAN * BITS // 32)
    pairs = tl.zeros((row.shape[0], TILE // 2), tl.int32)
    if BITS & 4:
        pairs |= _plane(words, first, 4)
    if BITS & 2:
        pairs |= _plane(words + (BITS & 4) * SPAN // 32, first, 2) << (BITS & 4)
    if BITS & 1:
        pairs |= _plane(words + (BITS & 6) * SPAN // 32, first, 1) << (BITS & 6)
    return pairs


@triton.jit
def _halves(pairs):
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def _spread(by_run):
    """[ROWS, runs] to [ROWS, TILE]."""
    rows: tl.constexpr = by_run.shape[0]
    runs: tl.constexpr = by_run.shape[1]
    return tl.reshape(tl.broadcast_to(by_run[:, :, None], (rows, runs, TILE // runs)), (rows, TILE))


@triton.jit
def _groups(first, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    """[1, runs]: the group of each run of a tile that lies within one."""
    RUN: tl.constexpr = TILE if GROUP // TILE * TILE == GROUP else GROUP & -GROUP
    group = (first + RUN * tl.arange(0, TILE // RUN)[None, :]) // (GROUP if GROUP else COLUMNS)
    return tl.minimum(group, (COLUMNS - 1) // (GROUP if GROUP else COLUMNS))


@triton.jit
def levels(leaf, row, first, COLUMNS: tl.constexpr, C: tl.constexpr, DTYPE: tl.constexpr):
    """[ROWS, TILE] from column `first` on, before any scale. Only the tables' are rounded."""
    codes, _, zeros, extra, _, rows = leaf
    SPAN: tl.constexpr = (COLUMNS + TILE - 1) // TILE * TILE
    IN_BF16: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if IN_BF16 else tl.float16
    column = first + tl.arange(0, TILE)[None, :]
    if C.has_zeros:
        zero = tl.load(zeros + _groups(first, COLUMNS, C.group) * rows + row).to(tl.int16)
    else:
        zero = tl.full((row.shape[0], 1), 0 if C.kind == "q4_k" else 1 << (C.bits - 1), tl.int16)
    if C.kind == "dense":
        tile = tl.load(codes + row * COLUMNS + column, mask=column < COLUMNS, other=0)
    elif C.kind == "ternary":
        tile = _ternary_digits(codes + row * ((COLUMNS + 79) // 80 * 16), column, COLUMNS) - 1
    elif C.kind == "signed":
        tile = _signed(leaf, row, column, COLUMNS, C.bits)
    elif C.bits == 8:
        tile = tl.load(codes + row * SPAN + column)
        if C.kind == "float8" and DTYPE.is_fp8():
            tile = tile.to(DTYPE, bitcast=True)
        elif C.kind == "float8":
            bits = tile.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4001
            tile = bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0
        elif C.has_zeros:
            tile = tile.to(HALF) - _spread((zero - 128).to(HALF))
    else:
        pairs = _pairs(codes, row, first, SPAN, C.bits)
        if C.kind == "windowed":
            nibble, rest = _halves(pairs), tl.load(zeros + row * SPAN + column).to(tl.int16)
            power = tl.where(nibble > 0, nibble - 1 + tl.load(extra + 1).to(tl.int16), 0)
            bits = power.to(tl.int32) << 23 | (rest.to(tl.int32) & 127) << 16
            tile = (bits | rest.to(tl.int32) >> 7 << 31).to(tl.float32, bitcast=True)
        elif C.kind == "nvfp4" or C.kind == "mxfp4":
            moved = (pairs & 0x70007) << (6 if IN_BF16 else 9) | (pairs & 0x80008) << 12
            bias = tl.full((1, 1), 2.0**126 if IN_BF16 else 2.0**14, HALF)
            tile = _halves(moved).to(HALF, bitcast=True) * bias
        elif C.kind == "nf4" or C.kind == "iq4_nl":
            tile = tl.load(extra + _halves(pairs))
        elif C.kind == "trellis":
            tile = tl.load(extra + _trellis_indices(_halves(pairs).to(tl.int32)))
        elif C.kind == "codebook":
            tile = tl.load(extra + (row << C.bits) + _halves(pairs))
        elif tl.int8 == DTYPE:
            tile = _halves(pairs) - _spread(zero)
        else:
            # The power of two whose last bit is worth 1.
            BASE: tl.constexpr = 0x4300 if IN_BF16 else 0x6400
            offset = (zero | BASE).to(tl.int16).to(HALF, bitcast=True)
            # `rows >> 31` is 0, but keeps this in a register, so masking and setting are one step.
            tile = _halves(pairs | (BASE * 0x10001 | rows >> 31)).to(HALF, bitcast=True) - _spread(
                offset
            )
    return tile.to(DTYPE)


@triton.jit
def _trellis_indices(codes):
    """A tile is a segment. One word holds a path's low bits, so shifts give all its turns."""
    paths = tl.reshape(codes, (codes.shape[0], TILE // 4, 4))
    step = tl.arange(0, TILE // 4)[None, :, None]
    low = tl.sum((paths & 1) << step, axis=1, keep_dims=True)
    turns = ((low << 1 ^ low << 4) >> step & 1) << 1 | low << 2 >> step & 1
    return tl.reshape(paths << 1 ^ turns, (codes.shape[0], TILE))


@triton.jit
def _ternary_digits(row_starts, column, COLUMNS: tl.constexpr):
    byte = tl.load(row_starts + column // 80 * 16 + column % 16, mask=column < COLUMNS, other=0)
    place = column // 16 % 5
    power = tl.where(place & 1 != 0, 3, 1) * tl.where(place & 2 != 0, 9, 1)
    return (byte.to(tl.int32) * tl.where(place == 4, 81, power) & 255) * 3 >> 8


@triton.jit
def _signed(leaf, row, column, COLUMNS: tl.constexpr, RANK: tl.constexpr):
    signs, left, right, _, _, _ = leaf
    size = tl.zeros((row.shape[0], TILE), tl.float32)
    for k in tl.static_range(RANK):
        across = tl.load(right + k * COLUMNS + column, mask=column < COLUMNS, other=0)
        size += tl.load(left + row * RANK + k).to(tl.float32) * across.to(tl.float32)
    is_negative = fields(signs + row * ((COLUMNS + 7) // 8), column, column < COLUMNS, 1) != 0
    return tl.where(is_negative, -size, size)


@triton.jit
def group_scales(leaf, row, first, COLUMNS: tl.constexpr, C: tl.constexpr):
    """FP32 [ROWS, runs]."""
    _, scales, _, _, _, rows = leaf
    group = _groups(first, COLUMNS, C.group)
    if C.kind == "q4_k":
        scale = _q4_k_part(scales, row, group, COLUMNS, 0)
    elif C.kind == "q6_k":
        header = scales + (row * (COLUMNS // 256) + group // 16) * 18
        whole = tl.load(header + group % 16).to(tl.int8, bitcast=True).to(tl.float32)
        scale = whole * tl.load((header + 16).to(tl.pointer_type(tl.float16))).to(tl.float32)
    elif C.kind == "ternary":
        count: tl.constexpr = (COLUMNS + C.group - 1) // C.group if C.group else 1
        scale = stored_scale(scales + row * count + group, C.kind)
    else:
        scale = stored_scale(
            scales + group * tl.cdiv(rows, C.scale_rows) + row // C.scale_rows, C.kind
        )
    return scale


@triton.jit
def _q4_k_part(headers, row, group, COLUMNS: tl.constexpr, LOW: tl.constexpr):
    header = headers + (row * (COLUMNS // 256) + group // 8) * 16
    unit = tl.load(header.to(tl.pointer_type(tl.float16)) + LOW).to(tl.float32)
    return unit * fields(header + 4, 8 * LOW + group % 8, group >= 0, 6)


@triton.jit
def row_scales(leaf, row, COLUMNS: tl.constexpr, C: tl.constexpr):
    """FP32 [ROWS, 1]: all that can wait until the sums are done."""
    _, _, _, extra, _, _ = leaf
    scale = tl.full(row.shape, 1.0, tl.float32)
    HAS_NONE: tl.constexpr = C.kind == "dense" or C.kind == "codebook" or C.kind == "windowed"
    if C.group == 0 and not (HAS_NONE or C.kind == "signed"):
        scale *= group_scales(leaf, row, 0, COLUMNS, C)
    if C.kind == "nvfp4":
        scale *= tl.load(extra)
    elif C.kind == "nested_integer":
        scale *= tl.load(extra + row)
    return scale


@triton.jit
def tile_scales(leaf, row, first, COLUMNS: tl.constexpr, C: tl.constexpr):
    """What `weights` takes. A loop reads the next tile's early, as the compiler won't."""
    KEPT: tl.constexpr = 2 if C.two_of_four else 1
    if C.group:
        scale = group_scales(leaf, row, first // KEPT, COLUMNS // KEPT, C)
    else:
        scale = tl.full(row.shape, 1.0, tl.float32)
    return scale


@triton.jit
def _scaled(leaf, row, first, scale, COLUMNS: tl.constexpr, C: tl.constexpr, DTYPE: tl.constexpr):
    tile = levels(leaf, row, first, COLUMNS, C, DTYPE)
    if C.group:
        tile *= _spread(scale.to(DTYPE))
    if C.kind == "q4_k":
        tile -= _spread(_q4_k_part(leaf[1], row, _groups(first, COLUMNS, 32), COLUMNS, 1).to(DTYPE))
    return tile


@triton.jit
def weights(leaf, row, first, scale, COLUMNS: tl.constexpr, C: tl.constexpr, DTYPE: tl.constexpr):
    """A tile without `row_scales`. With 2:4 it is twice as wide, and has its zeros put back."""
    if C.two_of_four:
        kept = _scaled(leaf, row, first // 2, scale, COLUMNS // 2, C, DTYPE)
        one, two = tl.split(tl.reshape(kept, (row.shape[0], TILE // 2, 2)))
        byte = first // 8 + tl.arange(0, TILE // 4)[None, :]
        both = tl.load(leaf[4] + row * (COLUMNS // 8) + byte, mask=byte < COLUMNS // 8, other=0)
        marks, nothing = tl.interleave(both, both >> 4), tl.zeros_like(one)
        at_0 = tl.where(marks & 1 != 0, one, nothing)
        at_1 = tl.where(marks & 2 != 0, tl.where(marks & 1 != 0, two, one), nothing)
        at_2 = tl.where(marks & 4 != 0, tl.where(marks & 8 != 0, one, two), nothing)
        at_3 = tl.where(marks & 8 != 0, two, nothing)
        tile = tl.interleave(tl.interleave(at_0, at_2), tl.interleave(at_1, at_3))
    else:
        tile = _scaled(leaf, row, first, scale, COLUMNS, C, DTYPE)
    return tile
