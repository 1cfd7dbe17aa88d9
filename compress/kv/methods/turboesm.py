"""TurboESM, https://github.com/YueHuLab/TurboESM.

It has a calibrated basis and tables in place of TurboQuant's random ones. As published, one table
serves all axes, though they differ greatly in size and RoPE moves their means along the text. So
ours stretches the table over each channel of each page, unless `stretch=false`.
"""

from dataclasses import replace
from typing import ClassVar

import torch

from compress.formats import Tensors
from compress.formats.cache import Rows, narrow
from compress.kv import grids
from compress.kv.registry import CachedTokens, CacheQuantizer, register_cache

LEVELS = 8
REACH = 0.9  # The outer levels lie at this fraction of a channel's range.


@register_cache("turboesm")
class TurboEsm(CacheQuantizer):
    """Keys in their principal axes at 4 bits, values at 3, on tables fitted to each head."""

    calibrated: ClassVar[bool] = True

    stretch: bool = True

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        # Sinks are stored exactly, and would stretch the tables.
        skipped = min(self.sinks, samples[0].length - 1)
        keys = torch.cat([cached.keys[:, skipped:] for cached in samples], dim=1)
        values = torch.cat([cached.values()[:, skipped:] for cached in samples], dim=1)
        axes = torch.linalg.eigh(keys.mT @ keys).eigenvectors
        turned = self._pooled(keys @ axes)
        levels = grids.fit_levels(turned, LEVELS)
        residual = (turned - levels.gather(1, grids.nearest(turned, levels))).abs().mean(1, True)
        identity = torch.eye(keys.shape[-1], device=keys.device).expand_as(axes)
        return {
            "bases": grids.bases(axes, identity),
            # An index and the sign of what it leaves are one code of a table twice as long.
            "keys": torch.cat([levels - residual, levels + residual], dim=1).sort().values,
            "values": grids.fit_levels(self._pooled(values), LEVELS).repeat(1, 2),
        }

    def encode(
        self, keys: torch.Tensor, values: torch.Tensor, tables: Tensors
    ) -> tuple[Rows, Rows]:
        return self._rows(keys, 4, tables["keys"]), self._rows(values, 3, tables["values"])

    def _pooled(self, x: torch.Tensor) -> torch.Tensor:
        """All that a head's table is to round, as [heads, values]."""
        if self.stretch:
            pages = ((page, *page.aminmax(dim=1, keepdim=True)) for page in x.split(self.page, 1))
            x = torch.cat(
                [(p - low) / (high - low + grids.TINY) - 0.5 for p, low, high in pages], 1
            )
        return x.flatten(1)

    def _rows(self, x: torch.Tensor, bits: int, table: torch.Tensor) -> Rows:
        x, levels = x.float(), table[:, : 1 << bits]
        if not self.stretch:
            return grids.tabled(grids.nearest(x, levels), bits, table)
        (low, high), first, last = x.aminmax(dim=1), levels[:, :1], levels[:, -1:]
        scales = narrow(REACH * (high - low) / (last - first + grids.TINY))
        offsets = narrow((high + low - scales * (first + last)) / 2)
        on_table = (x - offsets[:, None]) / (scales[:, None].float() + grids.TINY)
        rows = grids.tabled(grids.nearest(on_table, levels), bits, table)
        return replace(rows, channel_scales=scales, channel_offsets=offsets)
