"""Mustafar (Joo et al., 2025), https://arxiv.org/abs/2505.22913.

Every vector keeps equally many values, so rows need no offsets.
"""

from typing import ClassVar

import torch
from pydantic import Field

from compress.errors import CompressError
from compress.formats import Tensors
from compress.formats.cache import Rows
from compress.kv import grids
from compress.kv.registry import (
    CachedTokens,
    CacheQuantizer,
    register_cache,
)


@register_cache("mustafar")
class Mustafar(CacheQuantizer):
    """Each vector's largest values at 16 bits, with a bitmap."""

    main_option: ClassVar[str] = "sparsity"

    sparsity: float = Field(default=0.5, gt=0, lt=1)
    window: int = Field(default=32, ge=0, le=4096)

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        if samples[0].keys.shape[-1] % 16:
            raise CompressError("its heads are not a multiple of 16 wide")
        return {}

    def encode(
        self, keys: torch.Tensor, values: torch.Tensor, tables: Tensors
    ) -> tuple[Rows, Rows]:
        return self._pruned(keys), self._pruned(values)

    def _pruned(self, x: torch.Tensor) -> Rows:
        count = max(1, round(x.shape[-1] * (1 - self.sparsity)))
        return grids.some_channels(x, x.float().abs().topk(count).indices.sort().values)
