"""ZipVL's cache (He et al., 2024), https://arxiv.org/abs/2410.08584.

Each layer keeps 4 bits for as many tokens as hold a fraction of its attention, and 2 for the rest.
The probes are the latest queries alone, and the paper's sparse prefill is left out.
"""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import Field
from torch import nn

from compress.formats.cache import Pages
from compress.kv.methods.rotated import Int2, Int4
from compress.kv.pages import new_pages
from compress.kv.registry import CachedTokens, register_cache
from compress.kv.state import LayerPlan, PackedKV


@register_cache("zipvl")
class ZipVl(Int4):
    """4 bits for the tokens that get most of a layer's attention, and 2 for the others."""

    main_option: ClassVar[str] = "mass"
    recommended: ClassVar[bool] = False

    mass: float = Field(default=0.9, gt=0, le=1)  # The paper's τ.
    probes: int = Field(default=32, ge=1, le=1024)

    def fit(self, plans: list[LayerPlan], decoder: nn.Module) -> list[LayerPlan]:
        """A sliding layer holds few tokens, so all of them keep 4 bits."""
        return [
            plan if plan.window else replace(plan, state=MixedKV, kept_queries=self.probes)
            for plan in plans
        ]

    def important(self, cached: CachedTokens) -> torch.Tensor:
        """Marks the text's tokens that keep 4 bits.

        The sums of attention set their number. The means choose them, since fewer probes see a
        late token. Sinks are stored exactly, so their great mass is not counted.
        """
        places = torch.arange(cached.length, device=cached.tokens.device)
        sums = cached.keys.new_zeros(cached.length).index_add_(
            0, cached.tokens.clamp(min=0).flatten(), cached.attention(self.probes).flatten()
        )
        sums[: self.sinks] = 0
        count = (sums.sort().values.cumsum(0) >= (1 - self.mass) * sums.sum()).sum()
        means = sums / (cached.length - places).clamp(max=self.probes)
        return (means.argsort(descending=True, stable=True).argsort() < count) | (
            places < self.sinks
        )


class MixedKV(PackedKV):
    def new_pages(self, rows: torch.Tensor, first: int) -> Pages:
        """Each page is made in both widths, and keeps its own tokens."""
        method, tables = self.plan.quantizer, self.plan.tables
        assert isinstance(method, ZipVl)
        important = method.important(self.cached_tokens()[1])
        two_bits = Int2(sinks=method.sinks, page=method.page)
        wide, narrow = (new_pages(rows, first, each, tables) for each in (method, two_bits))
        pages = [page.keeping(important[page.tokens()]) for page in wide]
        pages += [page.keeping(~important[page.tokens()]) for page in narrow]
        return tuple(page for page in pages if page.starts[-1])
