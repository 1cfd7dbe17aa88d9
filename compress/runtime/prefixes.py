"""Prefix caching: a prompt that starts like an earlier text is read only from where they differ."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from compress.runtime.batch import Sequence

LEAST_COPIED = 16  # Tokens. Fewer are as quick to read again.
# A chat template may end a prompt with a few tokens that it leaves out in the next turn.
LAST_MARK = 8
# A prompt that repeats this fraction of an earlier one continues it, and takes its states over.
CONTINUES_FROM = 0.9


def shared_length(first: list[int], second: list[int], known: int = 0) -> int:
    """The length of the common prefix, of which `known` tokens need no comparing."""
    most = min(len(first), len(second))
    return next((at for at in range(known, most) if first[at] != second[at]), most)


@dataclass(eq=False)
class Prefix:
    """A sequence, as a source of states for later prompts.

    Attributes:
        prompt_length: How many of its tokens were given, and not generated.
        exact: How many of its first states are bit for bit what reading them in a fresh prompt
            gives. Generated tokens attend by another kernel, which rounds differently.
        reused: How many of its states came from another sequence.
        inherited: The size of the sequence whose buffers it took over.
        stops: Where to mark it as its prompt is read, if its layers need marks.
    """

    sequence: Sequence
    prompt_length: int
    exact: int
    reused: int = 0
    inherited: int = 0
    stops: list[int] = field(default_factory=list)

    @property
    def size(self) -> int:
        """The tokens that its buffers take memory for."""
        return max(self.inherited, len(self.sequence.tokens))


class PrefixCache:
    """Recurrent and sliding layers can go back only to marks. A prompt gets one near its end, and
    one where it parts from an earlier text, as in Marconi (https://arxiv.org/abs/2411.19379).
    """

    def __init__(self, needs_marks: bool) -> None:
        self._needs_marks = needs_marks
        self._idle: list[Prefix] = []  # The least recently used first.

    @property
    def size(self) -> int:
        """The tokens that finished sequences take memory for."""
        return sum(prefix.size for prefix in self._idle)

    def keep(self, prefix: Prefix) -> None:
        self._idle.append(prefix)

    def fill(self, target: Prefix, running: Iterable[Prefix], only_exact: bool) -> None:
        """Gives an unread sequence the states of the idle or running one that is most like it."""
        wanted = target.sequence.tokens[: target.prompt_length - 1]  # The last must give logits.
        shared = {s: _shared(s, wanted, only_exact) for s in (*self._idle, *running)}
        usable = {source: source.sequence.nearest(length) for source, length in shared.items()}
        if self._needs_marks:
            target.stops = _stops(target, max(shared.values(), default=0))
        if not any(usable.values()):
            return
        source = max(usable, key=usable.__getitem__)
        length, old, new = usable[source], source.sequence, target.sequence
        is_idle = source in self._idle
        if is_idle and shared[source] >= CONTINUES_FROM * (source.prompt_length - 1):
            self._idle.remove(source)
            old.rewind(length)
            new.layers, new.marks, target.inherited = old.layers, old.marks, source.size
        elif length >= LEAST_COPIED:
            for copy, original in zip(new.layers, old.layers, strict=True):
                copy.copy_from(original, length)
            if is_idle:
                self._idle.remove(source)
                self._idle.append(source)
        else:
            return
        new.length, new.rope_length, target.reused = length, old.rope_length, length
        if source.exact < length:
            target.exact = min(target.exact, source.exact)

    def shrink_to(self, count: int, tokens: float) -> None:
        """Forgets the least recently used sequences, until both limits hold."""
        while self._idle and (len(self._idle) > count or self.size > tokens):
            del self._idle[0]


def _shared(source: Prefix, wanted: list[int], only_exact: bool) -> int:
    length = min(source.sequence.length, shared_length(source.sequence.tokens, wanted))
    return min(length, source.exact) if only_exact else length


def _stops(target: Prefix, shared: int) -> list[int]:
    last = target.prompt_length - LAST_MARK
    parting = [shared] if LEAST_COPIED <= shared < last - LEAST_COPIED else []
    return [*parting, last] if last >= LEAST_COPIED else []
