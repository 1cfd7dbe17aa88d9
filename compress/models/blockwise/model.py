"""A model whose weights are in memory only a part at a time."""

import copy
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn

from compress.errors import CompressError
from compress.formats import Dense, Format, Tensors, Weight
from compress.models.modules.experts import SplitExperts, can_split, split_experts
from compress.models.modules.matrices import packed_like, to_matrix
from compress.models.modules.packed import PackedEmbedding, PackedModule
from compress.models.source.model import Source
from compress.models.source.skeleton import stored_names
from compress.models.trace.block_call import Recorder
from compress.models.trace.structure import find_structure, matrix_of, projections

CPU = torch.device("cpu")


class BlockwiseModel:
    """A skeleton into which a source's parts are loaded, and from which they are freed again.

    A part is a block, by its name, or None for all that lies outside the blocks.

    Attributes:
        module: The skeleton. Its experts are split into projections like any other.
        structure: The names of its blocks, embedding and head.
        shapes: The shape of every projection in the blocks.
        fused: The experts modules as they were before they were split, by name.
        checks_values: Whether reading a parameter that holds NaN or infinity is an error.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.checks_values = True
        self.device = CPU
        self.dtype = torch.float32
        self.module = source.skeleton()
        self.structure = find_structure(self.module)
        self._source_shapes = {name: t.shape for name, t in self.module.state_dict().items()}
        self._parameter_names = {name for name, _ in self.module.named_parameters()}
        self._source_names = self.by_part(stored_names(self.module))
        self.fused = {
            name: module
            for block in self.structure.blocks
            for name, module in self.module.get_submodule(block).named_modules(prefix=block)
            if can_split(module)
        }
        for name in self.fused:
            split_experts(self.module, name)
        self.shapes = {
            name: matrix_of(module).shape
            for block in self.structure.blocks
            for name, module in projections(self.module.get_submodule(block), f"{block}.")
        }

    def reading(self, source: Source) -> "BlockwiseModel":
        """Returns a model that reads another source: this one, if the skeleton is the same."""
        if source.model is not self.source.model:
            return BlockwiseModel(source)
        self.source = source
        return self

    def move_to(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Self:
        """Sets where, and in which dtype, parts are loaded."""
        self.device = device
        self.dtype = dtype
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        return self

    @contextmanager
    def working_on(
        self, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> Iterator[Self]:
        """Lends the model to one pass. Afterwards it is an empty skeleton again, for the next."""
        modules = {*self.module.modules(), *self.fused.values()}
        states = {module: _copied_state(module) for module in modules}
        before = self.device, self.dtype
        try:
            yield self.move_to(device, dtype)
        finally:
            for module, state in states.items():
                vars(module).clear()
                vars(module).update(state)
            self.device, self.dtype = before

    def recorder(self) -> Recorder:
        """Runs the model without its blocks, to learn what they, or the head, are called with."""
        return Recorder(self.module, self.structure.blocks)

    def fuse_experts_without(self, packed: Collection[str]) -> None:
        """Puts back the experts of which no matrix is among those to be packed."""
        for name in self.fused.keys() - {name.rsplit(".", 2)[0] for name in packed}:
            self.module.set_submodule(name, self.fused[name])

    def by_part(self, names: Iterable[str]) -> dict[str | None, list[str]]:
        """Sorts the names of tensors by the part that they belong to."""
        parts: dict[str | None, list[str]] = {part: [] for part in (None, *self.structure.blocks)}
        depths = {block.count(".") + 1 for block in self.structure.blocks}
        for name in names:
            starts = (".".join(name.split(".")[:depth]) for depth in depths)
            parts[next((start for start in starts if start in parts), None)].append(name)
        return parts

    def source_names(self, part: str | None) -> list[str]:
        """The names of a part's tensors with experts fused, as a checkpoint has them."""
        return self._source_names[part]

    def dtype_of(self, name: str) -> torch.dtype:
        """The dtype that a tensor has in the source."""
        dtypes = self.source.weights.dtypes
        if name not in dtypes:  # It is one expert's weight.
            name = f"{name.rsplit('.', 3)[0]}.down_proj"
        return dtypes[name]

    def read(self, part: str | None) -> Tensors:
        """Reads a part's tensors from the source, in their own dtypes, under `module`'s names."""
        tensors = self.source.weights.read(self._source_names[part])
        for name, tensor in list(tensors.items()):
            self._check(name, tensor)
            owner, _, leaf = name.rpartition(".")
            experts = self.module.get_submodule(owner)
            if isinstance(experts, SplitExperts) and (side := experts.side_of(leaf)):
                tensors |= {f"{owner}.{key}": t for key, t in experts.unstack(side, tensor).items()}
                tensors[name] = tensor.new_empty(0)
        return tensors

    def matrix_in(self, tensors: Tensors, name: str) -> torch.Tensor:
        """A module's weight among tensors that were read, as [outputs, inputs]."""
        return to_matrix(self.module.get_submodule(name), tensors[f"{name}.weight"])

    def _check(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.shape != self._source_shapes[name]:
            raise CompressError(
                f"{name} has the shape {list(tensor.shape)}, where the config gives "
                f"{list(self._source_shapes[name])}: use the config.json of these weights"
            )
        if self.checks_values and name in self._parameter_names and not _is_finite(tensor):
            raise CompressError(f"{name} holds NaN or infinity: mend or replace the source")

    def load(self, tensors: Tensors) -> None:
        """Loads tensors, and those that are tied to them, except for the head."""
        tied = {
            name: tensors[first]
            for name, first in self.module.all_tied_weights_keys.items()
            if first in tensors and name != f"{self.structure.head}.weight"
        }
        for name, tensor in (tied | tensors).items():
            owner, _, leaf = name.rpartition(".")
            module = self.module.get_submodule(owner)
            value = tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
            if isinstance(getattr(module, leaf), nn.Parameter):
                value = nn.Parameter(value, requires_grad=False)
            setattr(module, leaf, value)

    def load_outside(self, tensors: Tensors) -> None:
        """Loads what lies outside the blocks, except for the head's weight."""
        structure = self.structure
        ends = {f"{structure.embedding}.weight", f"{structure.head}.weight"}
        self.load({name: tensor for name, tensor in tensors.items() if name not in ends})
        if structure.embedding:
            self.load_embedding(Dense.holding(tensors[f"{structure.embedding}.weight"]))

    def load_embedding(self, weight: Weight) -> PackedEmbedding:
        """Rows are widened as they are looked up, as the whole table in FP32 can be gigabytes."""
        embedding = PackedEmbedding(weight.format, self.dtype, self.structure.embedding_gain)
        embedding.hold(weight, self.device).to(self.device)
        self.module.set_submodule(str(self.structure.embedding), embedding)
        for name in self.structure.twins:
            twin = PackedEmbedding(weight.format, self.dtype, embedding.gain, embedding)
            self.module.set_submodule(name, twin.to(self.device))
        return embedding

    def install(self, name: str, weight: Weight) -> None:
        """Replaces a projection by its compressed form."""
        self._replace(name, weight.format, None).hold(weight, self.device).to(self.device)

    def tie_head(self, embedding: PackedEmbedding) -> None:
        """Makes the head multiply by a packed embedding."""
        self._replace(str(self.structure.head), embedding.format, embedding).to(self.device)

    def _replace(self, name: str, format: Format, tied_to: PackedModule | None) -> PackedModule:
        dense = self.module.get_submodule(name)
        packed = packed_like(dense, format, self.dtype, tied_to)
        dense._parameters.clear()  # The module itself is kept for the next pass.
        self.module.set_submodule(name, packed)
        return packed

    def unload(self, block: str) -> None:
        """Gives back a dense block's memory. It can be loaded again."""
        for module in self.module.get_submodule(block).modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, nn.Parameter(parameter.to("meta"), requires_grad=False))

    def free(self, name: str) -> None:
        """Gives back all memory of a block or the embedding, for the rest of this pass.

        A block's modules stay, because the model may ask what it is made of.
        """
        module = self.module.get_submodule(name)
        if isinstance(module, PackedEmbedding):
            self.module.set_submodule(name, nn.Identity())
            return
        for child in list(module.modules()):
            child._parameters.clear()
            child._buffers.clear()
            for kernel in vars(child).keys() & {"_kernel", "_grouped"}:
                setattr(child, kernel, None)


def _copied_state(module: nn.Module) -> dict[str, Any]:
    """A module keeps its parameters, children and hooks in dicts, which a pass changes in place."""
    return {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(module).items()}


def _is_finite(tensor: torch.Tensor) -> bool:
    return not tensor.numel() or all(bool(extreme.isfinite()) for extreme in tensor.aminmax())
