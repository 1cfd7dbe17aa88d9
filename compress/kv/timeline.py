"""Which tokens a cache has seen, and when its exact part is packed. All layers share this.

A slot is a column of the batch, and holds a token or padding. Packing is timed in slots from the
end of the prompt, so a sequence is packed alike whether it is alone or padded in a batch.
"""

from dataclasses import dataclass

import numpy as np

from compress.errors import CompressError
from compress.kernels.attention import Place


@dataclass(frozen=True)
class Pass:
    """What one pass through the layers adds."""

    place: Place
    real: np.ndarray  # [sequences, slots of the exact part, the new ones included]
    leaving: int | None  # The slots that are packed after it, if it is time to.
    lengths: list[int]  # Of each sequence, once the whole prompt is in.


class Timeline:
    def __init__(self, window: int, step: int) -> None:
        self.window, self.step = window, step
        self.reset()

    def reset(self) -> None:
        self.real = np.ones((0, 0), bool)  # [sequences, slots]
        self.exact = 0  # The last slots, which are not packed.
        self.current: Pass | None = None
        self.skipped = 0  # Slots that filtering took out of the prompt,
        self.removed = np.zeros(0, np.int64)  # and how far that moved each sequence's positions.
        self._since_packing = self.step

    @property
    def slots(self) -> int:
        return int(self.real.shape[1])

    def begin(self, real: np.ndarray, to_come: np.ndarray | int = 0) -> Pass:
        """`real` [sequences, tokens] is false for padding."""
        if self.current is not None and self.current.leaving is not None:
            raise CompressError("the cache was interrupted as it packed: reset it, or make another")
        if not self.slots:
            self.real = real[:, :0]
        if len(real) != len(self.real):
            raise CompressError("the cache is from another batch size: make another")
        exact = np.hstack([self.real[:, self.slots - self.exact :], real])
        is_due = self._since_packing + real.shape[1] >= self.step
        self.current = Pass(
            Place(self.exact, self.slots, None if exact.all() else exact),
            exact,
            max(0, exact.shape[1] - self.window) if is_due else None,
            (self.real.sum(1) + real.sum(1) + to_come).tolist() if is_due else [],
        )
        return self.current

    def end(self) -> None:
        done, self.current = self.current, None
        assert done is not None
        new = done.real[:, self.exact :]
        self.real = np.hstack([self.real, new])
        self.exact += new.shape[1] - (done.leaving or 0)
        self._since_packing = self._since_packing + new.shape[1] if done.leaving is None else 0

    def packed_without(self, slots: int) -> list[int]:
        """The tokens of each sequence that would stay packed, were the last slots removed."""
        return list(self.real[:, : self.slots - max(slots, self.exact)].sum(1).tolist())

    def remove(self, slots: int) -> None:
        self.real = self.real[:, : self.slots - slots]
        self.exact = max(0, self.exact - slots)
        self._since_packing = max(0, self._since_packing - slots)

    def select(self, sequences: list[int]) -> None:
        self.real = self.real[sequences]
        if self.skipped:
            self.removed = self.removed[sequences]
