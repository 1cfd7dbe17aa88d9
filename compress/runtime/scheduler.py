"""The decode loop. Each step schedules a ragged batch, runs it, and hands out its logits."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Protocol

import torch

from compress.arch.rope import rope_switch, steady_length
from compress.runtime.batch import Backend, Batch, Entry, Sequence
from compress.runtime.prefixes import Prefix, PrefixCache

MOST_GUESSES = 64
MOST_REPLAYED = 8  # Tokens a step, which every backend takes as it takes a draft.
MOST_SCORED = 256  # Prompt tokens a step, if each of them gives logits.
ADMIT_UP_TO = 0.9  # The fraction of the memory. The rest is room to grow in.
PREFIXES_PER_PLACE = 2  # Finished sequences that are kept, for each that may run.


class Sampler(Protocol):
    """Chooses a request's tokens, and says when it has enough."""

    finished: bool

    def __call__(self, logits: torch.Tensor) -> list[int]:
        """Returns the next token of each sequence, for logits [sequences, vocabulary]."""


class Proposer(Protocol):
    def __call__(self, tokens: list[int], most: int) -> list[int]:
        """Guesses up to `most` tokens that follow these."""


@dataclass(eq=False)
class Request:
    """Sequences that get their tokens from one sampler, and so advance together.

    Attributes:
        proposer: Guesses tokens, for speculative decoding of a single sequence.
        backend: The one that made the sequences, if it is not the scheduler's.
        scorer: Gets the logits of the prompt's tokens, in pieces, each with its first position.
        is_repeatable: Whether the logits must not depend on what was cached by earlier requests.
    """

    sequences: list[Sequence]
    sampler: Sampler
    proposer: Proposer | None = None
    backend: Backend | None = None
    scorer: Callable[[int, torch.Tensor], None] | None = None
    is_repeatable: bool = True
    prefix: Prefix = field(init=False)
    was_preempted: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        length = len(self.sequences[0].tokens)
        self.prefix = Prefix(self.sequences[0], length, exact=0 if self.scorer else length - 1)


class Scheduler:
    """Continuous batching: requests join and leave between steps. It belongs to one thread.

    When the running requests outgrow their memory, the youngest is preempted, as in vLLM (Kwon et
    al., 2023, https://arxiv.org/abs/2309.06180): its states are freed, and computed again later.

    Attributes:
        stepping: The requests in the backend's latest step, which a failure there has spoilt.
        preemptions: How many there have been.
    """

    def __init__(
        self,
        backend: Backend,
        parallel: int = 1,
        reuse_prefixes: bool = False,
        capacity: float = inf,
    ) -> None:
        """Requests past either limit wait in order.

        Args:
            backend: Runs the steps.
            parallel: The most requests that run at once.
            reuse_prefixes: Whether a prompt may start from the states of an earlier text.
            capacity: The most tokens that all sequences hold, those of cached prefixes included.
        """
        self._backend, self._parallel, self._capacity = backend, parallel, capacity
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.stepping: list[Request] = []
        self.preemptions = 0
        self._reuses_prefixes = reuse_prefixes and backend.reuses_prefixes
        self._prefixes = PrefixCache(backend.needs_marks)
        self._rope_switch = rope_switch(backend.model.config)
        self._steady_length = steady_length(backend.model.config)

    @property
    def held_tokens(self) -> int:
        """The tokens that take memory, in running sequences and cached prefixes."""
        return self._running_tokens() + self._prefixes.size

    def add(self, request: Request) -> None:
        if not self._backend.has_exact_prefixes:
            request.prefix.exact = 0
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Forgets a request, whose states may be half updated."""
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self.running.remove(request)

    def finish(self, request: Request) -> None:
        """Ends a request between steps, and keeps what it has read for later prompts."""
        self.cancel(request)
        if self._is_reusable(request):
            self._prefixes.keep(request.prefix)
            self._trim_prefixes()

    def run(self, request: Request) -> None:
        """Steps until this request has finished."""
        self.add(request)
        try:
            while not request.sampler.finished:
                self.step()
        finally:
            self.cancel(request)

    def step(self) -> list[Request]:
        """Advances the running requests, and returns those that have finished."""
        self.stepping = self.running  # Until the backends are reached, a failure is anyone's.
        self._admit()
        scheduled = self._schedule()
        self._trim_prefixes()
        for backend, batches in scheduled.items():
            self.stepping = list(batches)
            logits = backend.step([entry for batch in batches.values() for entry in batch])
            first = 0
            for request, batch in batches.items():
                stop = first + sum(entry.logits for entry in batch)
                _hand_out(request, batch, logits[first:stop])
                first = stop
        self.stepping = []
        finished = [request for request in self.running if request.sampler.finished]
        for request in finished:
            self.finish(request)
        return finished

    def _admit(self) -> None:
        while len(self.running) > 1 and self._running_tokens() > self._capacity:
            self._preempt(self.running.pop())
        while self.waiting and len(self.running) < self._parallel:
            needed = self._running_tokens() + self.waiting[0].prefix.size
            if self.running and needed > ADMIT_UP_TO * self._capacity:
                break
            self.running.append(self.waiting.popleft())

    def _preempt(self, request: Request) -> None:
        fresh = (request.backend or self._backend).new_sequences([[] for _ in request.sequences])
        for sequence, empty in zip(request.sequences, fresh, strict=True):
            sequence.layers, sequence.length, sequence.rope_length = empty.layers, 0, 0
            sequence.marks = []
        request.was_preempted, request.prefix.inherited = True, 0
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _schedule(self) -> dict[Backend, dict[Request, Batch]]:
        """Every decoding sequence gets a token, and the prompts take turns at a budget."""
        scheduled: dict[Backend, dict[Request, Batch]] = {}
        budgets: dict[Backend, float] = {}
        for request in self.running:
            backend, sequence = request.backend or self._backend, request.sequences[0]
            budget = budgets.setdefault(backend, backend.prompt_tokens or inf)
            is_reading = sequence.length < request.prefix.prompt_length - 1
            if request.sampler.finished or (is_reading and budget <= 0):
                continue
            if not sequence.length and request.scorer is None:
                self._reuse_prefix(request)
            for each in request.sequences:
                self._follow_rope(each)
            if len(request.sequences) > 1:
                batch = [Entry(each, each.tokens[each.length :]) for each in request.sequences]
            elif is_reading or not sequence.length:
                batch = [_prompt_entry(request, max(1, budget))]
                budgets[backend] -= len(batch[0].tokens)
            else:
                batch = [self._decoding_entry(request)]
            scheduled.setdefault(backend, {})[request] = batch
        return scheduled

    def _decoding_entry(self, request: Request) -> Entry:
        (sequence,) = request.sequences
        tokens = sequence.tokens[sequence.length :]
        if len(tokens) > 1:
            # Tokens that were generated before a preemption get logits again, so as to round alike.
            tokens = tokens[: min(MOST_REPLAYED, 1 + self._room_to_guess(sequence))]
        elif request.proposer is not None:
            # Beside other requests, a step has no idle arithmetic to check guesses with.
            room = self._room_to_guess(sequence) if len(self.running) == 1 else 0
            guesses = request.proposer(sequence.tokens, room)
            return Entry(sequence, tokens + guesses, 1 + len(guesses), len(guesses))
        return Entry(sequence, tokens, len(tokens))

    def _follow_rope(self, sequence: Sequence) -> None:
        length, switch = len(sequence.tokens) + sequence.position_shift, self._rope_switch
        if sequence.rope_length and (sequence.rope_length > switch) != (length > switch):
            sequence.rewind(0)  # LongRoPE now rotates the earlier tokens differently too.
        sequence.rope_length = length

    def _room_to_guess(self, sequence: Sequence) -> int:
        """How many guesses can be checked with the same result as decoding them."""
        undoable = min(layer.undoable for layer in sequence.layers) - 1
        return int(max(0, min(undoable, self._steady_length - sequence.rope_length, MOST_GUESSES)))

    def _reuse_prefix(self, request: Request) -> None:
        if self._is_reusable(request, has_read=False):
            running = [other.prefix for other in self.running if self._is_reusable(other)]
            self._prefixes.fill(request.prefix, running, request.is_repeatable)

    def _is_reusable(self, request: Request, has_read: bool = True) -> bool:
        sequence = request.sequences[0]
        # Dynamic RoPE rotates a long text in a way that suits no other length.
        is_steady = len(sequence.tokens) <= self._steady_length or self._rope_switch < inf
        is_ours = self._reuses_prefixes and request.backend is None
        return is_ours and is_steady and bool(sequence.length) == has_read

    def _running_tokens(self) -> int:
        return sum(request.prefix.size * len(request.sequences) for request in self.running)

    def _trim_prefixes(self) -> None:
        if self._reuses_prefixes:
            room = self._capacity - self._running_tokens()
            self._prefixes.shrink_to(PREFIXES_PER_PLACE * self._parallel, room)


def _prompt_entry(request: Request, budget: float) -> Entry:
    """The next chunk of a prompt. With an endless budget, that is all of it."""
    (sequence,) = request.sequences
    stop = request.prefix.prompt_length if request.was_preempted else len(sequence.tokens)
    unread = sequence.tokens[sequence.length : stop]
    count = len(unread)
    if budget < inf:
        sequence.expect(count)  # Or its buffers would be copied for every few chunks.
        ahead = [at - sequence.length for at in request.prefix.stops]
        if 0 in ahead and sequence.length not in sequence.marks:
            sequence.mark()
        limits = [budget, MOST_SCORED if request.scorer else inf, *(n for n in ahead if n > 0)]
        count = int(min(count, *limits))
    if request.scorer is not None:
        return Entry(sequence, unread[:count], count)
    return Entry(sequence, unread[:count], 1 if count == len(unread) else 0)


def _hand_out(request: Request, batch: Batch, logits: torch.Tensor) -> None:
    """Gives a step's logits to the request's scorer and sampler."""
    if len(batch) > 1:
        for sequence, token in zip(request.sequences, request.sampler(logits), strict=True):
            sequence.tokens.append(token)
        return
    sequence, tokens, *_ = batch[0]
    start = sequence.length - len(tokens)
    if request.scorer is not None and start < request.prefix.prompt_length:
        request.scorer(start, logits)
    guessed = sequence.length - len(sequence.tokens)
    if guessed < 0:  # The next token is known already.
        return
    # The logits after a guess are of use only if the sampler has chosen that very token. So it
    # chooses what it would without guesses, also when it draws at random.
    guesses = tokens[len(tokens) - guessed :]
    for row, guess in zip(logits[-1 - guessed :], [*guesses, None], strict=True):
        sequence.tokens += request.sampler(row[None])
        if request.sampler.finished or sequence.tokens[-1] != guess:
            break
    sequence.rewind(len(sequence.tokens) - 1)
