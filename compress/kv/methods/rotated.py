"""Hadamard-rotated vectors on a Gaussian grid, which is our own form of TurboQuant."""

from dataclasses import replace
from typing import ClassVar

import torch
from pydantic import Field

from compress.formats import Tensors
from compress.formats.cache import Rows
from compress.kv import grids
from compress.kv.registry import (
    CachedTokens,
    CacheQuantizer,
    register_cache,
)


@register_cache("int4")
class Int4(CacheQuantizer):
    """4 bits, rotated, with the mean of nearby keys taken out."""

    main_option: ClassVar[str] = "key_bits"
    recommended: ClassVar[bool] = True

    key_bits: int = Field(default=4, ge=1, le=4)
    value_bits: int = Field(default=4, ge=1, le=4)

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        return {"bases": grids.hadamard_bases(samples[0].keys.shape[-1], samples[0].keys.device)}

    def encode(
        self, keys: torch.Tensor, values: torch.Tensor, tables: Tensors
    ) -> tuple[Rows, Rows]:
        rest, mean = grids.without_mean(keys)
        rows = replace(grids.gaussian(rest, self.key_bits, unbiased=True), channel_offsets=mean)
        return rows, grids.gaussian(values, self.value_bits)


@register_cache("int3")
class Int3(Int4):
    """3 bits, otherwise as int4."""

    key_bits: int = Field(default=3, ge=1, le=4)
    value_bits: int = Field(default=3, ge=1, le=4)


@register_cache("int2")
class Int2(Int4):
    """2 bits, otherwise as int4."""

    key_bits: int = Field(default=2, ge=1, le=4)
    value_bits: int = Field(default=2, ge=1, le=4)
