"""The compressed model, with a part of it made trainable."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from compress.formats import Dense, Format, KQuant, Tensors, TensorSpec, Weight
from compress.formats.k_quants import BLOCK
from compress.models.modules.convolution import Window
from compress.models.modules.matrices import from_matrix
from compress.models.modules.packed import PackedModule
from compress.models.trace.block_call import patched
from compress.models.trace.structure import matrix_of
from compress.recover.tunable import Bf16Head, Offset, Tunable


@dataclass(frozen=True)
class Trainable:
    """The matrices and vectors that are being trained, by name."""

    weights: dict[str, Tunable]
    vectors: dict[str, Offset]

    @property
    def parameters(self) -> list[nn.Parameter]:
        offsets = [o for weight in self.weights.values() for o in weight.offsets.values()]
        return [offset.change for offset in (*offsets, *self.vectors.values())]


class _Replacing(nn.Module):
    def __init__(self, offset: Offset) -> None:
        super().__init__()
        self.offset = offset

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return self.offset()


class _Convolving(nn.Module):
    def __init__(self, window: Window, tunable: Tunable) -> None:
        super().__init__()
        self.window = window
        self.tunable = tunable

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.window.convolve(self.tunable, x)


def _stand_in(module: nn.Module, tunable: Tunable) -> nn.Module:
    return _Convolving(Window.of(module), tunable) if isinstance(module, nn.Conv2d) else tunable


class Student:
    """A compressed model to distil into.

    Args:
        model: The loaded checkpoint, in FP32.
        projections: The names of the matrices to train.
        specs: The shapes and dtypes of the checkpoint's tensors.
        qat: Whether integer codes are trained too.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        projections: list[str],
        specs: Mapping[str, TensorSpec],
        qat: bool,
    ) -> None:
        self.model = model.requires_grad_(False)
        modules = dict(model.named_modules())
        self._projections = [name for name in projections if name in modules]
        self._modules = modules
        self._specs = specs
        self._qat = qat

    @contextmanager
    def training(
        self, prefix: str, in_bf16: bool, checkpointed: Sequence[str] = ()
    ) -> Iterator[Trainable]:
        """Makes a part of the model trainable, and afterwards restores it as it was.

        Args:
            prefix: What the names of the trained modules start with.
            in_bf16: Whether matmuls are in BF16 while gradients are on.
            checkpointed: Blocks that keep only their inputs, and run again in the backward pass.
                If there are any, no other large tensor is kept from step to step either.
        """
        model = self.model
        modules = dict(model.named_modules())
        before = {name: modules[name] for name in self._projections if name.startswith(prefix)}
        weights = {
            name: Tunable(self._weight(name, m), m.bias, self._qat, in_bf16, not checkpointed)
            for name, m in before.items()
        }
        vectors = {
            name: Offset.of(name, vector.detach().to(self._specs[name].dtype))
            for name, vector in model.named_parameters()
            if name.startswith(prefix) and name in self._specs and vector.ndim == 1 and len(vector)
            if name.rpartition(".")[0] not in before
        }
        places = {name: name.rpartition(".")[::2] for name in vectors}
        stand_ins = {name: _stand_in(before[name], tunable) for name, tunable in weights.items()}
        head = model.get_output_embeddings()
        if in_bf16 and not prefix and not checkpointed and isinstance(head, nn.Linear):
            name = next(name for name, module in modules.items() if module is head)
            before[name] = head
            stand_ins[name] = weights.get(name) or Bf16Head(head)
        recomputing = {
            block: partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
            for block in map(modules.__getitem__, checkpointed)
        }
        try:
            for name, module in stand_ins.items():
                model.set_submodule(name, module)
            for name, (owner, leaf) in places.items():
                replacing = _Replacing(vectors[name])
                parametrize.register_parametrization(modules[owner], leaf, replacing)
            with patched(recomputing):
                yield Trainable(weights, vectors)
        finally:
            for owner, leaf in places.values():
                parametrize.remove_parametrizations(modules[owner], leaf, leave_parametrized=False)
            for name, module in before.items():
                model.set_submodule(name, module)

    def stored(self, trainable: Trainable) -> Tensors:
        """Returns what training has made so far, under the checkpoint's names."""
        tensors = {name: offset.stored() for name, offset in trainable.vectors.items()}
        for name, tunable in trainable.weights.items():
            if self._specs[f"{name}.weight"].nbytes:
                values = tunable.stored()["values"]
                tensors[f"{name}.weight"] = from_matrix(self._modules[name], values)
            else:
                tensors |= {f"{name}.{key}": tensor for key, tensor in tunable.stored().items()}
        return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}

    def load(self, tensors: Tensors) -> Tensors:
        """Puts tensors from `stored` into the model, and returns those that they replace."""
        by_module: dict[str, Tensors] = {}
        for name, tensor in tensors.items():
            owner, _, key = name.rpartition(".")
            by_module.setdefault(owner, {})[key] = tensor
        before: Tensors = {}
        for owner, changed in by_module.items():
            module = self.model.get_submodule(owner)
            state = module.state_dict()
            for key, tensor in changed.items():
                before[f"{owner}.{key}"] = state[key].to("cpu", tensor.dtype, copy=True)
            moved = {key: tensor.to(state[key].device) for key, tensor in changed.items()}
            module.load_state_dict(dict(state) | moved)
        return before

    def trained_values(self) -> int:
        """Counts the numbers that training changes in the projections."""
        count = 0
        for format in self._formats():
            specs = format.specs()
            count += sum(math.prod(specs[name].shape) for name in format.trainable())
            count += sum(f.size // BLOCK for _, f in format.leaves() if isinstance(f, KQuant))
            if self._qat:
                count += format.size
        return count

    def packed_bytes(self) -> int:
        return sum(format.nbytes for format in self._formats())

    def _formats(self) -> Iterator[Format]:
        for name in self._projections:
            module = self.model.get_submodule(name)
            is_packed = isinstance(module, PackedModule)
            yield module.format if is_packed else self._weight(name, module).format

    def _weight(self, name: str, module: nn.Module) -> Weight:
        if isinstance(module, PackedModule):
            return module.stored()
        return Dense.holding(matrix_of(module).detach().to(self._specs[f"{name}.weight"].dtype))
