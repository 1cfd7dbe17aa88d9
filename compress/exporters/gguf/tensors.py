"""GGUF tensors that are known by their shapes and types, and read only when they are written."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import gguf
import torch

from compress.exporters.gguf.blocks import to_blocks, type_of
from compress.formats import Format, TensorSpec, Weight

FLOATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


@dataclass(frozen=True)
class Tensor:
    """A tensor to be written.

    Attributes:
        name: Its name in the file.
        shape: Its shape in torch's order, with the columns last.
        type: Its GGML type.
        read: Gives its blocks, as uint8 whose last axis is the bytes of a row.
    """

    name: str
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType
    read: Callable[[], torch.Tensor]

    @staticmethod
    def plain(name: str, spec: TensorSpec, values: Callable[[], torch.Tensor]) -> "Tensor":
        """A tensor of floats, which are converted to the dtype of `spec`."""

        def read() -> torch.Tensor:
            return values().to(spec.dtype).reshape(spec.shape).contiguous().view(torch.uint8)

        return Tensor(name, spec.shape, gguf.GGMLQuantizationType[FLOATS[spec.dtype]], read)

    @staticmethod
    def exact(name: str, values: torch.Tensor) -> "Tensor":
        """A small tensor in FP32, as llama.cpp wants all but its matmuls' weights."""
        return Tensor.plain(name, TensorSpec(tuple(values.shape), torch.float32), lambda: values)

    @staticmethod
    def packed(
        name: str, format: Format, weights: Callable[[], Iterable[Weight]], stack: int | None = None
    ) -> "Tensor":
        """A matrix in one of GGUF's types, or a stack of that many."""

        def read() -> torch.Tensor:
            slabs = [to_blocks(w.take(rows)) for w in weights() for rows in w.format.slabs()]
            return torch.cat(slabs).view(*shape[:-1], -1)

        shape = (
            (format.rows, format.columns) if stack is None else (stack, format.rows, format.columns)
        )
        return Tensor(name, shape, gguf.GGMLQuantizationType[str(type_of(format))], read)

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.type)

    @property
    def nbytes(self) -> int:
        return math.prod(self.byte_shape)

    def with_rows(self, order: torch.Tensor) -> "Tensor":
        """The matrix whose row i is this one's row `order[i]`."""
        return replace(self, shape=(len(order), *self.shape[1:]), read=lambda: self.read()[order])

    def with_column_runs(self, order: torch.Tensor) -> "Tensor":
        """The matrix with its columns cut into equal runs of whole blocks, and those reordered."""
        return replace(self, read=lambda: self.read().view(self.shape[0], len(order), -1)[:, order])
