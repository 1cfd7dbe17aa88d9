"""SnapKV (Li et al., 2024), https://arxiv.org/abs/2404.14469."""

from typing import ClassVar

import torch
from pydantic import Field
from torch.nn.functional import max_pool1d

from compress.formats import Tensors
from compress.kv.registry import (
    CachedTokens,
    CachePolicy,
    register_cache,
)


@register_cache("snapkv")
class SnapKv(CachePolicy):
    """Keeps what the latest queries attend to, with its neighbours."""

    reads_queries: ClassVar[bool] = True

    # A token shares its score with this many on each side.
    reach: int = Field(default=3, ge=0, le=64)

    def scores(self, cached: CachedTokens, tables: Tensors) -> torch.Tensor:
        attention = cached.attention(self.window).masked_fill(self.protected(cached), 0)
        return max_pool1d(attention, 2 * self.reach + 1, stride=1, padding=self.reach)
