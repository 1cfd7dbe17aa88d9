"""The keys and values of the native step, and how they pass for an ordinary `DynamicCache`.

They lie in one buffer with room to grow. A cache's layers hold views of it, so the module path,
beam search and cropping all work on it. What they replace is copied back at the next step.
"""

import math
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from compress.errors import CompressError
from compress.kernels.attention import Place
from compress.kernels.cpu.attention import cache_type
from compress.kernels.cpu.extension import huge_pages, native
from compress.runtime.describe import Description

USUAL_GROWTH = 128  # Tokens. A smaller cache doubles, and a much larger one grows by an eighth.

_behind: WeakKeyDictionary[DynamicCache, "Memory"] = WeakKeyDictionary()


def is_plain(cache: Any) -> bool:
    """Whether this is transformers' default cache, with as many tokens in every layer."""
    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
        and len({layer.get_seq_length() for layer in cache.layers}) <= 1
    )


class Memory:
    def __init__(self, model: Description, sequences: int, dtype: torch.dtype) -> None:
        self.length, self.dtype = 0, dtype
        # For each block: [(keys, values), sequences, key heads, capacity, head width].
        self.buffers = [
            torch.empty((2, sequences, heads, 0, model.head_width), dtype=dtype, device="cpu")
            for heads in model.key_heads
        ]
        self._layers: list[Any] = []

    @classmethod
    def of(
        cls, cache: DynamicCache, model: Description, sequences: int, dtype: torch.dtype
    ) -> Self:
        fresh, held = cls(model, sequences, dtype), _behind.get(cache)
        if length := cache.get_seq_length():
            fresh._check_fits(cache)
            if isinstance(held, cls) and held.dtype == dtype and held._shows_in(cache):
                held.length = length
                return held
            fresh._copy(cache)
        return fresh

    def reserve(self, tokens: int) -> None:
        """Makes room for this many more."""
        needed = self.length + tokens
        if needed <= self.buffers[0].shape[3]:
            return
        capacity = needed + max(min(needed, USUAL_GROWTH), needed // 8)
        shapes = [(*old.shape[:3], capacity, old.shape[4]) for old in self.buffers]
        sizes = [math.prod(shape) for shape in shapes]
        region = huge_pages(sum(sizes) * self.dtype.itemsize)
        parts = torch.frombuffer(region, dtype=self.dtype, count=sum(sizes)).split(sizes)
        larger = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        for new, old in zip(larger, self.buffers, strict=True):
            new[..., : self.length, :] = old[..., : self.length, :]
        self.buffers, kind = larger, cache_type(self.dtype)
        self._layers = [native.LayerCache(own.view(torch.uint8).numpy(), kind) for own in larger]

    def begin(self, tokens: int, visible: np.ndarray | None) -> tuple[Place, list[Any]]:
        """Where the next tokens go, and each layer's native cache. `visible` covers all tokens."""
        return Place(self.length, self.length, visible), self._layers

    def end(self, tokens: int) -> None:
        self.length += tokens

    def renumbered(self, positions: torch.Tensor) -> torch.Tensor:
        return positions

    def show_in(self, cache: DynamicCache) -> None:
        """Sliding layers become full ones: the mask, not the cache, then keeps to the window."""
        if not self.length:
            return
        if [type(layer) for layer in cache.layers] != [DynamicLayer] * len(self.buffers):
            cache.layers = [DynamicLayer() for _ in self.buffers]
        for layer, buffer in zip(cache.layers, self.buffers, strict=True):
            keys, values = buffer[..., : self.length, :]
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        _behind[cache] = self

    def _check_fits(self, cache: DynamicCache) -> None:
        found = [(*layer.keys.shape[:2], layer.keys.shape[3]) for layer in cache.layers]
        if found != [(*buffer.shape[1:3], buffer.shape[4]) for buffer in self.buffers]:
            raise CompressError("the cache is from another model or batch size: start a new one")

    def _shows_in(self, cache: DynamicCache) -> bool:
        return len(cache.layers) == len(self.buffers) and all(
            (view.data_ptr(), view.stride(), len(view)) == (own.data_ptr(), own.stride(), len(own))
            for layer, buffer in zip(cache.layers, self.buffers, strict=True)
            for view, own in zip((layer.keys, layer.values), buffer, strict=True)
        )

    def _copy(self, cache: DynamicCache) -> None:
        length = cache.get_seq_length()
        self.reserve(length)
        for (keys, values), layer in zip(self.buffers, cache.layers, strict=True):
            kept = slice(length - layer.keys.shape[2], length)  # A sliding layer has the last few.
            keys[:, :, kept], values[:, :, kept] = layer.keys, layer.values
        self.length = length
