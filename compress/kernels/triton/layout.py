"""The layout of leaf formats in a GPU's memory.

Rows of codes are padded to whole tiles of 128 columns, so reads need no mask. Bytes stay as they
are. Narrower codes are split into planes of 4, 2 and 1 bits, one after the other in a row. A plane
is in 32-bit words, whose low halves have the even columns and high halves the odd ones. So a shift
and a mask give a pair of adjacent 16-bit numbers. Scales and zeros are [groups, rows].
"""

from typing import NamedTuple

import torch
from torch.nn.functional import pad

from compress.formats import (
    K_QUANTS,
    Dense,
    Float8,
    Format,
    InGroups,
    KQuant,
    NonLinear,
    NormalFloat,
    Tensors,
    Trellis,
    Weight,
)
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.k_quants import IQ4XS
from compress.formats.normal_float import level_table
from compress.formats.quads import IQ3S, quad_codebook
from compress.formats.trellis import trellis_levels

TILE_COLUMNS = 128
SLAB_VALUES = 1 << 26


class Traits(NamedTuple):
    """How the Triton kernels treat one kind of leaf."""

    repacked: bool = True  # Otherwise it keeps the checkpoint's layout.
    random_access: bool = True  # One value decodes without its neighbours, as a bitmap needs.
    extra: str | None = None  # Its tensor besides codes, scales and zeros.
    staged_bits: int | None = None  # What the matmul's loop loads for a weight, if not its code.


TRAITS = {
    "integer": Traits(),
    "nested_integer": Traits(random_access=False, extra="row_scales"),
    "float8": Traits(),
    "nvfp4": Traits(extra="global_scale"),
    "mxfp4": Traits(),
    "nf4": Traits(),
    "iq4_nl": Traits(),
    "codebook": Traits(extra="tables"),
    "rf8": Traits(random_access=False),
    "sign_planes": Traits(random_access=False),
    "trellis": Traits(random_access=False, staged_bits=13),
    **{format.kind: Traits(random_access=False) for format in K_QUANTS},
    "windowed": Traits(random_access=False, extra="exponents", staged_bits=12),
    "ternary": Traits(repacked=False, random_access=False, staged_bits=8),
    "dense": Traits(repacked=False, staged_bits=16),
    "signed": Traits(repacked=False, random_access=False, staged_bits=1),
}


class Code(NamedTuple):
    """All that a leaf's decoder is compiled for.

    Triton 3.6 can't pass `kind` alone to a device function, so those take the whole tuple.
    """

    kind: str
    bits: int
    has_zeros: bool = False
    group: int = 0  # The columns that share a scale, or 0 for per-channel scales.
    scale_rows: int = 1
    two_of_four: bool = False  # The leaf is the kept half of a weight, and there is a mask.
    scale_bits: int = 0  # Those of a K-quant's integer scales.
    has_offsets: bool = False  # A K-quant's groups have offsets too.

    @property
    def tile_columns(self) -> int:
        return 2 * TILE_COLUMNS if self.two_of_four else TILE_COLUMNS

    @property
    def staged_bits(self) -> int:
        """The bits that the matmul's loop loads for each weight of a tile."""
        bits = TRAITS[self.kind].staged_bits or self.bits
        return bits // 2 + 1 if self.two_of_four else bits


def code_of(format: Format) -> Code:
    group = format.group_size if isinstance(format, InGroups) and format.groups > 1 else 0
    if isinstance(format, Float8):
        return Code(format.kind, 8, False, group, format.scale_rows or 1 << 30)
    if isinstance(format, KQuant):
        code = Code(format.kind, format.bits, False, group)
        return code._replace(scale_bits=format.scale_bits, has_offsets=format.has_offsets)
    bits = getattr(format, "bits", 4) if isinstance(format, InGroups) else 4
    return Code(format.kind, bits, "zeros" in format.specs(), group)


def operands(format: Format, held: Tensors) -> tuple[torch.Tensor, ...]:
    """Returns the codes, scales, zeros and extra tensor. The codes stand in for any it lacks."""
    codes = held["values" if isinstance(format, Dense) else "codes"]
    name = TRAITS[format.kind].extra
    extra = held[name] if name else codes
    if isinstance(format, NormalFloat):
        extra = level_table(codes.device, format.table)
    elif isinstance(format, IQ4XS):
        extra = level_table(codes.device, NonLinear.table)
    elif isinstance(format, IQ3S):
        extra = quad_codebook(codes.device).view(torch.int32)
    elif isinstance(format, Trellis):
        extra = trellis_levels(format.bits, codes.device)
    return codes, held.get("scales", codes), held.get("zeros", codes), extra


def repacked(weight: Weight) -> Tensors:
    """Returns a leaf's tensors in the layout that the kernels read."""
    format, code = weight.format, code_of(weight.format)
    held = {name: _aligned(tensor) for name, tensor in weight.tensors.items()}
    if not TRAITS[code.kind].repacked:
        return held
    if code.kind == "windowed":  # Its signs and mantissas take the place of the zeros.
        runs = held["codes"].unflatten(1, (-1, 24))
        held["codes"], held["zeros"] = runs[..., :8].flatten(1), _padded(runs[..., 8:].flatten(1))
    elif "scales" in held and not isinstance(format, KQuant):
        held["scales"] = _transposed(held["scales"])
    if isinstance(format, InGroups) and code.has_zeros:
        held["zeros"] = _transposed(unpack_bits(held["zeros"], code.bits, format.groups))
    slabs = (held["codes"][rows] for rows in format.slabs(SLAB_VALUES))
    return held | {"codes": torch.cat([_to_planes(slab, code, format.columns) for slab in slabs])}


def portable(format: Format, held: Tensors) -> Weight:
    """Returns the weight in the checkpoint's layout. This undoes `repacked`."""
    code, tensors = code_of(format), dict(held)
    if not TRAITS[code.kind].repacked:
        return Weight(format, tensors)
    columns = format.columns
    if code.kind == "windowed":
        columns += -columns % 16
    slabs = (held["codes"][rows] for rows in format.slabs(SLAB_VALUES))
    tensors["codes"] = torch.cat([_from_planes(slab, code, columns) for slab in slabs])
    if code.kind == "windowed":
        parts = tensors["codes"], tensors.pop("zeros")[:, :columns]
        tensors["codes"] = torch.cat(
            [p.unflatten(1, (columns // 16, -1)) for p in parts], 2
        ).flatten(1)
    elif "scales" in held and not isinstance(format, KQuant):
        tensors["scales"] = _transposed(held["scales"])
    if code.has_zeros:
        tensors["zeros"] = pack_bits(held["zeros"].T, code.bits)
    return Weight(format, tensors)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.data_ptr() % 16 == 0 else tensor.clone().contiguous()


def _transposed(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.T.clone(memory_format=torch.contiguous_format)


def _padded(columns: torch.Tensor) -> torch.Tensor:
    return pad(columns, (0, -columns.shape[1] % TILE_COLUMNS)).contiguous()


def _planes(bits: int) -> list[tuple[int, int]]:
    """Returns each plane's width, and the position of its lowest bit in a code."""
    return [(width, bits & (7 & -2 * width)) for width in (4, 2, 1) if bits & width]


def _to_planes(stream: torch.Tensor, code: Code, columns: int) -> torch.Tensor:
    if code.bits == 8:  # Integers are signed, as the tensor cores take them.
        return _padded(stream if code.kind == "float8" else (stream ^ 128).view(torch.int8))
    codes, planes = _padded(unpack_bits(stream, code.bits, columns)), []
    for width, low in _planes(code.bits):
        fields = (codes >> low & (1 << width) - 1).unflatten(1, (-1, 16 // width, 2))
        planes.append(pack_bits(fields.transpose(2, 3).flatten(1), width))
    return torch.cat(planes, dim=1).view(torch.int32)


def _from_planes(words: torch.Tensor, code: Code, columns: int) -> torch.Tensor:
    if code.bits == 8:
        stream = words[:, :columns].view(torch.uint8)
        return stream if code.kind == "float8" else stream ^ 128
    stream = words.view(torch.uint8)
    span = 8 * stream.shape[1] // code.bits
    codes = stream.new_zeros((len(stream), span))
    for width, low in _planes(code.bits):
        fields = unpack_bits(stream[:, low * span // 8 : (low + width) * span // 8], width, span)
        codes |= fields.unflatten(1, (-1, 2, 16 // width)).transpose(2, 3).flatten(1) << low
    return pack_bits(codes[:, :columns], code.bits)
