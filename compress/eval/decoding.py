"""Scoring through a quantized KV cache. One forward pass would never read it."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from compress.eval.records import CacheScore, Retrieval
from compress.kv import QuantizedKVCache
from compress.models.source.config import context_length

DECODED = 63  # The last predictions of a window, each of them by one step.
BATCH_TOKENS = 8192

DEPTHS, TRIALS = (0.1, 0.5, 0.9), 4
THINGS = ("red door", "blue gate", "green box", "black safe", "white car", "old tower")
FACT = "\nThe secret number of the {} is"
ROOM_FOR_QUESTIONS = 256
OWN_TOKENS = 64  # Of a shared text, those that each trial reads itself, for a policy to look at.

Exchange = tuple[list[int], list[int]]  # A prompt, and the answer that is wanted.
Reader = Callable[["Haystack"], QuantizedKVCache]


def decoded_count(window: int) -> int:
    return min(DECODED, window // 2)


class Decoding:
    """Runs a model token by token, so that its predictions depend on its KV cache."""

    def __init__(self, model: PreTrainedModel, new_cache: Callable[[], QuantizedKVCache]) -> None:
        self._model = model
        self._new_cache = new_cache
        self._spec = ""
        self.bits = 0.0

    def logits(self, windows: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yields the logits of each window's last few predictions."""
        length = windows.shape[1]
        start = length - 1 - decoded_count(length)
        for batch in windows.split(max(1, BATCH_TOKENS // length)):
            cache = self._new_cache()
            if start:
                self._run(batch[:, :start], cache)
            steps = [self._run(batch[:, at : at + 1], cache) for at in range(start, length - 1)]
            values = len(batch) * (length - 1) * cache.factory.values_per_token
            self._spec = str(cache.factory.spec)
            self.bits = self.bits or 8 * cache.nbytes / values
            yield from torch.cat(steps, dim=1)

    def score(self, windows: torch.Tensor, tokenizer: PreTrainedTokenizerBase) -> CacheScore:
        """Tests retrieval of facts hidden in the windows. `logits` must have run first."""
        longest = (context_length(self._model.config) or 1 << 30) - ROOM_FOR_QUESTIONS
        lengths = sorted({min(factor * windows.shape[1], longest) for factor in (1, 2)})
        text = windows.flatten().tolist()
        rows = []
        for length, depth in product(filter(lambda length: length > 0, lengths), DEPTHS):
            depths = depth, (depth + 0.3) % 1
            texts = (Haystack.of(text, length, depths, seed, tokenizer) for seed in range(TRIALS))
            trials = [haystack.trial(0, 1) for haystack in texts]
            accuracies = [
                torch.tensor([self.answers(trial, new_cache()) for trial in trials])
                .mean(0)
                .tolist()
                for new_cache in (self._new_cache, lambda: DynamicCache(config=self._model.config))
            ]
            names = ("first", "second", "ordinary_first", "ordinary_second")
            found = dict(zip(names, accuracies[0] + accuracies[1], strict=True))
            rows.append(Retrieval(length=length, depth=depth, trials=TRIALS, **found))
        return CacheScore(spec=self._spec, bits_per_value=self.bits, retrieval=rows)

    def answers(self, trial: list[Exchange], cache: object) -> list[float]:
        """Whether greedy decoding would give each answer."""
        right = []
        for question, answer in trial:
            # As in `generate`, a policy sees the question's last token before it evicts.
            first = self._run(torch.tensor([question]), cache)
            logits = torch.cat([first, self._run(torch.tensor([answer]), cache, len(answer))], 1)
            right.append(float(logits[0, :-1].argmax(-1).tolist() == answer))
        return right

    def read(self, haystack: "Haystack") -> QuantizedKVCache:
        """A cache of most of the text. A policy that waits for queries has evicted none of it."""
        cache = self._new_cache()
        with cache.expecting(OWN_TOKENS):
            self._run(torch.tensor([haystack.text[:-OWN_TOKENS]]), cache)
        return cache

    def answers_to_all(self, haystack: "Haystack", read: Reader) -> Iterator[list[float]]:
        """Runs a trial for each fact, from what `read` gives: the same quantizer, with any policy.

        A method that hooks the prompt reads it all again.
        """
        count = len(haystack.facts)
        for first in range(count):
            cache = self._new_cache()
            if not cache.factory.has_hooks:
                cache.rows[:] = [row.copy() for row in read(haystack).rows]
                for layer in cache.attention_layers:
                    layer.states[0].plan = layer.plan
            second = (first + count // 2) % count
            yield self.answers(haystack.trial(first, second, cache.get_seq_length()), cache)

    def _run(self, ids: torch.Tensor, cache: object, kept: int = 1) -> torch.Tensor:
        ids = ids.to(self._model.device)
        return self._model(ids, logits_to_keep=kept, cache=cache).logits[:, -kept:]


@dataclass(frozen=True, eq=False)
class Haystack:
    """A text in which facts are hidden, as tokens.

    Attributes:
        facts: The question and the answer for each.
        stop: What ends an answer, before the next question.
    """

    text: list[int]
    facts: list[Exchange]
    stop: list[int]

    @staticmethod
    def of(
        text: list[int],
        length: int,
        depths: Sequence[float],
        seed: int,
        tokenizer: PreTrainedTokenizerBase,
    ) -> "Haystack":
        """Takes `length` tokens of the text, and hides a fact at each depth."""

        def tokens(words: str) -> list[int]:
            return list(tokenizer(words, add_special_tokens=False).input_ids)

        draw = random.Random(f"{length} {depths[0]} {seed}")
        start = draw.randrange(len(text))
        pieces, facts = [[text[(start + at) % len(text)]] for at in range(length)], []
        for thing, depth in zip(draw.sample(THINGS, len(depths)), depths, strict=True):
            question = tokens(FACT.format(thing))
            fact = tokens(f"{FACT.format(thing)} {draw.randrange(10_000, 100_000)}")
            facts.append((question, fact[len(question) :]))
            pieces[int(depth * length)] += fact + tokens(".\n")
        return Haystack([token for piece in pieces for token in piece], facts, tokens("."))

    def trial(self, first: int, second: int, skipped: int = 0) -> list[Exchange]:
        """Asks for one fact at the end of the text, less its `skipped` start, then for another."""
        (question, answer), (next_question, next_answer) = self.facts[first], self.facts[second]
        return [(self.text[skipped:] + question, answer), (self.stop + next_question, next_answer)]
