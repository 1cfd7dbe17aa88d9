"""Speculative decoding: something cheap guesses tokens, which the model checks in one step.

Leviathan et al. (2023), https://arxiv.org/abs/2211.17192. Here a guess counts only if the model's
sampler chooses it, so a seed gives the same text with and without guesses. That leaves us free to
choose their number by the clock: a guess is checked only if it should save more than it costs.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import accumulate, islice
from statistics import median
from time import perf_counter
from typing import NamedTuple

from compress.runtime.batch import Backend, Sequence
from compress.runtime.drafters import DraftHead, DraftModel, Guess, PromptLookup

LONGEST_DRAFT = 7
CHANCE_BINS, PRIOR_TRIALS, FADING = 8, 3, 0.98
# Times are in plain steps of the model from here on.
USUAL_MARGIN, LEAST_MARGIN = 0.15, 0.02  # What one more token adds to a step.
FRESH_STEPS, KEPT_TIMES = 128, 7
# A draft that has lost all its credit rests, until the allowance of each step has restored it.
CREDIT, MOST_CREDIT, ALLOWANCE = 2.0, 6.0, 0.015
SURE = 0.6  # A look-up with this chance is taken without asking the draft.


class Speculation:
    """What has been learned of one model's costs and one draft's guesses, over all requests."""

    def __init__(self, target: Backend, draft: DraftModel | DraftHead | None = None) -> None:
        """Without a draft, tokens are only looked up in the text."""
        self.target, self.draft = target, draft
        self.times = StepTimes()
        self.lookup_chances, self.draft_chances = Chances(), Chances()

    def proposer(self, sequence: Sequence) -> "Proposer":
        return Proposer(self, sequence)


class StepTimes:
    """The model's recent steps, by their number of guesses. They slow down as a text grows."""

    def __init__(self) -> None:
        self._steps = 0
        self._times: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT_TIMES))
        self._latest: dict[int, int] = {}

    def add(self, guesses: int, seconds: float) -> None:
        self._steps += 1
        self._times[guesses].append(seconds)
        self._latest[guesses] = self._steps
        for count, step in list(self._latest.items()):
            if self._steps - step > FRESH_STEPS:
                del self._times[count], self._latest[count]

    @property
    def plain(self) -> float | None:
        """The seconds of a step without guesses, once two have been seen."""
        return median(self._times[0]) if len(self._times.get(0, ())) > 1 else None

    def extra(self, plain: float) -> list[float]:
        """What each number of guesses adds to a step. Untried ones go by the others' margins."""
        seen = {n: [time / plain - 1 for time in times] for n, times in self._times.items() if n}
        margin = median([USUAL_MARGIN, *(added / n for n in seen for added in seen[n])])
        extra = [0.0]
        for count in range(1, LONGEST_DRAFT + 1):
            found = median([margin * count, *seen.get(count, ())])
            extra.append(max(found, extra[-1] + LEAST_MARGIN))
        return extra

    @property
    def most_guesses(self) -> int:
        """A longer draft is tried only once a shorter one has shown what it costs."""
        return min(LONGEST_DRAFT, 2 * max(self._times, default=0) + 2)


class Chances:
    """How often guesses were right, by the confidence with which they were made."""

    def __init__(self) -> None:
        self._hits, self._trials = [0.0] * CHANCE_BINS, [0.0] * CHANCE_BINS

    def __call__(self, guess: Guess) -> float:
        at = self._bin(guess)
        return (self._hits[at] + PRIOR_TRIALS * guess.confidence) / (
            self._trials[at] + PRIOR_TRIALS
        )

    @property
    def overall(self) -> float:
        return (sum(self._hits) + PRIOR_TRIALS * SURE) / (sum(self._trials) + PRIOR_TRIALS)

    def learn(self, guesses: list[Guess], outcome: list[int]) -> None:
        """Guesses that were not checked count too, as far as the text has gone."""
        for guess, token in zip(guesses, outcome, strict=False):
            at = self._bin(guess)
            self._hits[at] = FADING * self._hits[at] + (guess.token == token)
            self._trials[at] = FADING * self._trials[at] + 1
            if guess.token != token:
                break

    @staticmethod
    def _bin(guess: Guess) -> int:
        return min(CHANCE_BINS - 1, int(guess.confidence * CHANCE_BINS))


class _Round(NamedTuple):
    length: int  # Of the text.
    looked_up: list[Guess]
    drafted: list[Guess]
    checked: int
    drafting: float  # In seconds.
    ended: float  # On the clock.


class Proposer:
    """Proposes for one sequence. The time between two calls is that of the model's step."""

    def __init__(self, shared: Speculation, sequence: Sequence) -> None:
        self._shared, self._lookup = shared, PromptLookup()
        self._drafter = shared.draft.drafter(shared.target, sequence) if shared.draft else None
        self._credit, self._is_resting, self._has_drafted = CREDIT, False, False
        self._guess_seconds = 0.0
        self._last: _Round | None = None

    def __call__(self, tokens: list[int], most: int) -> list[int]:
        started, shared = perf_counter(), self._shared
        self._learn(tokens, started)
        plain, most = shared.times.plain, min(most, shared.times.most_guesses)
        if not most:
            self._last = None  # The step may be shared with other requests.
            return []
        looked_up, drafted = list(islice(self._lookup(tokens), most)), list[Guess]()
        guesses, count = looked_up, 0
        if plain is not None:
            extra = shared.times.extra(plain)
            count, saving = _best_count(list(map(shared.lookup_chances, looked_up)), extra)
            is_sure = count and shared.lookup_chances(looked_up[0]) >= SURE
            if self._drafter and not (is_sure or self._is_resting):
                drafted = list(islice(self._while_worthwhile(tokens, extra, plain), most))
                other, gain = _best_count(list(map(shared.draft_chances, drafted)), extra)
                guesses, count = (drafted, other) if gain > saving else (guesses, count)
        ended = perf_counter()
        self._last = _Round(len(tokens), looked_up, drafted, count, ended - started, ended)
        return [guess.token for guess in guesses[:count]]

    def _while_worthwhile(
        self, tokens: list[int], extra: list[float], plain: float
    ) -> Iterator[Guess]:
        assert self._drafter is not None
        chances, chance, started = self._shared.draft_chances, 1.0, perf_counter()
        for count, guess in enumerate(self._drafter(tokens), 1):
            seconds = perf_counter() - started
            if self._has_drafted or count > 1:  # The first also reads the prompt.
                self._guess_seconds += (seconds - self._guess_seconds) / 4
            yield guess
            chance *= chances(guess)
            cost = self._guess_seconds / plain + extra[count + 1] - extra[count]
            if chance * chances.overall <= cost:
                return
            started = perf_counter()

    def _learn(self, tokens: list[int], now: float) -> None:
        shared, last = self._shared, self._last
        if last is None or not (outcome := tokens[last.length :]):
            return
        shared.times.add(last.checked, now - last.ended)
        shared.lookup_chances.learn(last.looked_up, outcome)
        shared.draft_chances.learn(last.drafted, outcome)
        self._credit += ALLOWANCE
        if last.drafted and self._has_drafted and (plain := shared.times.plain):
            spent = 1 + shared.times.extra(plain)[last.checked] + last.drafting / plain
            self._credit = min(MOST_CREDIT, self._credit + len(outcome) - spent)
        self._has_drafted |= bool(last.drafted)
        self._is_resting = self._credit < (CREDIT if self._is_resting else 0)


def _best_count(chances: list[float], extra: list[float]) -> tuple[int, float]:
    """The number of guesses whose check is expected to save the most steps, and that saving."""
    accepted = accumulate(accumulate(chances, lambda a, b: a * b), initial=0.0)
    savings = [tokens - cost for tokens, cost in zip(accepted, extra, strict=False)]
    return savings.index(max(savings)), max(savings)
