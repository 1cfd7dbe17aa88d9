"""A decoder's tensors, under the names and in the layouts that llama.cpp looks for."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import gguf
import torch
from gguf import MODEL_TENSOR

from compress.checkpoint.reader import ModelReader
from compress.exporters.experts import ExpertStack, stacks_of
from compress.exporters.gguf.architecture import ARCHITECTURES, Architecture
from compress.exporters.gguf.layouts import STACKS, Piece, pieces_of
from compress.exporters.gguf.positions import rope_factors
from compress.exporters.gguf.tensors import Tensor
from compress.formats import Format, TensorSpec


class DecoderTensors:
    """Most names come from the `gguf` package's map, and all else from the description."""

    def __init__(
        self, architecture: Architecture, reader: ModelReader, packed: Mapping[str, Format]
    ) -> None:
        self._architecture, self._reader, self._packed = architecture, reader, packed
        self._spec = spec = architecture.spec
        self._body = spec.embedding.rpartition(".")[0]
        self._map = gguf.get_tensor_name_map(ARCHITECTURES[architecture.name], len(spec.blocks))
        self._offsets = {f"{norm.module}.{norm.parameter}": norm.offset for norm in spec.norms}
        self._pieces = pieces_of(architecture)
        self._stacks: dict[str, list[ExpertStack]] = {}
        for module in (experts.module for experts in spec.mixtures):
            for stack in stacks_of(module, architecture.model.get_submodule(module)):
                self._stacks.setdefault(stack.parameter, []).append(stack)

    def __iter__(self) -> Iterator[Tensor]:
        spec, names = self._spec, self._reader.names
        for kind, factors in rope_factors(self._architecture).items():
            yield Tensor.exact(f"{gguf.TENSOR_NAMES[kind]}.weight", factors)
        for name in names:
            if name in self._stacks:
                yield from map(self._stack, self._stacks[name])
            elif name.startswith((f"{self._body}.", f"{spec.head}.")):
                for piece in self._pieces.get(name) or [self._whole(name)]:
                    yield self._tensor(name, piece)
        if self._architecture.family.needs_head and f"{spec.head}.weight" not in names:
            yield self._tensor(f"{spec.embedding}.weight", Piece(MODEL_TENSOR.OUTPUT))

    def _whole(self, source: str) -> Piece:
        """The piece of a tensor that only changes its name."""
        module, _, suffix = source.rpartition(".")
        if module == self._spec.head:
            return Piece(MODEL_TENSOR.OUTPUT, f".{suffix}")
        # The map knows Nemotron's blocks only by their names on disk.
        names = (module.replace(self._body, body, 1) for body in ("model", "backbone"))
        kinds = (kind for kind in map(self._map.get_type, names) if kind is not None)
        kind = next(kinds, None) if suffix in ("weight", "bias") else None
        return Piece(kind or self._architecture.refuse(f"tensor {source}"), f".{suffix}")

    def _tensor(self, source: str, piece: Piece) -> Tensor:
        reader, module = self._reader, source.removesuffix(".weight")
        name, stored = _name(piece.kind, source) + piece.suffix, reader.spec(source)
        if module in self._packed:
            tensor = Tensor.packed(name, self._packed[module], lambda: [reader.weight(module)])
            tensor = tensor if piece.rows is None else tensor.with_rows(piece.rows)
            return (
                tensor if piece.column_runs is None else tensor.with_column_runs(piece.column_runs)
            )

        def read() -> torch.Tensor:
            values = reader.tensor(source)
            return piece.of(values.float() + self._offsets.get(source, 0) if is_exact else values)

        # llama.cpp takes only FP32 for all but the weights of its large matmuls.
        is_exact = len(stored.shape) != 2 or piece.is_exact
        shape = piece.of(torch.empty(stored.shape, device="meta")).shape
        return Tensor.plain(
            name, TensorSpec(tuple(shape), torch.float32 if is_exact else stored.dtype), read
        )

    def _stack(self, stack: ExpertStack) -> Tensor:
        reader, name = self._reader, f"{_name(STACKS[stack.role], stack.module)}.weight"
        count = stack.shape[0]
        if format := stack.format(self._packed):
            weights = partial(map, partial(stack.weight, reader), range(count))
            return Tensor.packed(name, format, weights, stack=count)
        spec = TensorSpec(stack.shape, reader.spec(stack.parameter).dtype)
        return Tensor.plain(name, spec, partial(stack.dense, reader))


def _name(kind: MODEL_TENSOR, source: str) -> str:
    """The name for a tensor of this kind, in the block to which `source` belongs, if any."""
    block = re.search(r"\.layers\.(\d+)\.", source)
    return str(gguf.TENSOR_NAMES[kind].format(bid=block and block[1]))
