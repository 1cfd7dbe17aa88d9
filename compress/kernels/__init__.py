"""Matmul kernels for packed weights, chosen by format and device."""

from importlib.util import find_spec
from typing import Any

import torch

from compress.formats import Grid, Weight
from compress.formats.cache import Rows, Store
from compress.kernels import cpu
from compress.kernels.attention import Attention
from compress.kernels.base import Grouped, Kernel
from compress.kernels.cpu.attention import NativeAttention, is_served
from compress.kernels.cpu.extension import NativeKernel
from compress.kernels.cpu.grouped import NativeGrouped
from compress.kernels.cpu.sweep import best_candidates
from compress.kernels.plugins import KERNELS, ComposedKernel, has_registered_part, register_kernel

__all__ = [
    "Grouped",
    "Kernel",
    "best_candidates",
    "prepare",
    "prepare_attention",
    "prepare_grouped",
    "register_kernel",
    "round_in_one_launch",
]


def prepare(weight: Weight, device: torch.device) -> Kernel:
    """Puts a weight on a device, in the layout of the fastest kernel there."""
    weight = weight.to(device)
    if registered := KERNELS.get((type(weight.format), device.type)):
        return registered(weight)
    if has_registered_part(weight.format, device.type):
        return ComposedKernel(weight, lambda part: prepare(part, device))
    kernel = None
    if device.type == "cpu":
        kernel = cpu.prepare(weight)
    elif device.type == "cuda" and find_spec("triton"):
        from compress.kernels import triton

        kernel = triton.prepare(weight)
    return kernel or Kernel(weight)


def prepare_grouped(experts: list[Any]) -> Grouped:
    if all(isinstance(expert, NativeKernel) for expert in experts):
        return NativeGrouped(experts)
    if all(expert.name == "triton" for expert in experts):
        from compress.kernels import triton

        return triton.prepare_grouped(experts)
    return Grouped(experts)


def round_in_one_launch(
    grid: Grid, errors: torch.Tensor, feedback: torch.Tensor, params: torch.Tensor
) -> bool:
    """Runs the sweep's inner loop in a kernel. Returns False if the grid or device has none."""
    if not (errors.is_cuda and find_spec("triton")):
        return False
    from compress.kernels.triton.sweep import round_in_turn

    return round_in_turn(grid, errors, feedback, params)


def prepare_attention(store: Store) -> Attention:
    """Returns the fastest attention over a cache, on the device that holds it."""
    rows = [rows for page in store.pages for rows in (page.keys, page.values)]
    if store.exact.is_cpu and is_served(store.exact.shape[-1], rows):
        return NativeAttention(store)
    if store.exact.is_cuda and find_spec("triton") and all(type(each) is Rows for each in rows):
        from compress.kernels.triton.attention import TritonAttention

        return TritonAttention(store)
    return Attention(store)
