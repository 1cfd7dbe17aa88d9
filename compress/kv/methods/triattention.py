"""TriAttention (Mao et al., 2026), https://github.com/WeianMao/triattention.

It scores a key by what the average future query would give it. Each pair of channels that RoPE
turns is one complex number here.
"""

from typing import ClassVar

import torch

from compress.errors import CompressError
from compress.formats import Tensors
from compress.kv import grids
from compress.kv.registry import CachedTokens, CachePolicy, register_cache

DISTANCES = 17  # Future queries are 1, 2, 4, ... 65,536 tokens ahead.


@register_cache("triattention")
class TriAttention(CachePolicy):
    """Keeps the keys that the calibrated average query would attend to later on."""

    calibrated: ClassVar[bool] = True

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        frequencies = samples[0].frequencies
        if frequencies is None:
            raise CompressError("it has no single table of rotary positions")
        queries = torch.stack([_pairs(cached.queries, len(frequencies)) for cached in samples])
        places = torch.arange(queries.shape[3], device=queries.device)
        mean = (queries * _turn(-places, frequencies)).mean((0, 3))
        return {
            "frequencies": frequencies.clone(),
            "mean": torch.view_as_real(mean),
            "scatter": queries.abs().mean((0, 3)) - mean.abs(),
        }

    def scores(self, cached: CachedTokens, tables: Tensors) -> torch.Tensor:
        frequencies = tables["frequencies"]
        keys = _pairs(cached.keys, len(frequencies))
        ahead = cached.length + 2 ** torch.arange(DISTANCES, device=keys.device)
        future = torch.view_as_complex(tables["mean"]) * _turn(ahead, frequencies).mean(0)
        scores = (future @ keys.mH).real + tables["scatter"] @ keys.abs().mT
        scores = scores.masked_fill(cached.tokens[:, None] < 0, torch.nan)
        scores = scores - scores.nanmean(-1, keepdim=True)
        return (scores / (scores.square().nanmean(-1, keepdim=True).sqrt() + grids.TINY)).amax(1)


def _pairs(x: torch.Tensor, count: int) -> torch.Tensor:
    return torch.complex(x[..., :count], x[..., count : 2 * count])


def _turn(places: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    return torch.exp(1j * places[:, None] * frequencies)
