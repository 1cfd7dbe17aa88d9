"""The formats that the CPU multiplies as integers. The layout is in src/integer_layout.h."""

from typing import Any, NamedTuple

import numpy as np
import torch

from compress.formats import (
    K_QUANTS,
    Codebook,
    InGroups,
    Integer,
    KQuant,
    Mxfp4,
    NestedInteger,
    NonLinear,
    NormalFloat,
    Nvfp4,
    Ternary,
    Trellis,
    Weight,
)
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.k_quants import BLOCK, IQ4XS
from compress.formats.quads import IQ3S, quad_codebook
from compress.kernels.cpu.extension import NativeKernel, allocate, native

# Activations are rounded to 8 bits in runs of up to 128, or of a K-quant's 256. They get 16 where
# a run's largest value is over this many times the token's mean magnitude. That is for 4-bit
# weights: each further bit halves the weights' own error, and so halves this.
TOLERANCE = 12.0
TABLE_TOLERANCE = 0.02


class Coding(NamedTuple):
    """How the kernel reads a format. The first two name members of its enums."""

    levels: str = "even"
    scale_type: str = "float16"
    factors: str | None = None  # The tensor that multiplies the rows.
    scales: str = "scales"  # The tensor that has, or stands for, its scales.


CODINGS: dict[type[InGroups], Coding] = {
    Integer: Coding(),
    NestedInteger: Coding("even", "uint8", "row_scales"),
    NonLinear: Coding("non_linear"),
    NormalFloat: Coding("normal_float"),
    Codebook: Coding("by_row", "none", scales="tables"),
    Trellis: Coding("trellis"),
    Nvfp4: Coding("fp4", "e4m3", "global_scale"),
    Mxfp4: Coding("fp4", "e8m0"),
    **dict.fromkeys(K_QUANTS, Coding()),
    IQ4XS: Coding("non_linear"),
    IQ3S: Coding("quads"),
}


class IntegerKernel(NativeKernel):
    formats = tuple(CODINGS)
    format: InGroups

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        format, tensors = self.format, weight.tensors
        _, scale_type, factors, self._scales = CODINGS[type(format)]
        self._bits: int = getattr(format, "bits", 4)
        self._factors = {factors: tensors[factors]} if factors else {}
        zeros = tensors.get("zeros")
        zeros = None if zeros is None else unpack_bits(zeros, self._bits, format.groups)

        def keep(nbytes: int) -> np.ndarray:
            self.tensors = {"panels": allocate(nbytes), **self._factors}
            return self.tensors["panels"].numpy()

        self.linear = native.pack_integers(
            format.columns,
            self._code(),
            BLOCK if isinstance(format, KQuant) else min(format.group_size, format.columns),
            TOLERANCE * 2.0 ** (4 - self._bits),
            native.ScaleType[scale_type],
            tensors[factors].tolist() if factors else [],
            *_arrays(tensors["codes"], tensors[self._scales], zeros),
            keep,
            torch.get_num_threads(),
        )

    def _code(self) -> Any:
        format, levels = self.format, native.Levels[CODINGS[type(self.format)].levels]
        if isinstance(format, IQ3S):
            native.set_quad_codebook(quad_codebook(torch.device("cpu")).numpy())
        if isinstance(format, KQuant):
            groups = format.field_columns, format.scale_bits, format.has_offsets
            return native.Code(self._bits, levels, *groups)
        return native.Code(self._bits, levels, 0, 0, False)

    def stored(self) -> Weight:
        specs = self.format.specs()
        codes, scales = (
            torch.empty(specs[n].shape, dtype=specs[n].dtype) for n in ("codes", self._scales)
        )
        zeros = torch.empty(scales.shape, dtype=torch.uint8) if "zeros" in specs else None
        self.linear.unpack(*_arrays(codes, scales, zeros), torch.get_num_threads())
        tensors = {"codes": codes, self._scales: scales, **self._factors}
        if zeros is not None:
            tensors["zeros"] = pack_bits(zeros, self._bits)
        return Weight(self.format, tensors)


def fits_in_bytes(tables: torch.Tensor) -> bool:
    """Whether rounding a codebook's tables to bytes would add little to its squared error.

    Each error follows the square of its step. A far outlier's entry makes a byte's step large.
    """
    tables = tables.float().sort().values
    steps, gaps = tables.abs().amax(1) / 127, tables.diff().median(1).values
    return bool(steps.square().sum() <= TABLE_TOLERANCE * gaps.square().sum())


class TernaryKernel(NativeKernel):
    """Holds the digits as 2-bit integers: taking five from a byte costs more than it saves."""

    formats = (Ternary,)
    format: Ternary

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        format = Integer(bits=2, **self.format.model_dump())
        codes = torch.empty(format.specs()["codes"].shape, dtype=torch.uint8, device="cpu")
        arrays = _arrays(weight.tensors["codes"], codes)
        native.ternary_to_two_bits(*arrays, format.columns, torch.get_num_threads())
        self._integers = IntegerKernel(Weight(format, weight.tensors | {"codes": codes}))
        self.linear, self.tensors = self._integers.linear, self._integers.tensors

    def stored(self) -> Weight:
        tensors = self._integers.stored().tensors
        digits = unpack_bits(tensors["codes"], 2, self.format.columns) - 1
        return Weight(self.format, self.format.pack(digits, tensors["scales"][None]))


def _arrays(*tensors: torch.Tensor | None) -> list[np.ndarray | None]:
    return [
        None if t is None else t.contiguous().view(-1).view(torch.uint8).view(len(t), -1).numpy()
        for t in tensors
    ]
