"""Modules that export as ONNX Runtime's quantized operators, with our codes and scales."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.onnx.ops import symbolic

from compress.formats import Activations, Format, Integer, Rounded, Transformed, Weight
from compress.formats.bits import pack_bits, unpack_bits
from compress.models.modules.convolution import Window, as_filters

BLOCK_SIZES = (256, 128, 64, 32, 16)
PER_TOKEN = Activations(type="int")
INT8_ARITHMETIC = 4  # MatMulNBits' `accuracy_level`. With 0, it multiplies floats.
SMALLEST_PEAK = 1e-20


@dataclass(frozen=True)
class Form:
    """What ONNX holds of a format: integers, whose inputs may be scaled and then rounded."""

    grid: Integer
    is_scaled: bool
    is_rounded: bool

    @staticmethod
    def of(format: Format) -> "Form | None":
        is_scaled = is_rounded = False
        if isinstance(format, Transformed) and format.block == 1 and not format.permuted:
            format, is_scaled = format.inner, True
        if isinstance(format, Rounded) and format.inputs == PER_TOKEN:
            format, is_rounded = format.inner, True
        if type(format) is not Integer or format.bits not in (4, 8):
            return None
        fits = format.groups == 1 or format.group_size % BLOCK_SIZES[-1] == 0
        return Form(format, is_scaled, is_rounded) if fits else None


class Blocks(nn.Module):
    """A matrix as MatMulNBits takes it. The runtime widens the scales when it loads the file."""

    codes: torch.Tensor  # uint8 [rows, blocks, bytes]
    scales: torch.Tensor  # FP16 [rows, groups]
    zeros: torch.Tensor | None  # uint8 [rows, bytes], with one for each block

    def __init__(self, grid: Integer, tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.grid = grid
        width = min(grid.group_size, grid.columns)
        self.size = next((size for size in BLOCK_SIZES if width % size == 0), 32)
        self.count = math.ceil(grid.columns / self.size)
        self.per_group = math.ceil(width / self.size)
        codes = unpack_bits(tensors["codes"], grid.bits, grid.columns)
        codes = functional.pad(codes, (0, self.count * self.size - grid.columns))
        zeros = grid.zeros(tensors)
        self.register_buffer("codes", pack_bits(codes, grid.bits).view(grid.rows, self.count, -1))
        self.register_buffer("scales", tensors["scales"])
        by_block = None if zeros is None else pack_bits(self.by_block(zeros), grid.bits)
        self.register_buffer("zeros", by_block)

    def by_block(self, by_group: torch.Tensor) -> torch.Tensor:
        if self.per_group == 1:
            return by_group
        return (
            by_group[..., None]
            .expand(*by_group.shape, self.per_group)
            .flatten(-2)[..., : self.count]
        )

    def decoded(self, ids: torch.Tensor | None = None) -> torch.Tensor:
        """The rows with these indices, or all, in FP32."""

        def rows(tensor: torch.Tensor) -> torch.Tensor:
            flat = tensor if ids is None else tensor.index_select(0, ids)
            return flat.float()

        zeros: Any = 1 << (self.grid.bits - 1)
        if self.zeros is not None:
            zeros = self._unpacked(rows(self.zeros))[:, : self.count, None]
        levels = self._unpacked(rows(self.codes)) - zeros
        values = levels * self.by_block(rows(self.scales))[..., None]
        return values.flatten(1)[:, : self.grid.columns]

    def _unpacked(self, octets: torch.Tensor) -> torch.Tensor:
        if self.grid.bits == 8:
            return octets
        high = (octets / 16).floor()
        return torch.stack([octets - 16 * high, high], -1).flatten(-2)


class Projection(nn.Module):
    """A linear layer. A subclass has the matmul."""

    input_scales: torch.Tensor | None
    bias: torch.Tensor | None

    def __init__(self, weight: Weight, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.rows = weight.format.rows
        scales = weight.tensors.get("input_scales")
        self.register_buffer("input_scales", None if scales is None else scales.float())
        self.register_buffer("bias", bias)
        self.weight = torch.empty(0)  # Some families read their dtype from it.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.multiply(x if self.input_scales is None else x * self.input_scales)
        return y if self.bias is None else y + self.bias

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _operator(self, name: str, inputs: list[Any], **attributes: Any) -> torch.Tensor:
        shape = (*inputs[0].shape[:-1], self.rows)
        return symbolic(
            f"com.microsoft::{name}",
            inputs,
            attributes,
            dtype=torch.float32,
            shape=shape,
            version=1,
        )


class BlockProjection(Projection):
    """MatMulNBits. At 4 bits it rounds each block of activations to 8, as our own kernels do."""

    def __init__(self, weight: Weight, bias: torch.Tensor | None, blocks: Blocks) -> None:
        super().__init__(weight, bias)
        self.blocks = blocks

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        blocks, grid = self.blocks, self.blocks.grid
        zeros = [] if blocks.zeros is None else [blocks.zeros]
        return self._operator(
            "MatMulNBits",
            [x, blocks.codes, blocks.by_block(blocks.scales.float()), *zeros],
            K=grid.columns,
            N=grid.rows,
            bits=grid.bits,
            block_size=blocks.size,
            accuracy_level=INT8_ARITHMETIC if grid.bits == 4 else 0,
        )


class IntegerProjection(Projection):
    """Per-channel INT8 weights times per-token INT8 activations.

    Both are unsigned, because the runtime's signed product saturates on CPUs without VNNI.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    middle: torch.Tensor
    one: torch.Tensor

    def __init__(self, weight: Weight, bias: torch.Tensor | None) -> None:
        super().__init__(weight, bias)
        self.register_buffer("codes", weight.tensors["codes"].T.contiguous())
        self.register_buffer("scales", weight.tensors["scales"].float().flatten())
        self.register_buffer("middle", torch.tensor(128, dtype=torch.uint8))
        self.register_buffer("one", torch.tensor(1.0))

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        step = x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_PEAK) / 127
        inputs = [x / step, self.one, self.middle]
        rounded = symbolic("QuantizeLinear", inputs, dtype=torch.uint8, shape=x.shape)
        inputs = [rounded, self.codes, self.one, self.scales, self.middle, self.middle]
        return self._operator("MatMulIntegerToFloat", inputs) * step


class Lookup(nn.Module):
    """An embedding, of which only the rows that are asked for are decoded."""

    def __init__(self, blocks: Blocks, gain: float, dense: nn.Embedding) -> None:
        super().__init__()
        self.blocks = blocks
        self.gain = gain
        self.padding_idx = dense.padding_idx
        self.weight = torch.empty(0)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.blocks.decoded(ids.flatten()).view(*ids.shape, -1) * self.gain


class Convolution(nn.Module):
    """The runtime decodes its filters when it loads the file, and convolves in FP32."""

    def __init__(
        self, weight: Weight, bias: torch.Tensor | None, blocks: Blocks, dense: nn.Conv2d
    ) -> None:
        super().__init__()
        self.blocks = blocks
        self.kernel_size = dense.kernel_size
        self.window = Window.of(dense)
        scales = weight.tensors.get("input_scales")
        self.register_buffer("input_scales", None if scales is None else scales.float())
        self.register_buffer("bias", bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        matrix, window, bias = self.blocks.decoded(), self.window, self._buffers["bias"]
        if (scales := self._buffers["input_scales"]) is not None:
            matrix = matrix * scales
        filters = as_filters(self, matrix)
        return functional.conv2d(x, filters, bias, window.stride, window.padding, window.dilation)
