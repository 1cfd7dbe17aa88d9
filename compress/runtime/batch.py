"""Sequences, the ragged batches that are made of them, and the backends that step those."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from compress.runtime.media import Embedded

MOST_MARKS = 3


@dataclass(eq=False)
class Sequence:
    """A text, and what the model's layers remember of it."""

    tokens: list[int]
    layers: list[Any]  # Each is a LayerState of the kind that its backend makes.
    length: int = 0  # The tokens that the layers have read.
    position_shift: int = 0  # A token's position, less the tokens that are stored before it.
    rope_length: int = 0  # The length of text that a RoPE which depends on it scales for.
    marks: list[int] = field(default_factory=list)  # Lengths that all layers can return to.
    # A native step calls it with its first token's index, and the head's inputs for every token.
    on_hidden: Callable[[int, torch.Tensor], None] | None = None

    @property
    def position(self) -> int:
        """The position of the next token to be read."""
        return int(self.layers[0].length) + self.position_shift

    def expect(self, tokens: int) -> None:
        for layer in self.layers:
            layer.expect(tokens)

    def reserve(self, tokens: int, guesses: int = 0) -> None:
        for layer in self.layers:
            layer.reserve(tokens, guesses)

    def advance(self, tokens: int) -> None:
        for layer in self.layers:
            layer.advance(tokens)
        self.length += tokens

    def mark(self) -> None:
        """The first mark stays, since it is the likeliest to be shared, as a system prompt is."""
        self.marks = self.marks[:1] + self.marks[1:][2 - MOST_MARKS :]
        for layer in self.layers:
            layer.mark(self.marks)
        self.marks.append(self.length)

    def nearest(self, length: int) -> int:
        """The most tokens, up to `length`, that it can be rewound to."""
        back = self.length - length
        if all(layer.can_return_to(layer.length - back) for layer in self.layers):
            return length
        return max((mark for mark in self.marks if mark <= length), default=0)

    def rewind(self, length: int) -> None:
        """Makes the layers forget all but the first `length` tokens."""
        if length < self.length:
            for layer in self.layers:
                layer.drop(self.length - length if length else layer.length)
            self.length = length
            self.marks = [mark for mark in self.marks if mark <= length]


class Entry(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    tokens: list[int]  # The new tokens, which follow those that it has read.
    logits: int = 1  # The number of last tokens whose logits are wanted.
    guesses: int = 0  # The number of last tokens that may be taken back.
    embedded: Embedded | None = None  # What stands for the tokens, if not their own embeddings.

    @property
    def is_image(self) -> bool:
        marks = self.embedded and self.embedded.is_image
        return marks is not None and bool(marks[0])

    def part(self, start: int, stop: int) -> "Entry":
        def among(last: int) -> int:
            return max(0, stop - max(start, len(self.tokens) - last))

        embedded = self.embedded and self.embedded.part(slice(start, stop))
        tokens = self.tokens[start:stop]
        return Entry(self.sequence, tokens, among(self.logits), among(self.guesses), embedded)


# Entries may have any numbers of tokens, so there is no padding and no mask.
Batch = list[Entry]
Step = Callable[[Batch], torch.Tensor]


class Backend(ABC):
    """Runs one model. Threads may share it, as long as each steps its own sequences."""

    # The most tokens of prompts in a scheduled step, so that decoding sequences don't wait long.
    # With None, a prompt has to be read whole.
    prompt_tokens: int | None = None
    reuses_prefixes = True  # Whether a prompt may start from the states of an earlier one.
    has_exact_prefixes = True  # Whether such a prompt gets the same logits as a fresh one.
    can_rewind = True  # Whether a sequence can forget guessed tokens.
    needs_marks = False  # Whether it can go further back only to its marks.

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    @abstractmethod
    def new_sequences(self, prompts: list[list[int]]) -> list[Sequence]:
        """Sequences that have read nothing. Those of one call belong in one `Request`."""

    @abstractmethod
    def step(self, batch: Batch) -> torch.Tensor:
        """Reads each entry's tokens, and returns the wanted logits as FP32 [rows, vocabulary]."""


def split_step(
    batch: Batch, is_fast: Callable[[Entry], bool], fast: Step, other: Callable[[Entry], Any]
) -> torch.Tensor:
    """Steps some entries together and the others one by one, with the logits in batch order."""
    chosen = [is_fast(entry) for entry in batch]
    together = [entry for entry, is_chosen in zip(batch, chosen, strict=True) if is_chosen]
    if len(together) == len(batch):
        return fast(batch)
    parts = iter(fast(together).split([entry.logits for entry in together]) if together else ())
    pairs = zip(batch, chosen, strict=True)
    return torch.cat([next(parts) if is_chosen else other(entry) for entry, is_chosen in pairs])


def chunks(batch: Batch, size: int) -> Iterator[Batch]:
    """The same tokens in the same order, as batches of `size` tokens or one whole image."""
    chunk: Batch = []
    room = size
    for entry in batch:
        start, count = 0, len(entry.tokens)
        while start < count:
            stop = _end_of_part(entry, start, room)
            chunk.append(entry if stop - start == count else entry.part(start, stop))
            room -= stop - start
            start = stop
            if room <= 0 or stop < count:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


def _end_of_part(entry: Entry, start: int, room: int) -> int:
    stop = len(entry.tokens)
    if entry.embedded and (marks := entry.embedded.is_image) is not None:
        changes = (marks[start:] != marks[start]).nonzero()
        stop = start + int(changes[0]) if len(changes) else stop
        if marks[start]:
            return stop
    return min(stop, start + room)
