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
    buffer: torch.Tensor  # [blocks, (keys, values), sequences, key heads, capacity, head width]

    def __init__(self, model: Description, sequences: int, dtype: torch.dtype) -> None:
        self.length = 0
        shape = (model.blocks, 2, sequences, model.key_heads, 0, model.head_width)
        self.buffer = torch.empty(shape, dtype=dtype, device="cpu")
        self._layers: list[Any] = []

    @classmethod
    def of(
        cls, cache: DynamicCache, model: Description, sequences: int, dtype: torch.dtype
    ) -> Self:
        fresh, held = cls(model, sequences, dtype), _behind.get(cache)
        if length := cache.get_seq_length():
            fresh._check_fits(cache)
            if isinstance(held, cls) and held.buffer.dtype == dtype and held._shows_in(cache):
                held.length = length
                return held
            fresh._copy(cache)
        return fresh

    def reserve(self, tokens: int) -> None:
        """Makes room for this many more."""
        needed = self.length + tokens
        *outer, capacity, width = self.buffer.shape
        if needed <= capacity:
            return
        shape = (*outer, needed + max(min(needed, USUAL_GROWTH), needed // 8), width)
        nbytes = math.prod(shape) * self.buffer.itemsize
        raw = torch.frombuffer(huge_pages(nbytes), dtype=torch.uint8, count=nbytes)
        larger = raw.view(self.buffer.dtype).view(shape)
        larger[..., : self.length, :] = self.buffer[..., : self.length, :]
        self.buffer, kind = larger, cache_type(larger.dtype)
        self._layers = [native.LayerCache(own, kind) for own in larger.view(torch.uint8).numpy()]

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
        if [type(layer) for layer in cache.layers] != [DynamicLayer] * len(self.buffer):
            cache.layers = [DynamicLayer() for _ in self.buffer]
        held = self.buffer[..., : self.length, :]
        for layer, keys, values in zip(cache.layers, held[:, 0], held[:, 1], strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        _behind[cache] = self

    def _check_fits(self, cache: DynamicCache) -> None:
        blocks, _, sequences, heads, _, width = self.buffer.shape
        found = {(*layer.keys.shape[:2], layer.keys.shape[3]) for layer in cache.layers}
        if len(cache.layers) != blocks or found != {(sequences, heads, width)}:
            raise CompressError("the cache is from another model or batch size: start a new one")

    def _shows_in(self, cache: DynamicCache) -> bool:
        views = [view for layer in cache.layers for view in (layer.keys, layer.values)]
        start, stride = self.buffer.data_ptr(), self.buffer.stride()
        apart = stride[1] * self.buffer.itemsize
        return len(views[0]) == self.buffer.shape[2] and all(
            view.data_ptr() == start + index * apart and view.stride() == stride[2:]
            for index, view in enumerate(views)
        )

    def _copy(self, cache: DynamicCache) -> None:
        length = cache.get_seq_length()
        self.reserve(length)
        for (keys, values), layer in zip(self.buffer, cache.layers, strict=True):
            kept = slice(length - layer.keys.shape[2], length)  # A sliding layer has the last few.
            keys[:, :, kept], values[:, :, kept] = layer.keys, layer.values
        self.length = length
