"""Integer groups, FP4 and trellises on the CPU. The layout is in src/integer_layout.h."""

import numpy as np
import torch

from compress.formats import (
    InGroups,
    Integer,
    Mxfp4,
    NestedInteger,
    NonLinear,
    Nvfp4,
    Trellis,
    Weight,
)
from compress.formats.bits import pack_bits, unpack_bits
from compress.kernels.cpu.extension import NativeKernel, allocate, native

# Activations are rounded to 8 bits in runs of up to 128, or to 16 where a run's largest value is
# over this many times the token's mean magnitude. That is for 4-bit weights: each further bit
# halves the weights' own error, and so halves this.
TOLERANCE = 12.0

# The type of each format's scales, and the tensor that multiplies its rows.
SCALES: dict[type[InGroups], tuple[str, str | None]] = {
    Integer: ("float16", None),
    NonLinear: ("non_linear", None),
    Trellis: ("trellis", None),
    NestedInteger: ("uint8", "row_scales"),
    Nvfp4: ("e4m3", "global_scale"),
    Mxfp4: ("e8m0", None),
}


class IntegerKernel(NativeKernel):
    formats = tuple(SCALES)
    format: InGroups

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        format, tensors = self.format, weight.tensors
        scale_type, factors = SCALES[type(format)]
        self._bits = format.bits if isinstance(format, Integer | Trellis) else 4
        self._factors = {factors: tensors[factors]} if factors else {}
        zeros = tensors.get("zeros")
        zeros = None if zeros is None else unpack_bits(zeros, self._bits, format.groups)

        def keep(nbytes: int) -> np.ndarray:
            self.tensors = {"panels": allocate(nbytes), **self._factors}
            return self.tensors["panels"].numpy()

        self.linear = native.pack_integers(
            format.columns,
            self._bits,
            min(format.group_size, format.columns),
            TOLERANCE * 2.0 ** (4 - self._bits),
            native.ScaleType[scale_type],
            tensors[factors].tolist() if factors else [],
            *_arrays(tensors["codes"], tensors["scales"], zeros),
            keep,
            torch.get_num_threads(),
        )

    def stored(self) -> Weight:
        specs = self.format.specs()
        codes, scales = (
            torch.empty(specs[n].shape, dtype=specs[n].dtype) for n in ("codes", "scales")
        )
        zeros = torch.empty(scales.shape, dtype=torch.uint8) if "zeros" in specs else None
        self.linear.unpack(*_arrays(codes, scales, zeros), torch.get_num_threads())
        tensors = {"codes": codes, "scales": scales, **self._factors}
        if zeros is not None:
            tensors["zeros"] = pack_bits(zeros, self._bits)
        return Weight(self.format, tensors)


def _arrays(*tensors: torch.Tensor | None) -> list[np.ndarray | None]:
    return [
        None if t is None else t.contiguous().view(-1).view(torch.uint8).view(len(t), -1).numpy()
        for t in tensors
    ]
