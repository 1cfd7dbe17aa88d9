"""Notices what a native step would skip: hooks, patches and edits, made before or after loading."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules import module as torch_module
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from compress.arch import Unsupported
from compress.kv.forward import QuantizedForward
from compress.runtime.flash_svd import Streamed

# The packages whose code a stock model runs, or is decorated with.
STOCK = {"torch", "transformers", "compress", "kernels", "huggingface_hub", "accelerate"}
STOCK |= {"safetensors"}
STOCK |= {"builtins", "math", "typing", "collections", "contextlib", "dataclasses", "functools"}
FUNCTIONALS = ("linear", "embedding", "silu", "gelu", "softmax", "scaled_dot_product_attention")


def check_unpatched(model: PreTrainedModel) -> None:
    """Raises `Unsupported` if calling the model would run any code but its family's own."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise Unsupported("there are global module hooks")
    skipped = set(_skipped_modules(model))
    for name, module in model.named_modules():
        if module in skipped and (reason := _disturbance(module)):
            raise Unsupported(f"{name or 'the model'} {reason}")
    for name, function in _code(model, set(map(type, skipped))):
        if not _is_stock(function):
            raise Unsupported(f"{name} is patched")


class Fingerprint:
    """Compares unequal after any change to what a backend has copied from a model, or points to."""

    def __init__(self, model: PreTrainedModel) -> None:
        # These are compared by identity, which is quick, and are held so that none is reused.
        self._objects: list[Any] = [vars(model).get("forward"), model.training]
        self._objects += torch_module._global_forward_hooks.values()
        self._objects += torch_module._global_forward_pre_hooks.values()
        settings = (vars(model.config) | vars(model.config.get_text_config())).items()
        self._values: list[Any] = [repr(v) for name, v in settings if name != "quantization_config"]
        vectors: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        modules = _skipped_modules(model)
        for module in modules:
            if module is not model:  # Qwen's wrappers note the positions of each call.
                self._objects += (x for name, x in vars(module).items() if name != "rope_deltas")
            if module._forward_hooks or module._forward_pre_hooks:
                self._values += (*module._forward_hooks, *module._forward_pre_hooks)
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is None or not tensor.is_floating_point() or not tensor.numel():
                    continue
                self._values += (tensor.data_ptr(), tensor.dtype, tensor.shape)
                # A backend has copies of these, and of a few matrices too large to compare.
                if (tensor.ndim <= 1 or isinstance(module, nn.Conv1d)) and not tensor.is_meta:
                    vectors[tensor.device].append(tensor.flatten())
                elif not tensor.is_inference():
                    self._values.append(tensor._version)
        classes = dict.fromkeys(map(type, modules))
        self._objects += (*modules[1:], *map(type, modules))
        self._objects += (function for _, function in _code(model, classes))
        with torch.no_grad():
            self._values += (torch.cat(v).float().cpu().numpy().tobytes() for v in vectors.values())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Fingerprint)
            and len(self._objects) == len(other._objects)
            and all(map(is_, self._objects, other._objects))
            and self._values == other._values
        )


def _skipped_modules(model: PreTrainedModel) -> list[Any]:
    """All but the towers of a vision-language model, which are still called."""
    decoder, modules = model.get_decoder(), [model]
    for module in modules:  # Twice as quick as `modules()`.
        children = [child for child in module._modules.values() if child is not None]
        modules += [decoder] if module is not model and decoder in children else children
    return modules


def _disturbance(module: nn.Module) -> str | None:
    if _package(type(module).__module__) not in STOCK:
        return f"is a {type(module).__module__}.{type(module).__name__}"
    forward = vars(module).get("forward")
    while isinstance(forward, QuantizedForward | Streamed):  # These give the same results.
        forward = forward.replaced
    if forward is not None:
        return "has its forward replaced, as offloading does"
    if module.training:
        return "is in training mode"
    if any(callable(x) and hasattr(type(module), name) for name, x in _overrides(module)):
        return "has a method replaced"
    # transformers leaves idle hooks behind once hidden states have been asked for.
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    if any(_package(getattr(hook, "__module__", "")) != "transformers" for hook in hooks):
        return "has hooks"
    return None


def _overrides(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """A model's own methods, such as `generate`, are no part of a forward pass."""
    if not isinstance(module, PreTrainedModel):
        yield from ((name, x) for name, x in vars(module).items() if name != "forward")


def _code(model: PreTrainedModel, classes: Any) -> Iterator[tuple[str, Any]]:
    """The functions that a forward pass may call, by name."""
    yield from ((f"functional.{name}", getattr(functional, name)) for name in FUNCTIONALS)
    if (attention := model.config._attn_implementation) in ALL_ATTENTION_FUNCTIONS:
        yield f"the attention function {attention}", ALL_ATTENTION_FUNCTIONS[attention]
    files = {}
    for cls in classes:
        yield f"{cls.__name__}.forward", cls.forward
        yield f"{cls.__name__}.__call__", cls.__call__
        if cls.__module__.startswith("transformers.models."):
            files[cls.__module__] = sys.modules[cls.__module__]
            yield from (
                (f"{cls.__name__}.{name}", x) for name, x in vars(cls).items() if callable(x)
            )
    for file in files.values():
        functions = vars(file).items()
        yield from ((name, x) for name, x in functions if callable(x) and not isinstance(x, type))


def _is_stock(function: Any) -> bool:
    """Goes by where the code is, since `functools.wraps` copies the names of what it wraps."""
    if isinstance(function, partial):
        return _is_stock(function.func)
    if hasattr(function, "__globals__"):
        return _package(function.__globals__.get("__name__", "")) in STOCK
    return callable(function) and _package(type(function).__module__) in STOCK


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
