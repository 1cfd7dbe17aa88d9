"""Our codes and scales, in the blocks of GGUF's types."""

from collections.abc import Callable

import torch

from compress.formats import Dense, Format, Integer, KQuant, Mxfp4, NonLinear, Weight
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.k_quants import BLOCK
from compress.formats.quads import IQ3S

FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def type_of(format: Format) -> str | None:
    """The GGUF type that holds the format, if any. A group of several blocks repeats its scale."""
    if isinstance(format, Dense):
        return FLOATS[format.dtype]
    if format.columns % 32:
        return None
    if isinstance(format, Integer):
        fits = format.symmetric and format.bits in (4, 5, 8) and format.group_size % 32 == 0
        return f"Q{format.bits}_0" if fits else None
    return format.kind.upper() if isinstance(format, NonLinear | Mxfp4 | KQuant) else None


def to_blocks(weight: Weight) -> torch.Tensor:
    """The weight's blocks, as uint8 [rows, bytes]."""
    format, tensors = weight.format, weight.tensors
    if isinstance(format, Dense):
        return tensors["values"].contiguous().view(torch.uint8)
    codes = unpack_bits(tensors["codes"], getattr(format, "bits", 4), format.columns)
    if isinstance(format, IQ3S):
        lows, signs = pack_bits(codes & 3, 2), pack_bits(codes >> 2, 1)
        ninths = pack_bits(format.ninth_bits(tensors), 1)
        scales = pack_bits(format.fields(tensors)[:, 0] >> 1, 4)
        parts, width = [format.units(tensors).view(torch.uint8), lows, ninths, signs, scales], BLOCK
    elif isinstance(format, KQuant):
        units, fields = format.units(tensors), format.fields(tensors)
        small = fields.view(torch.uint8).flatten(1)
        parts, width = K_BLOCKS[format.kind](codes, units.view(torch.uint8), small), BLOCK
    elif isinstance(format, Mxfp4):
        parts, width = [tensors["scales"], _interleaved(codes, 4, 16)], 32
    else:
        assert isinstance(format, Integer | NonLinear)
        bits = getattr(format, "bits", 4)
        scales = format.by_column(tensors["scales"])[:, ::32].half().reshape(-1, 1)
        fifth = [pack_bits(codes >> 4, 1)] if bits == 5 else []
        rest = codes ^ 128 if bits == 8 else _interleaved(codes, 4, 16)
        parts, width = [scales.contiguous().view(torch.uint8), *fifth, rest], 32
    blocks = torch.cat([part.reshape(format.size // width, -1) for part in parts], 1)
    return blocks.view(format.rows, -1)


def _interleaved(codes: torch.Tensor, bits: int, apart: int) -> torch.Tensor:
    """Packs the low bits of codes, so that each byte's fields come from places that lie `apart`."""
    fields = (codes & ((1 << bits) - 1)).view(-1, 8 // bits, apart)
    return pack_bits(fields.transpose(1, 2).flatten(1), bits)


def _sixes(fields: torch.Tensor) -> torch.Tensor:
    """Packs eight scales and eight offsets of 6 bits.

    The first four of each are whole, and the top bits of the last four ride above them.
    """
    scales, offsets = fields.chunk(2, 1)
    firsts = [field[:, :4] | field[:, 4:] >> 4 << 6 for field in (scales, offsets)]
    return torch.cat([*firsts, scales[:, 4:] & 15 | offsets[:, 4:] << 4], 1)


# The parts of a block, in order, from the codes, the units' bytes, and the scales then the offsets.
# Scales of 6 bits with a sign are stored plus 32.
K_BLOCKS: dict[str, Callable[[torch.Tensor, torch.Tensor, torch.Tensor], list[torch.Tensor]]] = {
    "q2_k": lambda codes, units, fields: [
        _interleaved(fields, 4, 16),
        _interleaved(codes, 2, 32),
        units,
    ],
    "q3_k": lambda codes, units, fields: [
        _interleaved(codes >> 2, 1, 32),
        _interleaved(codes, 2, 32),
        _interleaved(fields + 32, 4, 8),
        _interleaved((fields + 32) >> 4, 2, 4),
        units,
    ],
    "q4_k": lambda codes, units, fields: [units, _sixes(fields), _interleaved(codes, 4, 32)],
    "q5_k": lambda codes, units, fields: [
        units,
        _sixes(fields),
        _interleaved(codes >> 4, 1, 32),
        _interleaved(codes, 4, 32),
    ],
    "q6_k": lambda codes, units, fields: [
        _interleaved(codes, 4, 64),
        _interleaved(codes >> 4, 2, 32),
        fields,
        units,
    ],
    "iq4_xs": lambda codes, units, fields: [
        units,
        _interleaved((fields + 32) >> 4, 2, 1),
        _interleaved(fields + 32, 4, 1),
        _interleaved(codes, 4, 16),
    ],
}
