# mypy: disable-error-code="no-untyped-def"
"""One tile decoder for each leaf, on the layout of layout.py.

A code becomes a float by being set into the mantissa of a constant, two at a time, as in Marlin
(https://arxiv.org/abs/2408.11743). A `leaf` is (codes, scales, zeros, extra, mask, rows), and
`row` holds [ROWS, 1] valid row indices. `first` is a tile's first column.
"""

import triton
import triton.language as tl

from compress.kernels.triton.fields import fields, stored_scale
from compress.kernels.triton.layout import TILE_COLUMNS

TILE = tl.constexpr(TILE_COLUMNS)


@triton.jit
def _words(words, first, BITS: tl.constexpr, BACK: tl.constexpr):
    """Loads a tile's [ROWS, 4 · BITS] words of one plane, or the word BACK places before each."""
    index = tl.arange(0, 4 * BITS)[None, :]
    at = words + first // TILE * (4 * BITS) + index
    return tl.load(at - BACK, mask=index >= BACK, other=0) if BACK else tl.load(at)


@triton.jit
def _unpack(words, BITS: tl.constexpr):
    """Returns [ROWS, TILE / 2] words, each with two adjacent fields in its halves."""
    shifted = tl.interleave(words, words >> 8)
    shifted = tl.interleave(shifted, shifted >> 4)
    if BITS < 4:
        shifted = tl.interleave(shifted, shifted >> 2)
    if BITS < 2:
        shifted = tl.interleave(shifted, shifted >> 1)
    return shifted & (((1 << BITS) - 1) * 0x10001)


@triton.jit
def _plane(words, first, BITS: tl.constexpr):
    return _unpack(_words(words, first, BITS, 0), BITS)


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
    """Repeats [ROWS, runs] to [ROWS, TILE]."""
    rows: tl.constexpr = by_run.shape[0]
    runs: tl.constexpr = by_run.shape[1]
    return tl.reshape(tl.broadcast_to(by_run[:, :, None], (rows, runs, TILE // runs)), (rows, TILE))


@triton.jit
def _groups(first, COLUMNS: tl.constexpr, GROUP: tl.constexpr):
    """Cuts a tile into runs that each lie within one group, and returns those groups [1, runs]."""
    RUN: tl.constexpr = TILE if GROUP // TILE * TILE == GROUP else GROUP & -GROUP
    group = (first + RUN * tl.arange(0, TILE // RUN)[None, :]) // (GROUP if GROUP else COLUMNS)
    return tl.minimum(group, (COLUMNS - 1) // (GROUP if GROUP else COLUMNS))


@triton.jit
def levels(leaf, row, first, COLUMNS: tl.constexpr, C: tl.constexpr, DTYPE: tl.constexpr):
    """Returns a tile's values [ROWS, TILE] before scaling. All but a table's are exact."""
    codes, _, zeros, extra, _, rows = leaf
    SPAN: tl.constexpr = (COLUMNS + TILE - 1) // TILE * TILE
    IN_BF16: tl.constexpr = tl.bfloat16 == DTYPE
    HALF: tl.constexpr = tl.bfloat16 if IN_BF16 else tl.float16
    column = first + tl.arange(0, TILE)[None, :]
    if C.has_zeros:
        zero = tl.load(zeros + _groups(first, COLUMNS, C.group) * rows + row).to(tl.int16)
    else:
        zero = tl.full((row.shape[0], 1), 0 if C.has_offsets else 1 << (C.bits - 1), tl.int16)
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
        elif C.kind == "rf8":
            tile = _two_set_bits(tile.to(tl.int32) + 128)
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
        elif C.kind == "nf4" or C.kind == "iq4_nl" or C.kind == "iq4_xs":
            tile = _look_up(tl.load(extra + tl.arange(0, 16)).to(DTYPE), _halves(pairs))
        elif C.kind == "iq3_s":
            tile = _signed_entries(leaf, row, first, pairs, COLUMNS)
        elif C.kind == "trellis":
            words = codes + row * (SPAN * C.bits // 32)
            turns = _trellis_turns(words, first, 4 if C.bits >= 4 else 2)
            table = tl.load(extra + tl.arange(0, 2 << C.bits)).to(DTYPE)
            tile = _look_up(table, _halves(pairs << 1 ^ turns))
        elif C.kind == "sign_planes":
            tile = _sum_of_planes(leaf, row, first, _halves(pairs), COLUMNS, C)
        elif C.kind == "codebook":
            tables = tl.load(extra + (row << C.bits) + tl.arange(0, 1 << C.bits)[None, :])
            starts = tl.arange(0, row.shape[0])[:, None] << C.bits
            tile = _look_up(tl.ravel(tables), starts + _halves(pairs))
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
def _look_up(table, indices):
    """Returns table[indices]. A load would pass a whole tile of pointers through shared memory."""
    return tl.reshape(tl.gather(table, tl.ravel(indices), 0), indices.shape)


@triton.jit
def _signed_entries(leaf, row, first, pairs, COLUMNS: tl.constexpr):
    """Returns a tile of IQ3_S's levels."""
    _, headers, _, codebook, _, _ = leaf
    low, high = tl.split(tl.reshape(pairs & 3 | pairs >> 14 & 12, (row.shape[0], TILE // 4, 2)))
    quad = first % 256 // 4 + tl.arange(0, TILE // 4)[None, :]
    header = headers + (row * (COLUMNS // 256) + first // 256) * 14  # Q3_K's size.
    ninth = fields(header, quad // 4 * 6 + quad % 4, quad >= 0, 1)
    entries = _look_up(tl.load(codebook + tl.arange(0, 512)), low | high << 4 | ninth << 8)
    sizes = _spread(entries) >> tl.arange(0, TILE)[None, :] % 4 * 8 & 15
    return tl.where(_halves(pairs) & 4 != 0, -sizes, sizes)


@triton.jit
def _moved_up(words, previous, SHIFT: tl.constexpr):
    """Shifts both halves of each word up, and fills them from the halves of the word before."""
    FILLED: tl.constexpr = ((1 << SHIFT) - 1) * 0x10001
    return words << SHIFT & ~FILLED | previous >> (16 - SHIFT) & FILLED


@triton.jit
def _trellis_turns(words, first, BITS: tl.constexpr):
    """Computes `formats.trellis.turn` for a tile, which is one segment, in the form of `_pairs`.

    It works on whole words of the plane that has the codes' low bits, which is BITS wide. The
    code before on a path is four columns back, so two fields back in the same half.
    """
    here, previous = _words(words, first, BITS, 0), _words(words, first, BITS, 1)
    one_back = _moved_up(here, previous, 2 * BITS)
    if BITS == 4:
        two_back, four_back = previous, _words(words, first, BITS, 2)
    else:
        two_back, four_back = _moved_up(here, previous, 8), previous
    LOW: tl.constexpr = 0x11111111 if BITS == 4 else 0x55555555
    return _unpack(((one_back ^ four_back) & LOW) << 1 | two_back & LOW, BITS)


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
def _two_set_bits(code):
    size = code & 127
    bits = tl.where(size != 0, (size // 4 + 96) << 23 | 1 << (19 + size % 4), 0)
    return (bits | code >> 7 << 31).to(tl.float32, bitcast=True)


@triton.jit
def _sum_of_planes(leaf, row, first, code, COLUMNS: tl.constexpr, C: tl.constexpr):
    _, scales, _, _, _, rows = leaf
    at = scales + _groups(first, COLUMNS, C.group) * C.bits * rows + row
    tile = tl.zeros(code.shape, tl.float32)
    for plane in tl.static_range(C.bits):
        scale = _spread(tl.load(at + plane * rows).to(tl.float32))
        tile += tl.where(code & (1 << plane) != 0, scale, -scale)
    return tile


@triton.jit
def group_scales(leaf, row, first, COLUMNS: tl.constexpr, C: tl.constexpr):
    """Returns the scales of a tile's groups, as FP32 [ROWS, runs]."""
    _, scales, _, _, _, rows = leaf
    group = _groups(first, COLUMNS, C.group)
    if C.scale_bits:
        scale = _k_quant_part(scales, row, group, COLUMNS, C, 0)
    elif C.kind == "sign_planes":  # Its levels have them already.
        scale = tl.full(row.shape, 1.0, tl.float32)
    elif C.kind == "ternary":
        count: tl.constexpr = (COLUMNS + C.group - 1) // C.group if C.group else 1
        scale = stored_scale(scales + row * count + group, C)
    else:
        scale = stored_scale(scales + group * tl.cdiv(rows, C.scale_rows) + row // C.scale_rows, C)
    return scale


@triton.jit
def _k_quant_part(headers, row, group, COLUMNS: tl.constexpr, C: tl.constexpr, PART: tl.constexpr):
    """Returns the groups' whole steps, or for PART 1 their offsets."""
    GROUPS: tl.constexpr = 256 // C.group
    FIELDS: tl.constexpr = 16 if C.kind == "iq3_s" else GROUPS
    BYTES: tl.constexpr = (2 + FIELDS * C.scale_bits // 8) * (2 if C.has_offsets else 1)
    header = headers + (row * (COLUMNS // 256) + group // GROUPS) * BYTES
    if C.has_offsets:
        unit = header + 2 * PART
        field = fields(header + 4, GROUPS * PART + group % GROUPS, group >= 0, C.scale_bits)
    elif C.kind == "iq3_s":
        unit = header + (BYTES - 2)
        low = fields(header, group % GROUPS * 6 + 2, group >= 0, 2)
        field = fields(header, group % GROUPS * 6 + 5, group >= 0, 2) * 8 + low * 2 + 1
    else:
        unit = header + (BYTES - 2)
        field = fields(header, group % GROUPS, group >= 0, C.scale_bits)
        field = field << (32 - C.scale_bits) >> (32 - C.scale_bits)
    return tl.load(unit.to(tl.pointer_type(tl.float16))).to(tl.float32) * field


@triton.jit
def row_scales(leaf, row, COLUMNS: tl.constexpr, C: tl.constexpr):
    """Returns the FP32 scales [ROWS, 1] that can be applied after the sums."""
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
    """Returns the `scale` for `weights`. The matmul prefetches it, as the compiler does not."""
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
    if C.has_offsets:
        offsets = _k_quant_part(leaf[1], row, _groups(first, COLUMNS, C.group), COLUMNS, C, 1)
        tile -= _spread(offsets.to(DTYPE))
    return tile


@triton.jit
def weights(leaf, row, first, scale, COLUMNS: tl.constexpr, C: tl.constexpr, DTYPE: tl.constexpr):
    """Returns a tile without its `row_scales`. With 2:4, its zeros make it twice as wide."""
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
