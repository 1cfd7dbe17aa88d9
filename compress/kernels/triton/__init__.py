"""The GPU kernels. Importing this package needs Triton."""

from typing import Any

from compress.formats import Weight
from compress.kernels.base import Grouped, Kernel, has_kernels
from compress.kernels.triton.leaves import TritonGrouped, are_alike
from compress.kernels.triton.nodes import triton_kernel

__all__ = ["prepare", "prepare_grouped"]


def prepare(weight: Weight) -> Kernel | None:
    return triton_kernel(weight) if has_kernels(weight.format) else None


def prepare_grouped(experts: list[Any]) -> Grouped:
    return TritonGrouped(experts) if are_alike(experts) else Grouped(experts)
