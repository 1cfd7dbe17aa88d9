"""The weights of a model in memory, which may be compiled, packed or wrapped by PEFT."""

import copy
import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from compress.errors import CompressError
from compress.formats import Tensors
from compress.models.modules.experts import SplitExperts
from compress.models.modules.matrices import from_matrix
from compress.models.modules.packed import PackedModule
from compress.models.source.weights import Weights


def unwrap_model(live: Any) -> PreTrainedModel:
    """The transformers model inside the wrappers of `torch.compile` and PEFT."""
    while hasattr(live, "_orig_mod") or hasattr(live, "get_base_model"):
        if getattr(getattr(live, "active_peft_config", None), "is_prompt_learning", False):
            raise CompressError("a learned prompt cannot be merged: compress the base model")
        live = live._orig_mod if hasattr(live, "_orig_mod") else live.get_base_model()
    if not isinstance(live, PreTrainedModel):
        raise CompressError(f"{type(live).__name__} is not a transformers model: give one that is")
    return live


class LiveWeights(Weights):
    """Reads a model in memory as it stands, and leaves it unchanged.

    Packed weights are decoded and PEFT adapters are merged, one module at a time and in copies.
    """

    def __init__(self, live: nn.Module, skeleton: nn.Module) -> None:
        """`skeleton` is the same model in its dense form, which gives the tensors their names."""
        self._live, self._skeleton = live, skeleton
        self.unused = {}
        self.dtypes = {}
        for name in skeleton.state_dict():
            owner, _, leaf = name.rpartition(".")
            tensor = getattr(_innermost(self._find(owner)), leaf, None)
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.dtypes[name] = tensor.dtype

    def _find(self, name: str) -> Any:
        module: Any = self._live
        for part in filter(None, name.split(".")):
            module = getattr(_innermost(module), part, None)
        return module

    def read(self, names: Iterable[str]) -> Tensors:
        dense: dict[str, nn.Module] = {}
        tensors = {}
        for name in names:
            owner, _, leaf = name.rpartition(".")
            if owner not in dense:
                dense[owner] = self._dense(self._find(owner), owner)
            tensors[name] = getattr(dense[owner], leaf).detach().cpu()
        return tensors

    def _dense(self, module: Any, name: str) -> nn.Module:
        """The module's tensors in dense form, with its adapters merged."""
        module = getattr(module, "_orig_mod", module)
        if hasattr(module, "original_module"):
            return self._dense(_chosen_copy(module), name)
        if not hasattr(module, "base_layer"):
            return self._decoded(module, name)
        return _merged(module, self._dense(module.base_layer, name))

    def _decoded(self, module: nn.Module, name: str) -> nn.Module:
        """The tensors of a module without adapters, in the skeleton's form of that module."""
        if not isinstance(module, PackedModule | SplitExperts):
            return module
        dense = self._skeleton.get_submodule(name)
        tensors: Tensors = dict(module.named_parameters(recurse=False))
        if isinstance(module, SplitExperts):
            for side, fused in module.fused_names.items():
                tensors[fused] = module.restack(list(map(_matrix, getattr(module, side))))
        else:
            matrix = module.dequantize()
            tensors["weight"] = from_matrix(dense, matrix).contiguous()
        return with_tensors(dense, tensors)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in self.dtypes:
            digest.update(self.read([name])[name].reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def with_tensors(module: nn.Module, tensors: Tensors) -> nn.Module:
    """A shallow copy of the module, with these tensors in place of those of the same names."""
    filled = copy.copy(module)
    filled._parameters, filled._buffers = dict(module._parameters), dict(module._buffers)
    for leaf, tensor in tensors.items():
        is_parameter = leaf in filled._parameters
        setattr(filled, leaf, nn.Parameter(tensor.detach(), False) if is_parameter else tensor)
    return filled


def _matrix(module: Any) -> torch.Tensor:
    return module.dequantize() if isinstance(module, PackedModule) else module.weight.detach()


def _merged(adapter: Any, base: nn.Module) -> Any:
    """A copy of the dense module `base`, with the update of one of PEFT's layers merged in."""
    if adapter.merged or adapter.disable_adapters:
        return base
    base = with_tensors(base, {key: t.clone() for key, t in base.named_parameters(recurse=False)})
    adapter = copy.deepcopy(adapter, {id(adapter.base_layer): base})
    if isinstance(base, Conv1D):  # PEFT took its packed form for a Linear.
        for part in adapter.modules():
            if hasattr(part, "fan_in_fan_out"):
                part.fan_in_fan_out = True
    adapter.merge()
    return adapter.base_layer


def _chosen_copy(wrapper: Any) -> Any:
    """What one of PEFT's wrappers for wholly trained modules, or for trained tokens, would run."""
    if hasattr(wrapper, "token_adapter"):
        return wrapper.token_adapter
    saved = [name for name in wrapper.active_adapters if name in wrapper.modules_to_save]
    if saved and not wrapper.disable_adapters:
        return wrapper.modules_to_save[saved[0]]
    return wrapper.original_module


def _innermost(module: Any) -> Any:
    module = getattr(module, "_orig_mod", module)
    if hasattr(module, "original_module"):
        return _innermost(_chosen_copy(module))
    return _innermost(module.base_layer) if hasattr(module, "base_layer") else module
