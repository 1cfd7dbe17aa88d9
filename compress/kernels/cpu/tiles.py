"""Leaves that are decoded to floats as they are multiplied, in the checkpoint's own layout."""

import numpy as np
import torch

from compress.formats import (
    Codebook,
    Dense,
    Float8,
    Format,
    Integer,
    NormalFloat,
    Rf8,
    Scattered,
    SignPlanes,
    Sparse,
    Stack,
    Tensors,
    Weight,
    Windowed,
)
from compress.formats.bits import pack_bits
from compress.kernels.cpu.extension import NativeKernel, allocate, native

LEAVES: dict[type[Format], str] = {
    Codebook: "table{bits}",
    Integer: "integer{bits}",
    SignPlanes: "planes{bits}",
    Float8: "float8",
    NormalFloat: "normal_float",
    Rf8: "rf8",
    Windowed: "windowed",
}


class TileKernel(NativeKernel):
    formats = (Dense, Float8, Rf8, SignPlanes, Windowed)

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        format, self.tensors = self.format, {}
        # Plain floats are shared with whoever gave them: they can be a whole embedding.
        in_place = isinstance(format, Dense) and format.columns % 16 == 0
        memory = [np.empty(0, np.uint8)] * 2
        for index, (name, given) in enumerate(self._laid_out(weight).items()):
            raw = given.detach().contiguous().view(-1).view(torch.uint8)
            if not in_place:
                raw, source = allocate(given.nbytes + native.TileLinear.slack), raw
                raw[: given.nbytes], raw[given.nbytes :] = source, 0
            self.tensors[name] = raw[: given.nbytes].view(given.dtype).view(given.shape)
            memory[index] = raw.numpy()
        self.linear = native.TileLinear(
            *memory,
            native.Leaf[_leaf(format)],
            format.rows,
            format.columns,
            min(getattr(format, "group_size", format.columns), format.columns),
            _scale_rows(format),
        )

    def _laid_out(self, weight: Weight) -> Tensors:
        """The codes, then any scales."""
        return {name: weight.tensors[name] for name in weight.format.specs()}


class IntegerTileKernel(TileKernel):
    """For the values of a pruned weight, which are read by the row."""

    format: Integer

    def _laid_out(self, weight: Weight) -> Tensors:
        scales, zeros = weight.tensors["scales"], self.format.zeros(weight.tensors)
        zeros = torch.full_like(scales, 1 << (self.format.bits - 1)) if zeros is None else zeros
        return {"codes": weight.tensors["codes"], "pairs": torch.stack([scales, zeros.half()], -1)}

    def stored(self) -> Weight:
        scales, zeros = self.tensors["pairs"].unbind(-1)
        tensors = {"codes": self.tensors["codes"], "scales": scales.contiguous()}
        if not self.format.symmetric:
            tensors["zeros"] = pack_bits(zeros.to(torch.uint8), self.format.bits)
        return Weight(self.format, tensors)


def _scale_rows(format: Format) -> int:
    if isinstance(format, Float8):
        return format.block_rows
    return format.rows if isinstance(format, Windowed) else 1


def _leaf(format: Format) -> str:
    if isinstance(format, Dense):
        return format.dtype
    return LEAVES[type(format)].format(bits=getattr(format, "bits", None))


class SparseKernel(NativeKernel):
    formats = (Sparse,)

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        self.tensors = {name: tensor.contiguous() for name, tensor in weight.tensors.items()}
        indices, values = self.tensors["indices"], self.tensors["values"].view(torch.uint16)
        build = native.SparseLinear16 if indices.dtype == torch.int16 else native.SparseLinear32
        self.linear = build(self.format.columns, indices.numpy(), values.numpy())


class ScatteredKernel(NativeKernel):
    formats = (Scattered,)

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        places, values = self.tensors["places"].long(), self.tensors["values"].float()
        shape = self.format.rows, self.format.columns
        self.linear = native.ScatteredLinear(*shape, places.numpy(), values.numpy())


class StackKernel(NativeKernel):
    formats = (Stack,)
    format: Stack

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight)
        self.tensors = {name: tensor.contiguous() for name, tensor in weight.tensors.items()}
        signs, *factors = zip(*self.format.levels(self.tensors), strict=True)
        halves = ([tensor.view(torch.uint16).numpy() for tensor in side] for side in factors)
        self.linear = native.StackLinear([tensor.numpy() for tensor in signs], *halves)
