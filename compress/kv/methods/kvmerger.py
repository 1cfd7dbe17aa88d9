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
            return x.scatter_reduce(1, runs, x, how, include_self=False).gather(1, runs)

        rows = torch.arange(runs.shape[1], device=runs.device).expand_as(runs)
        weight = attention.masked_fill(alone, torch.inf).masked_fill(~real, -1)
        pivots = by_run(rows * (weight == by_run(weight, "amax")), "amax")
        heads = torch.arange(len(runs), device=runs.device)[:, None]
        distances = (keys - keys[heads, pivots]).square().sum(-1) * real
        members = by_run(real.float(), "sum")
        shares = (-distances / (2 * by_run(distances, "sum") / members + grids.TINY)).exp() * real
        shares = (shares / by_run(shares, "sum"))[..., None]
        is_pivot = real & (rows == pivots)
        merged = is_pivot & (members > 1) & ~alone
        places = (heads * runs.shape[1] + pivots).flatten()

        def at_pivots(x: torch.Tensor) -> torch.Tensor:
            parts = (shares * x).flatten(0, 1)
            return torch.zeros_like(parts).index_add_(0, places, parts).view_as(x)

        return Selection(is_pivot & ~merged, (merged, at_pivots(keys), at_pivots(cached.values())))
