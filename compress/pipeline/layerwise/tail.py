"""Skipping all of an attention or an MLP but its last projection, whose inputs are known."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from compress.models.blockwise.activations import Activations
from compress.models.trace.block_call import patched


class Tail:
    """The last projection of one of a block's children.

    The first batch runs in full, and shows whether the child returns just that projection's output.
    """

    def __init__(self, block: nn.Module, name: str, inputs: Activations) -> None:
        self._child = block.get_submodule(name.partition(".")[0])
        self._projection = block.get_submodule(name)
        self._inputs = inputs
        self._stands_for_child = False
        self._rest: tuple[None, ...] | None = None  # What follows the output, if it is a tuple.

    @contextmanager
    def shortcut(self, batch: int) -> Iterator[None]:
        """Has the child skip to the projection for this batch, if that is known to be the same."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            output = self._projection(self._inputs[batch])
            return output if self._rest is None else (output, *self._rest)

        shortcuts = {self._child: forward} if self._stands_for_child else {}
        with patched(shortcuts) if batch else self._comparing():
            yield

    @contextmanager
    def _comparing(self) -> Iterator[None]:
        given: list[torch.Tensor] = []

        def note(_: nn.Module, args: Any, output: torch.Tensor) -> None:
            given[:] = output, output.clone()

        def compare(_: nn.Module, args: Any, output: Any) -> None:
            first, *rest = output if type(output) is tuple else (output,)
            is_unchanged = bool(given) and first is given[0] and first.equal(given[1])
            self._stands_for_child = is_unchanged and all(item is None for item in rest)
            self._rest = None if first is output else tuple(rest)

        with (
            self._projection.register_forward_hook(note),
            self._child.register_forward_hook(compare),
        ):
            yield
