"""What one layer remembers of one sequence, whatever its kind."""

import copy
import math
from collections.abc import Collection, Iterator
from typing import Any, Self

import torch


class LayerState:
    """By itself, it stands for a layer that remembers nothing."""

    def __init__(self) -> None:
        self.length = 0  # The tokens that it stands for.

    @property
    def native(self) -> Any:
        """The state as the C++ step takes it, once `reserve` has been called."""
        return None

    @property
    def undoable(self) -> float:
        """How many tokens can be added and then dropped without a trace."""
        return math.inf

    def expect(self, tokens: int) -> None:
        """Prepares for this many more tokens, which may come in several steps."""

    def reserve(self, tokens: int, guesses: int = 0) -> None:
        """Makes room for one step's tokens, of which the last `guesses` may be dropped again."""

    def advance(self, tokens: int) -> None:
        """Counts the tokens that a step has written."""
        self.length += tokens

    def mark(self, kept: Collection[int]) -> None:
        """Makes the present a place to return to. Of earlier marks, only those at `kept` stay."""

    def can_return_to(self, length: int) -> bool:
        return True

    def drop(self, tokens: int) -> None:
        """Forgets the last tokens, back to a length that it can return to."""
        self.length -= tokens

    def copy_from(self, other: Self, tokens: int) -> None:
        """Fills this empty state with another's first tokens, to which that can return."""
        self.length = tokens

    def copy(self) -> Self:
        """A state that goes on apart from this one."""
        return copy.deepcopy(self)

    def tensors(self) -> Iterator[torch.Tensor]:
        """All that it holds."""
        yield from ()
