"""TurboQuant (Zandieh et al., 2025), https://arxiv.org/abs/2504.19874.

`unbiased=false` is the paper's variant of least squared error, and `sketch=true` its variant for
inner products. The default is ours: it removes the bias by the scale, which costs no bit.
"""

import math
from dataclasses import dataclass, fields
from functools import cache

import torch
from pydantic import Field, model_validator

from compress.formats import Tensors
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.cache import BY_ROW, Rows, narrow
from compress.kv import grids
from compress.kv.registry import CachedTokens, CacheQuantizer, register_cache


@register_cache("turboquant")
class TurboQuant(CacheQuantizer):
    """A random rotation, one Gaussian table and a scale for each vector."""

    bits: int = Field(default=4, ge=1, le=4)
    unbiased: bool = True  # The keys' scales keep their products with the originals.
    sketch: bool = False  # One of the keys' bits goes to a sketch of what the table leaves.

    @model_validator(mode="after")
    def _leaves_a_bit(self) -> "TurboQuant":
        if self.sketch and self.bits < 2:
            raise ValueError("the sketch takes one of the bits, so give at least 2")
        return self

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        return {"bases": grids.random_bases(samples[0].keys.shape[-1], samples[0].keys.device)}

    def encode(
        self, keys: torch.Tensor, values: torch.Tensor, tables: Tensors
    ) -> tuple[Rows, Rows]:
        stored_values = grids.gaussian(values, self.bits)
        if self.sketch:
            return Sketched.of(keys, self.bits), stored_values
        return grids.gaussian(keys, self.bits, self.unbiased), stored_values


@dataclass(frozen=True, kw_only=True)
class Sketched(Rows):
    """x̂ + √(π/2) · ‖r‖ / d · Sᵀ sign(S r), where r = x − x̂. Its mean over all S is x."""

    by_row = (*BY_ROW, "signs", "norms")

    signs: torch.Tensor  # uint8 [rows, width / 8]
    norms: torch.Tensor  # FP16 [rows, 1]

    @staticmethod
    def of(x: torch.Tensor, bits: int) -> "Sketched":
        rows = grids.gaussian(x, bits - 1)
        heads = torch.arange(len(x), device=x.device).repeat_interleave(x.shape[1])
        residual = x.flatten(0, 1).float() - rows.decode(heads)
        is_positive = residual @ projection(rows.width, x.device).T > 0
        return Sketched(
            **{field.name: getattr(rows, field.name) for field in fields(rows)},
            signs=pack_bits(is_positive.to(torch.uint8), 1),
            norms=narrow(residual.norm(dim=1, keepdim=True)),
        )

    def decode(self, heads: torch.Tensor) -> torch.Tensor:
        signs = 2.0 * unpack_bits(self.signs, 1, self.width) - 1
        residual = signs @ projection(self.width, signs.device) * self.norms
        return super().decode(heads) + math.sqrt(math.pi / 2) / self.width * residual


@cache
def projection(width: int, device: torch.device) -> torch.Tensor:
    """The Gaussian matrix S. Its seed is not the rotation's, as the two must be independent."""
    generator = torch.Generator().manual_seed(1)
    return torch.randn(width, width, generator=generator, device="cpu").to(device)
