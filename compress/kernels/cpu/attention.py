"""Attention over a quantized KV cache, in C++."""

from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from compress.formats.cache import Page, Rows, Store
from compress.kernels.attention import Attention, Scoring
from compress.kernels.cpu.extension import native

WIDEST_HEAD = 576
TILED_FROM = 16  # Fewer tokens attend one at a time.

_native_pages: WeakKeyDictionary[Page, Any] = WeakKeyDictionary()


def is_served(width: int, rows: Collection[Rows]) -> bool:
    """Whether the rows are plain ones, whose heads and groups are whole vectors."""
    if native is None or width > WIDEST_HEAD or any(type(side) is not Rows for side in rows):
        return False
    return all(width % (16 * groups) == 0 for groups in {1, *(side.groups for side in rows)})


def cache_type(dtype: torch.dtype) -> Any:
    return native.CacheType[str(dtype).removeprefix("torch.")]


class NativeAttention(Attention):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.cache = native.LayerCache(
            store.exact.view(torch.uint8).numpy(),
            cache_type(store.exact.dtype),
            tuple(map(_native_page, store.pages)),
            store.packed,
            None if store.bases is None else store.bases.numpy(),
            None if store.queries is None else store.queries.view(torch.uint8).numpy(),
        )

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, past: int, scoring: Scoring
    ) -> torch.Tensor:
        out = torch.empty(q.shape, dtype=torch.float32, device="cpu")
        self.cache.attend(
            torch.cat([q, k, v], dim=1).float().contiguous().numpy(),
            out.numpy(),
            past=past,
            tiled=len(q) >= TILED_FROM,
            window=scoring.window,
            scale=scoring.scale,
            softcap=scoring.softcap,
            sinks=None if scoring.sinks is None else scoring.sinks.float().numpy(),
            threads=torch.get_num_threads(),
        )
        return out


def _native_page(page: Page) -> Any:
    if page not in _native_pages:
        keys, values = (_native_rows(rows, len(page.counts)) for rows in (page.keys, page.values))
        _native_pages[page] = native.Page(keys, values, page.starts, page.first)
    return _native_pages[page]


def _native_rows(rows: Rows, heads: int) -> Any:
    arrays = {
        name: tensor.numpy().view(np.uint16) if tensor.dtype == torch.float16 else tensor.numpy()
        for name, tensor in rows.tensors().items()
    }
    if (levels := arrays.get("levels")) is not None:
        as_bytes = levels.clip(-128, 127).astype(np.int8)
        if (as_bytes == levels).all():
            arrays["byte_levels"] = as_bytes.view(np.uint8)
    return native.Rows(native.CacheType[rows.type], heads, rows.width, rows.bits, **arrays)
