"""The choice of a native kernel, and those that are made of others."""

from collections.abc import Callable
from typing import Any

import torch

from compress.formats import (
    Codebook,
    Integer,
    Lossless,
    Masked,
    Network,
    NormalFloat,
    Pivoted,
    Product,
    Rounded,
    Sum,
    Transformed,
    Weight,
)
from compress.kernels.base import LosslessKernel, NodeKernel, multiply_rebuilding
from compress.kernels.cpu.extension import NativeKernel, native
from compress.kernels.cpu.inputs import native_rounding, native_transform
from compress.kernels.cpu.integer import IntegerKernel, TernaryKernel, fits_in_bytes
from compress.kernels.cpu.tiles import (
    IntegerTileKernel,
    ScatteredKernel,
    SparseKernel,
    StackKernel,
    TileKernel,
)


class NativeNodeKernel(NativeKernel, NodeKernel):
    formats = (Sum, Product, Transformed, Rounded, Masked, Pivoted, Network)

    def __init__(self, weight: Weight) -> None:
        NodeKernel.__init__(
            self, weight, _by_rows if isinstance(weight.format, Masked) else native_kernel
        )
        format, parts = self.format, [part.linear for part in self.parts]
        self.linear: Any
        if isinstance(format, Transformed):
            transform = native_transform(format.transform(self.tensors))
            self.linear = native.TransformedLinear(*parts, transform)
        elif isinstance(format, Rounded):
            scale = format.static_scale(self.tensors)
            rounding = native_rounding(format.inputs, format.columns, scale)
            self.linear = native.RoundedLinear(*parts, rounding)
        elif isinstance(format, Masked):
            self.tensors["mask"] = self.tensors["mask"].contiguous()
            self.linear = native.MaskedLinear(
                *parts, format.columns, self.tensors["mask"].view(-1).numpy()
            )
        elif isinstance(format, Pivoted):
            self.linear = native.PivotedLinear(*parts, self.tensors["order"].tolist())
        elif isinstance(format, Network):
            self.linear = native.NetworkLinear(*parts, format.copies)
        else:
            build = native.SumLinear if isinstance(format, Sum) else native.ProductLinear
            self.linear = build(*parts)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(self.format, Network) and self.format.is_rebuilt_for(len(x)):
            return multiply_rebuilding(self.format, self.parts, x.float())
        return super().multiply(x)


class NativeLosslessKernel(NativeKernel, LosslessKernel):
    formats = (Lossless,)

    def __init__(self, weight: Weight) -> None:
        LosslessKernel.__init__(self, weight, native_kernel)
        self.linear = self.recoded.linear


KERNELS = {
    format: kernel
    for kernel in (
        *(IntegerKernel, TernaryKernel, TileKernel, SparseKernel, ScatteredKernel, StackKernel),
        *(NativeNodeKernel, NativeLosslessKernel),
    )
    for format in kernel.formats
}


def native_kernel(weight: Weight) -> NativeKernel:
    if isinstance(weight.format, Codebook) and not fits_in_bytes(weight.tensors["tables"]):
        return TileKernel(weight)
    return KERNELS[type(weight.format)](weight)


def _by_rows(weight: Weight) -> NativeKernel:
    """A pruned weight's values are read by the row, which is slow in integer panels."""
    kernels: dict[type, Callable[[Weight], NativeKernel]] = {
        Integer: IntegerTileKernel,
        NormalFloat: TileKernel,
        Codebook: TileKernel,
    }
    return kernels.get(type(weight.format), native_kernel)(weight)
