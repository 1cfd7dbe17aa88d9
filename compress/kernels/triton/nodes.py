"""The choice of a GPU kernel, and those that are made of others."""

import torch

from compress.formats import (
    Dense,
    Factored,
    Format,
    Lossless,
    Masked,
    Network,
    Pivoted,
    Product,
    Rounded,
    Scattered,
    Sparse,
    Stack,
    Sum,
    Transformed,
    Weight,
)
from compress.kernels.base import Kernel, LosslessKernel, NodeKernel
from compress.kernels.triton.masked import MaskedKernel
from compress.kernels.triton.product import LeafKernel, SignedKernel
from compress.kernels.triton.rounding import rounded_planes
from compress.kernels.triton.sparse import SparseKernel
from compress.kernels.triton.transform import transformed


class DenseKernel(Kernel):
    name = "torch"

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.tensors["values"].to(x.dtype).T


class TritonNodeKernel(NodeKernel):
    name = "triton"

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight, triton_kernel)


class SumKernel(TritonNodeKernel):
    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        base, extra = self.parts
        return base.multiply(x).float() + extra.multiply(x)


class ProductKernel(TritonNodeKernel):
    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        left, right = self.parts
        return left.multiply(right.multiply(x).to(x.dtype))


class TransformedKernel(TritonNodeKernel):
    format: Transformed

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        scales, order = self.tensors["input_scales"], self.tensors.get("input_order")
        return self.parts[0].multiply(transformed(x, scales, order, self.format.block))


class RoundedKernel(TritonNodeKernel):
    format: Rounded

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        (inner,), inputs = self.parts, self.format.inputs
        scale, width = self.format.static_scale(self.tensors), inputs.width(x.shape[1])
        if not isinstance(inner, LeafKernel):
            return inner.multiply(inputs.round(x.float(), scale))
        dtype = torch.int8 if inputs.type == "int" and inner.takes_bytes(width) else torch.float16
        first, *residual = (
            inner.multiply_rounded(levels, steps, width)
            for levels, steps in rounded_planes(x, inputs, scale, dtype)
        )
        return sum(residual, first)


class FactoredKernel(TritonNodeKernel):
    format: Factored

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        products = [lambda y, part=part: part.multiply(y).to(x.dtype) for part in self.parts]
        return self.format.apply(self.tensors, products, x)


class StackKernel(Kernel):
    name = "triton"
    format: Stack

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        one = self.format.first(1)
        first, *others = (
            SignedKernel(Weight(one, dict(zip(one.specs(), level, strict=True))))
            .multiply(x)
            .float()
            for level in self.format.levels(self.tensors)
        )
        return sum(others, first)


class ScatteredKernel(Kernel):
    name = "torch"

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        places, columns = self.tensors["places"], self.format.columns
        terms = x[:, places % columns].float() * self.tensors["values"]
        return terms.new_zeros(len(x), self.format.rows).index_add_(1, places // columns, terms)


class TritonLosslessKernel(LosslessKernel):
    name = "triton"

    def __init__(self, weight: Weight) -> None:
        super().__init__(weight, triton_kernel)


KERNELS: dict[type[Format], type[Kernel]] = {
    Dense: DenseKernel,
    Sparse: SparseKernel,
    Scattered: ScatteredKernel,
    Masked: MaskedKernel,
    Stack: StackKernel,
    Lossless: TritonLosslessKernel,
    Pivoted: FactoredKernel,
    Network: FactoredKernel,
    Sum: SumKernel,
    Product: ProductKernel,
    Transformed: TransformedKernel,
    Rounded: RoundedKernel,
}


def triton_kernel(weight: Weight) -> Kernel:
    return KERNELS.get(type(weight.format), LeafKernel)(weight)
