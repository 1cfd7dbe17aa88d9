"""Any projection as a matmul: its weight as [outputs, inputs], and its activations as rows."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from compress.formats import Format
from compress.models.modules.convolution import PackedConv2d, Window, as_filters, as_matrix
from compress.models.modules.packed import PackedLinear, PackedModule, PackedProjection


def to_matrix(module: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """A weight in this module's shape, as [outputs, inputs]. GPT-2's Conv1D transposes it."""
    if isinstance(module, nn.Conv2d):
        return as_matrix(weight)
    return weight.T if isinstance(module, Conv1D) else weight


def from_matrix(module: nn.Module, matrix: torch.Tensor) -> torch.Tensor:
    """The inverse of `to_matrix`."""
    if isinstance(module, nn.Conv2d):
        return as_filters(module, matrix)
    return matrix.T if isinstance(module, Conv1D) else matrix


def matmul_inputs(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """What the module's matrix multiplies, as [..., inputs], when the module gets x."""
    return Window.of(module).views(x).flatten(3) if isinstance(module, nn.Conv2d) else x


def matmul_outputs(module: nn.Module, y: torch.Tensor) -> torch.Tensor:
    """The module's output, or its gradient, as [..., outputs]."""
    return y.movedim(1, -1) if isinstance(module, nn.Conv2d) else y


def output_shape(module: nn.Module, x: torch.Tensor) -> tuple[int, ...]:
    """The shape of what a dense projection gives for x."""
    if isinstance(module, nn.Conv2d):
        return len(x), module.out_channels, *Window.of(module).views(x).shape[1:3]
    return *x.shape[:-1], len(to_matrix(module, module.get_parameter("weight")))


def packed_like(
    dense: nn.Module, format: Format, dtype: torch.dtype, tied_to: PackedModule | None = None
) -> PackedProjection:
    """An empty packed module to take the place of a projection. It keeps that one's bias."""
    if isinstance(dense, nn.Conv2d):
        return PackedConv2d(format, dtype, dense)
    return PackedLinear(format, dtype, dense.bias, tied_to)  # type: ignore[arg-type]
