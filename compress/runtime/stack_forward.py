"""Puts native blocks behind the ordinary `forward` of an encoder, or of its decoder.

The model's own code still embeds, pools and builds the output. For one call, it runs on a shallow
copy whose list of blocks is a single stand-in, so that other threads never see a changed model.
"""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import update_wrapper
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from compress.arch import Unsupported
from compress.arch.encoders import EncoderSpec
from compress.display import log
from compress.runtime.changes import Fingerprint, check_unpatched
from compress.runtime.encoder import NativeBlocks

NEED_MODULES = ("output_attentions", "output_hidden_states", "is_causal")
PROBE_TOLERANCE = 0.05  # Activations are rounded, so that small differences grow.

M = TypeVar("M", bound=nn.Module)
B = TypeVar("B", bound=NativeBlocks)
Arguments = dict[str, Any]


class StackForward(ABC, Generic[B]):
    """The `forward` of a stack of blocks. A call that needs the modules still runs them."""

    def __init__(self, model: PreTrainedModel, spec: EncoderSpec) -> None:
        self._model, self._spec = model, spec
        self._signature = inspect.signature(type(model).forward.__get__(model))
        self._lock = threading.Lock()
        self._fingerprint: Fingerprint | None = None
        self._native: B | str = ""
        update_wrapper(self, type(model).forward.__get__(model))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model, self._spec)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_traced or torch.is_grad_enabled() or model.training:
            return type(model).forward(model, *args, **kwargs)
        given = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        is_valid = len(given) == len(args) + len(kwargs)
        is_served = is_valid and not _needs_modules(given, model.config) and self._serves(given)
        if is_served and not isinstance(blocks := self.native(), str):
            return self._run(blocks, given)
        return type(model).forward(model, *args, **kwargs)

    def native(self) -> B | str:
        """The native blocks for the model as it is now, or else the reason why it has none."""
        with self._lock, torch.no_grad():
            if (fingerprint := Fingerprint(self._model)) != self._fingerprint:
                try:
                    _check_unpatched(self._model, self._spec.blocks)
                    self._native = self._build()
                except Unsupported as reason:
                    log.debug("%s runs eagerly, because %s.", type(self._model).__name__, reason)
                    self._native = str(reason)
                self._fingerprint = fingerprint
            return self._native

    @abstractmethod
    def _serves(self, given: Arguments) -> bool:
        """Whether the native blocks can take a call with these arguments."""

    @abstractmethod
    def _run(self, blocks: B, given: Arguments) -> Any:
        """Makes that call."""

    @abstractmethod
    def _build(self) -> B:
        """Returns native blocks that have been compared with the modules."""

    def _forward_with(self, block: Callable[..., torch.Tensor], given: Arguments) -> Any:
        """Calls the model's own code, with a function in place of all its blocks."""
        stand_in = _StandIn(block, self._spec.has_position_bias)
        twin = _with_blocks(self._model, self._spec.blocks, stand_in)
        return type(self._model).forward(twin, **given)


def has_only_settings(given: Arguments, besides: tuple[str, ...]) -> bool:
    others = (value for name, value in given.items() if name not in besides)
    return all(value is None or isinstance(value, bool | int | str) for value in others)


def check_agrees(found: torch.Tensor, expected: torch.Tensor, spread: float = 0.0) -> None:
    """`spread` is how far the modules' own result moves when their input is nudged."""
    if not (found.float() - expected).norm() <= PROBE_TOLERANCE * expected.float().norm() + spread:
        raise Unsupported("the native step disagrees with the modules")


class _StandIn:
    """Takes the place of the list of blocks, and of its only block."""

    def __init__(self, block: Callable[..., torch.Tensor], gives_tuple: bool) -> None:
        self._block, self._gives_tuple = block, gives_tuple

    def __iter__(self) -> Iterator["_StandIn"]:
        return iter([self])

    def __len__(self) -> int:
        return 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = self._block(*args, **kwargs)
        return (hidden, None, None) if self._gives_tuple else hidden


def _needs_modules(given: Mapping[str, Any], config: PreTrainedConfig) -> bool:
    return any(
        given.get(name) not in (None, False) or getattr(config, name, None) for name in NEED_MODULES
    )


def _with_blocks(module: M, path: str, blocks: object) -> M:
    twin = _shallow_copy(module)
    name, _, rest = path.partition(".")
    children: dict[str, Any] = dict(module._modules)
    children[name] = _with_blocks(children[name], rest, blocks) if rest else blocks
    vars(twin)["_modules"] = children
    return twin


def _shallow_copy(module: M) -> M:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def _check_unpatched(model: PreTrainedModel, path: str) -> None:
    """Only the blocks are skipped, so whatever else has hooks or patches still runs them."""
    skipped = _shallow_copy(model)
    blocks = {path: model.get_submodule(path)}
    vars(skipped).update(_modules=blocks, _forward_hooks={}, _forward_pre_hooks={})
    vars(skipped).pop("forward", None)
    check_unpatched(skipped)
    if any("forward" in vars(model.get_submodule(name)) for name in path.split(".")[:-1]):
        raise Unsupported("the blocks' owner has its forward replaced")
