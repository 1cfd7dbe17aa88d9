"""A convolution as a matmul with patches of its input, so that every format and solver takes it.

The matrix is [out, height · width · in]. A patch is then a few runs of whole pixels, and a group of
weights lies along the input channels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from compress.formats import Format
from compress.models.modules.packed import PackedProjection

# With fewer, it reads the image itself: such a layer is tiny, and sensitive.
FEWEST_CHANNELS = 8


def is_convolution(module: nn.Module) -> bool:
    """Whether it is a plain 2D convolution that is worth packing."""
    return (
        isinstance(module, nn.Conv2d)
        and type(module).forward is nn.Conv2d.forward
        and (module.groups, module.padding_mode) == (1, "zeros")
        and not isinstance(module.padding, str)
        and module.in_channels >= FEWEST_CHANNELS
    )


@dataclass(frozen=True)
class Window:
    """Which pixels a convolution reads. Each field has a height and a width."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @staticmethod
    def of(module: Any) -> "Window":
        return Window(module.kernel_size, module.stride, module.padding, module.dilation)

    def views(self, x: torch.Tensor) -> torch.Tensor:
        """Views x [images, channels, y, x] as [images, y, x, height, width, channels]."""
        x = x.permute(0, 2, 3, 1)
        if any(self.padding):
            above, beside = self.padding
            x = pad(x, (0, 0, beside, beside, above, above)).contiguous()
        for axis in (0, 1):
            span = self.dilation[axis] * (self.size[axis] - 1) + 1
            x = x.unfold(1 + axis, span, self.stride[axis])[..., :: self.dilation[axis]]
        return x.movedim(3, -1)

    def convolve(
        self, multiply: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
    ) -> torch.Tensor:
        """As in torch, the result has the memory format of x. Channels last saves two copies."""
        if x.ndim == 3:
            return self.convolve(multiply, x[None])[0]
        y = multiply(self.views(x).flatten(3)).permute(0, 3, 1, 2)
        return y if x.stride(1) == 1 else y.contiguous()


class PackedConv2d(PackedProjection, nn.Conv2d):  # type: ignore[misc]
    """A packed projection that takes the place of the convolution `dense`."""

    dense_class = nn.Conv2d  # type: ignore[assignment]

    def __init__(self, format: Format, dtype: torch.dtype, dense: nn.Module) -> None:
        super().__init__(format, dtype, dense._parameters["bias"])
        for name in vars(dense).keys() - vars(self).keys():
            setattr(self, name, getattr(dense, name))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return Window.of(self).convolve(super().forward, input)

    def unpack(self) -> None:
        super().unpack()
        self.weight = nn.Parameter(as_filters(self, self.weight.detach()))


def as_matrix(filters: torch.Tensor) -> torch.Tensor:
    """A convolution's weight [out, in, height, width] as its matrix."""
    return filters.permute(0, 2, 3, 1).flatten(1)


def as_filters(module: Any, matrix: torch.Tensor) -> torch.Tensor:
    """The inverse of `as_matrix`."""
    return matrix.unflatten(1, (*module.kernel_size, -1)).permute(0, 3, 1, 2).contiguous()
