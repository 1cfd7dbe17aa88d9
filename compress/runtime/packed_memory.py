"""A packed cache, in the shape of the native step's memory."""

from typing import Any

import numpy as np
import torch

from compress.kernels.attention import Place
from compress.kv import PackedCache
from compress.kv.timeline import Pass


class PackedMemory:
    def __init__(self, cache: PackedCache) -> None:
        self._cache, self._timeline = cache, cache.timeline
        self._pass: Pass

    @property
    def length(self) -> int:
        return int(self._cache.get_seq_length())

    def reserve(self, tokens: int) -> None:
        """Each pass makes its own room."""

    def begin(self, tokens: int, visible: np.ndarray | None) -> tuple[Place, list[Any]]:
        real = np.ones((len(self._timeline.real), tokens), bool)
        if visible is not None:
            real &= visible[:, self.length : self.length + tokens]
        self._pass = self._timeline.begin(real)
        kernels: list[Any] = [layer.kernel_for(self._pass) for layer in self._cache.layers]
        return self._pass.place, [kernel.cache for kernel in kernels]

    def end(self, tokens: int) -> None:
        if self._pass.leaving is not None:
            for layer in self._cache.layers:
                layer.settle(self._pass)
        self._timeline.end()

    def renumbered(self, positions: torch.Tensor) -> torch.Tensor:
        removed = self._timeline.removed
        return positions - torch.from_numpy(removed)[:, None] if removed.any() else positions

    def show_in(self, cache: PackedCache) -> None:
        """It has been working on the cache itself."""
