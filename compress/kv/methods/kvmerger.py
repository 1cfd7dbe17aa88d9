"""KVMerger (Wang et al., 2024), https://arxiv.org/abs/2407.08454.

Runs end where neighbouring keys are least alike, which sets the paper's threshold to just what the
budget needs. Ours spares the neighbours of the most attended tokens too, or it would blend the
pieces of a name or a number.
"""

import torch
from pydantic import Field
from torch.nn.functional import cosine_similarity, pad

from compress.formats import Tensors
from compress.kv import grids
from compress.kv.methods.snapkv import SnapKv
from compress.kv.registry import CachedTokens, Selection, register_cache


@register_cache("kvmerger")
class KvMerger(SnapKv):
    """Merges runs of similar keys, and their values."""

    # The share of the free budget for the tokens that SnapKV would keep, which are not merged.
    unmerged: float = Field(default=0.5, ge=0, le=1)

    def select(self, cached: CachedTokens, budget: int, tables: Tensors) -> Selection:
        attention, keys, real = cached.attention(self.window), cached.keys, cached.tokens >= 0
        fixed = self.sinks + self.window
        heavy = fixed + int(self.unmerged * (budget - fixed))
        alone = self.best(cached, self.scores(cached, tables), heavy)
        change = pad(1 - cosine_similarity(keys[:, 1:], keys[:, :-1], dim=-1), (1, 0), value=2)
        starts = self.best(cached, change + 8 * alone + 4 * alone.roll(1, 1), budget)
        runs = (starts.cumsum(1) - 1).clamp(min=0)

        def by_run(x: torch.Tensor, how: str) -> torch.Tensor:
            """For each row, the result over its run."""
            index = runs.view(*runs.shape, *[1] * (x.ndim - 2)).expand_as(x)
            return x.scatter_reduce(1, index, x, how, include_self=False).gather(1, index)

        rows = torch.arange(runs.shape[1], device=runs.device).expand_as(runs)
        weight = attention.masked_fill(alone, torch.inf).masked_fill(~real, -1)
        pivots = by_run(rows * (weight == by_run(weight, "amax")), "amax")
        distances = (keys - keys.take_along_dim(pivots[..., None], 1)).square().sum(-1) * real
        members = by_run(real.float(), "sum")
        shares = (-distances / (2 * by_run(distances, "sum") / members + grids.TINY)).exp() * real
        shares = (shares / by_run(shares, "sum"))[..., None]
        is_pivot = real & (rows == pivots)
        merged = is_pivot & (members > 1) & ~alone
        blends = by_run(shares * keys, "sum"), by_run(shares * cached.values(), "sum")
        return Selection(is_pivot & ~merged, (merged, *blends))
