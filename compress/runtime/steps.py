"""Where the lean loop gets each next token's logits: from one step, or from checking a draft."""

from collections import deque
from collections.abc import Iterator
from itertools import count

import numpy as np
import torch

from compress.runtime.engine import Engine
from compress.runtime.memory import Memory
from compress.runtime.packed_memory import PackedMemory

ROTATIONS_AHEAD = 64
LONGEST_DRAFT = 5  # With the token before it, that fills a register tile of the products.
# A draft ends where the drafter's own chance of being right so far falls below this.
LEAST_CONFIDENCE = 0.3


class Steps:
    """Call it with each sequence's next token."""

    def __init__(
        self,
        engine: Engine,
        memory: Memory | PackedMemory,
        last: torch.Tensor,
        visible: np.ndarray | None = None,
    ) -> None:
        """`last` [sequences, 1] has the positions of the last tokens in the memory."""
        self._engine, self._memory, self._visible = engine, memory, visible
        self._rotations = _rotations_after(engine, last)

    def __call__(self, tokens: np.ndarray) -> torch.Tensor:
        if self._visible is not None:
            self._visible = np.hstack([self._visible, np.ones((len(tokens), 1), bool)])
        rotations = next(self._rotations)
        return self._engine.step(tokens[:, None], rotations, self._visible, self._memory)


def _rotations_after(engine: Engine, last: torch.Tensor) -> Iterator[np.ndarray]:
    """Not a method: a cycle through its `self` would keep the cache until a collection."""
    for start in count(1, ROTATIONS_AHEAD):
        table = engine.rotations(last + torch.arange(start, start + ROTATIONS_AHEAD, device="cpu"))
        yield from (table[:, :, step : step + 1] for step in range(ROTATIONS_AHEAD))


class DraftedSteps:
    """The same logits for one sequence, several for each reading of the weights.

    A drafter guesses the tokens to come, and the model runs on all of them at once. Those logits
    are handed out for as long as the loop chooses what was guessed. So the loop makes the same
    choices as without a draft, also when it samples.
    """

    def __init__(self, engine: Engine, memory: Memory, drafter: Engine, prompt: list[int]) -> None:
        self._engine, self._memory, self._text = engine, memory, list(prompt)
        self._drafter, self._draft_memory = drafter, Memory(drafter, 1, drafter.dtype)
        self._ahead: deque[tuple[int, torch.Tensor]] = deque()  # A guess, and what follows it.

    def __call__(self, tokens: np.ndarray) -> torch.Tensor:
        self._text.append(token := int(tokens[0]))
        if not (self._ahead and self._ahead[0][0] == token):
            guessed = [token, *self._guesses()]
            logits = _step(self._engine, self._memory, guessed, kept=len(guessed))
            self._memory.length -= len(guessed)
            self._ahead = deque(zip(guessed, logits.split(1, dim=1), strict=True))
        self._memory.length += 1
        return self._ahead.popleft()[1]

    def _guesses(self) -> list[int]:
        memory, guesses, confidence = self._draft_memory, list[int](), 1.0
        # All that the drafter saw before the newest token was right.
        memory.length = min(memory.length, len(self._text) - 1)
        unseen = self._text[memory.length :]
        while len(guesses) < LONGEST_DRAFT and confidence >= LEAST_CONFIDENCE:
            chance, token = _step(self._drafter, memory, unseen).flatten().softmax(0).max(0)
            unseen, confidence = [int(token)], confidence * float(chance)
            guesses += unseen
        return guesses


def _step(engine: Engine, memory: Memory, tokens: list[int], kept: int = 1) -> torch.Tensor:
    positions = torch.arange(memory.length, memory.length + len(tokens), device="cpu")
    return engine.step(np.array([tokens]), engine.rotations(positions[None]), None, memory, kept)
