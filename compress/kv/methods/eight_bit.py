"""A byte for each value, and a scale for each vector."""

from dataclasses import replace
from typing import ClassVar

import torch

from compress.formats import Tensors
from compress.formats.cache import Rows, narrow
from compress.kv import grids
from compress.kv.registry import (
    CachedTokens,
    CacheQuantizer,
    register_cache,
)


@register_cache("int8")
class Int8(CacheQuantizer):
    """8-bit integers, rotated, with the mean of nearby keys taken out."""

    recommended: ClassVar[bool] = True
    largest: ClassVar[float] = 127

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        return {"bases": grids.hadamard_bases(samples[0].keys.shape[-1], samples[0].keys.device)}

    def encode(
        self, keys: torch.Tensor, values: torch.Tensor, tables: Tensors
    ) -> tuple[Rows, Rows]:
        rest, mean = grids.without_mean(keys)
        return replace(self._scaled(rest), channel_offsets=mean), self._scaled(values.float())

    def _scaled(self, x: torch.Tensor) -> Rows:
        x = x.flatten(0, 1)
        scales = narrow(x.abs().amax(1, keepdim=True) / self.largest)
        levels = (x / scales.float().clamp(min=grids.TINY)).clamp(-self.largest, self.largest)
        return replace(self._rounded(levels), scales=scales)

    def _rounded(self, levels: torch.Tensor) -> Rows:
        return Rows("int8", levels.shape[1], (levels.round() + 128).to(torch.uint8))


@register_cache("fp8")
class Fp8(Int8):
    """E4M3 floats, with the mean of nearby keys taken out."""

    recommended: ClassVar[bool] = False
    largest: ClassVar[float] = 448

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        return {}

    def _rounded(self, levels: torch.Tensor) -> Rows:
        return Rows("float8", levels.shape[1], levels.to(torch.float8_e4m3fn).view(torch.uint8))
