"""The ways to guess a text's next tokens: from the text itself, by a small model, or by a head."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import nn

from compress.kernels import Kernel
from compress.models.source.config import longest_prompt
from compress.runtime.batch import Backend, Entry, Sequence
from compress.runtime.media import Embedded
from compress.runtime.native import NativeBackend
from compress.runtime.prefixes import shared_length

LONGEST_KEY, LONGEST_MATCH = 3, 16  # Tokens.
EVEN_ODDS_AT = 3.5  # The length of a match that is taken to go on half of the time.
# What a draft reads of a text is time that the large model doesn't save.
MOST_PROMPT, MOST_BEHIND = 512, 64


class Guess(NamedTuple):
    token: int
    confidence: float  # The drafter's own chance that it is right, if the guesses before it are.


class Drafter(Protocol):
    def __call__(self, tokens: list[int]) -> Iterator[Guess]:
        """Guesses what follows a text, which only grows from call to call. Each is made lazily."""


class PromptLookup:
    """Guesses that the text goes on as it did when it last ended in the same tokens.

    Saxena (2023), https://github.com/apoorvumang/prompt-lookup-decoding.
    """

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # Where each short run of tokens last ended.
        self._indexed = 1

    def __call__(self, tokens: list[int]) -> Iterator[Guess]:
        for end in range(self._indexed, len(tokens)):
            for size in range(1, min(LONGEST_KEY, end) + 1):
                self._ends[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        keys = (tuple(tokens[-size:]) for size in range(LONGEST_KEY, 0, -1))
        end = next(filter(None, map(self._ends.get, keys)), 0)
        earlier, latest = tokens[max(0, end - LONGEST_MATCH) : end], tokens[-LONGEST_MATCH:]
        matched = shared_length(earlier[::-1], latest[::-1])
        for length, token in enumerate(tokens[end : end + LONGEST_MATCH] if end else (), matched):
            yield Guess(token, length / (length + EVEN_ODDS_AT))


@dataclass(frozen=True)
class DraftModel:
    """A small model with the same tokenizer, on any device."""

    backend: Backend

    def drafter(self, target: Backend, sequence: Sequence) -> Drafter:
        sizes = (each.model.config.get_text_config().vocab_size for each in (self.backend, target))
        return _ModelDrafter(self.backend, min(sizes))


class _ModelDrafter:
    """One family's models may pad their vocabularies differently."""

    def __init__(self, backend: Backend, vocabulary: int) -> None:
        self._backend, self._vocabulary = backend, vocabulary
        self._context = longest_prompt(backend.model.config) or 1 << 30
        (self._sequence,) = backend.new_sequences([[]])
        self._start = self._known = 0  # The parts of the text that it has skipped, and reached.

    def __call__(self, tokens: list[int]) -> Iterator[Guess]:
        sequence, most = self._sequence, MOST_BEHIND if self._known else MOST_PROMPT
        is_full = len(tokens) - self._start + LONGEST_MATCH > self._context
        if len(tokens) - self._known > most or is_full:
            sequence.rewind(0)
            self._start = self._known = max(0, len(tokens) - min(most, self._context // 2))
        text = tokens[self._start :]
        shared = shared_length(sequence.tokens, text, self._known - self._start)
        sequence.rewind(min(shared, len(text) - 1))
        new, guesses = text[sequence.length :], 0
        if max(new) >= self._vocabulary:
            return
        sequence.tokens, self._known = text, len(tokens)
        while True:
            logits = self._backend.step([Entry(sequence, new, 1, guesses)])
            yield (guess := _likeliest(logits[0, : self._vocabulary]))
            new, guesses = [guess.token], 1
            sequence.tokens.append(guess.token)


@dataclass(frozen=True)
class DraftHead:
    """A checkpoint's multi-token-prediction head: one block, on the model's last hidden states.

    DeepSeek-AI (2024), https://arxiv.org/abs/2412.19437. Its input at a token is
    projection(embedding_norm(embedding(the next token)), hidden_norm(the hidden state)).
    """

    backend: (
        NativeBackend  # Of a model with that one block, and the large one's embedding and head.
    )
    embedding_norm: nn.Module
    hidden_norm: nn.Module
    projection: Kernel

    def drafter(self, target: Backend, sequence: Sequence) -> Drafter:
        drafter = _HeadDrafter(self)
        sequence.on_hidden = drafter.note
        return drafter

    def inputs(self, hidden: torch.Tensor, next_tokens: list[int]) -> Embedded:
        embedding = self.backend.kernels[self.backend.spec.embedding]
        embedded = embedding.lookup(torch.tensor(next_tokens, device=hidden.device))
        both = torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=1)
        return Embedded(self.projection.multiply(both.detach().to(self.backend.dtype)).float())


class _HeadDrafter:
    def __init__(self, head: DraftHead) -> None:
        self._head = head
        (self._sequence,) = head.backend.new_sequences([[]])
        self._certain = 0  # Of the tokens that its own sequence has read.
        # The model's hidden states that the head has not read, and the position of the first.
        self._hidden, self._first = torch.empty(0), 0

    def note(self, position: int, hidden: torch.Tensor) -> None:
        """Takes the hidden states of the model's tokens from this position on."""
        stop, kept = position + len(hidden), position - self._first
        if 0 < kept <= len(self._hidden):
            hidden = torch.cat([self._hidden[:kept], hidden])
        self._hidden = hidden[-MOST_PROMPT:]
        self._first = stop - len(self._hidden)

    def __call__(self, tokens: list[int]) -> Iterator[Guess]:
        sequence, new = self._sequence, tokens[self._first + 1 :]
        if not 0 < len(new) <= len(self._hidden):
            return
        sequence.rewind(self._certain)
        hidden, guesses = self._hidden[: len(new)], 0
        self._hidden, self._first = hidden[:0], len(tokens) - 1
        self._certain += len(new)
        outputs: list[torch.Tensor] = []
        sequence.on_hidden = lambda _, states: outputs.append(states)
        while True:
            entry = Entry(sequence, new, 1, guesses, self._head.inputs(hidden, new))
            yield (guess := _likeliest(self._head.backend.step([entry])[0]))
            hidden, new, guesses = outputs[-1][-1:], [guess.token], 1


def _likeliest(logits: torch.Tensor) -> Guess:
    chance, token = logits.softmax(0).max(0)
    return Guess(int(token), float(chance))
