"""Running one block alone, with the arguments that the model would give it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from compress.errors import CompressError, first_line

T = TypeVar("T")
Batch = torch.Tensor | dict[str, torch.Tensor]  # Token ids, or those with an image's inputs.

# What a model's own code raises when it is run in a way that it doesn't expect.
FAILURES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class StopForward(Exception):
    """Ends a forward pass that has given what was wanted of it."""


@contextmanager
def patched(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replaces modules' `forward` for a while. Their hooks still run."""
    before = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, earlier in before.items():
            del module.forward
            if earlier is not None:
                module.forward = earlier


@dataclass(frozen=True)
class Call:
    """A block's arguments, apart from the hidden states."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str | None = None  # Of the hidden states, if they don't come first.
    added: torch.Tensor | None = None  # To its output, as Qwen3-VL adds an image's features.

    def __call__(self, block: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        if self.name is None:
            output = block(hidden, *self.args, **self.kwargs)
        else:
            output = block(**self.kwargs, **{self.name: hidden})
        hidden = output if isinstance(output, torch.Tensor) else output[0]
        return hidden if self.added is None else hidden + self.added


class Recorder:
    """Runs a model with its blocks left out, to learn their inputs.

    Each block gets its own Call, because masks and rotary tables can differ by layer.
    """

    def __init__(self, model: nn.Module, blocks: list[str]) -> None:
        self._model = model
        self._blocks = [model.get_submodule(name) for name in blocks]
        self._seen: list[torch.Tensor] = []

    def __call__(self, ids: Batch) -> tuple[torch.Tensor, list[Call]]:
        """The first block's hidden states, and every block's Call."""
        return self._trying(partial(self._record, ids))

    def input_of(self, name: str, ids: Batch, hidden: torch.Tensor) -> torch.Tensor:
        """What a module after the blocks gets, as [tokens, columns], if they give `hidden`."""
        seen = []

        def take(x: torch.Tensor) -> None:
            seen.append(x.flatten(0, -2))
            raise StopForward

        def run(outputs: int) -> torch.Tensor:
            output = _as_output(hidden, outputs)
            forwards: dict[nn.Module, Callable[..., Any]] = {self._model.get_submodule(name): take}
            forwards |= dict.fromkeys(self._blocks, lambda *args, **kwargs: output)
            with patched(forwards), suppress(StopForward):
                self._model(**_by_name(ids), use_cache=False)
            if seen[-1].shape[0] != _by_name(ids)["input_ids"].numel():
                raise ValueError("its head does not get every token")
            return seen[-1]

        return self._trying(run)

    def logits_of(self, ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """The model's logits, if its blocks give `hidden`."""

        def run(outputs: int) -> torch.Tensor:
            output = _as_output(hidden, outputs)
            with patched(dict.fromkeys(self._blocks, lambda *args, **kwargs: output)):
                logits: torch.Tensor = self._model(input_ids=ids, use_cache=False).logits
            return logits

        return self._trying(run)

    def _trying(self, run: Callable[[int], T]) -> T:
        failures = []
        # Whether the model expects a tensor of a block, or a tuple, shows only by trying.
        for outputs in (0, 2, 3):
            try:
                return run(outputs)
            except torch.OutOfMemoryError:  # It is a RuntimeError, but says nothing of the model.
                raise
            except FAILURES as error:
                failures.append(error)
        raise CompressError(
            f"{type(self._model).__name__} cannot be run one block at a time "
            f"({first_line(failures[0])}): this architecture is not supported"
        ) from failures[0]

    def _record(self, ids: Batch, outputs: int) -> tuple[torch.Tensor, list[Call]]:
        states: list[torch.Tensor] = []
        calls: list[Call] = []
        shared: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def share(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in shared:
                shared[id(tensor)] = tensor, self._one_copy_of(tensor)
            return shared[id(tensor)][1]

        def record(index: int, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            has_changed = bool(states) and not hidden_states.equal(states[-1])
            if index != len(calls) or (has_changed and isinstance(ids, torch.Tensor)):
                raise ValueError("its blocks don't simply follow each other")
            if has_changed:
                calls[-1] = replace(calls[-1], added=hidden_states - states[-1])
            if has_changed or not states:
                states.append(hidden_states.clone())
            calls.append(Call(*tree_map_only(torch.Tensor, share, (args, kwargs))))
            if len(calls) == len(self._blocks):
                raise StopForward
            return _as_output(hidden_states, outputs)

        recorders = {block: partial(record, index) for index, block in enumerate(self._blocks)}
        with patched(recorders), suppress(StopForward):
            self._model(**_by_name(ids), use_cache=False)
        if len(calls) != len(self._blocks):
            raise ValueError("it doesn't call all of its blocks")
        return states[0], calls

    def _one_copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Batches of one shape have equal masks and tables, and so can share them."""
        for seen in self._seen:
            if seen.dtype == tensor.dtype and seen.equal(tensor):
                return seen
        self._seen.append(tensor)
        return tensor


def _by_name(batch: Batch) -> dict[str, torch.Tensor]:
    return batch if isinstance(batch, dict) else {"input_ids": batch}


def _as_output(hidden: torch.Tensor, outputs: int) -> Any:
    return (hidden, *[None] * (outputs - 1)) if outputs else hidden


@contextmanager
def stand_in_weights(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Fills the parameters that aren't loaded with ones that take no memory."""
    absent = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.is_meta
    ]
    one = torch.ones((), device=device)
    for module, name, parameter in absent:
        setattr(module, name, nn.Parameter(one.expand(parameter.shape), requires_grad=False))
    try:
        yield
    finally:
        for module, name, parameter in absent:
            setattr(module, name, parameter)
