"""Keys of low rank, with a rank for each page, after DR-RL: https://github.com/canererden/DR_RL_Project

DR-RL learns a policy that picks the rank. Here a bound on the change in the scores takes its
place, and a page is cut only once it is finished, so no token sees a later one.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import Field

from compress.errors import CompressError
from compress.formats import Tensors
from compress.formats.cache import Rows
from compress.kv import grids
from compress.kv.registry import CachedTokens, CacheQuantizer, register_cache


@register_cache("lowrank")
class LowRank(CacheQuantizer):
    """Each page's keys on as few principal axes as a bound allows, after DR-RL."""

    main_option: ClassVar[str] = "tolerance"
    calibrated: ClassVar[bool] = True

    tolerance: float = Field(default=2.0, ge=0)  # Of the bound on a score's change.
    rank: int | None = Field(default=None, ge=1)  # A fixed rank, in place of the bound.

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        if samples[0].keys.shape[-1] % 16:
            raise CompressError("its heads are not a multiple of 16 wide")
        pages = [page for cached in samples for page in cached.keys.split(self.page, dim=1)]
        keys = torch.cat([grids.without_mean(page)[0] for page in pages], dim=1)
        axes = torch.linalg.eigh(keys.mT @ keys).eigenvectors.flip(-1)
        norms = [cached.scale * cached.queries.norm(dim=-1).flatten(1) for cached in samples]
        identity = torch.eye(keys.shape[-1], device=keys.device).expand_as(axes)
        return {"bases": grids.bases(axes, identity), "queries": torch.cat(norms, 1).mean(1)}

    def encode(
        self, keys: torch.Tensor, values: torch.Tensor, tables: Tensors
    ) -> tuple[Rows, Rows]:
        rest, mean = grids.without_mean(keys)
        rank = self.rank or self.least_rank(rest, tables["queries"])
        axes = torch.arange(min(rank, keys.shape[-1]), device=keys.device)
        rows = grids.some_channels(rest, axes.expand(*keys.shape[:2], -1))
        return replace(rows, channel_offsets=mean), Rows.exact(values)

    def least_rank(self, keys: torch.Tensor, query_norms: torch.Tensor) -> int:
        """A score changes by at most the query's norm times that of what its key discards."""
        discarded = keys.square().mean(1).flip(1).cumsum(1).flip(1).sqrt()  # [heads, ranks]
        bounds = (query_norms[:, None] * discarded).amax(0)
        return max(1, int((bounds > self.tolerance).sum()))
