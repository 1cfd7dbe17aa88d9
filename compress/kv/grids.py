"""Roundings that several quantizers share. Each takes x [heads, tokens, width]."""

import math
from dataclasses import replace
from functools import cache

import torch

from compress.formats.bits import pack_bits
from compress.formats.cache import Rows, narrow
from compress.formats.transform import hadamard
from compress.kernels.levels import round_to_levels

TINY = 1e-12
UNIT = 46.0


@cache
def uniform_levels(bits: int, heads: int, lowest: int, device: torch.device) -> torch.Tensor:
    return (torch.arange(16.0, device=device) % 2**bits + lowest).repeat(heads, 1)


@cache
def gaussian_levels(bits: int, heads: int, device: torch.device) -> torch.Tensor:
    """Lloyd and Max's levels for a Gaussian of deviation UNIT. Whole ones read faster."""
    count = 1 << 14
    quantiles = torch.special.ndtri((torch.arange(count, device=device) + 0.5) / count)
    return fit_levels(UNIT * quantiles[None], 2**bits, rounds=200).round().repeat(heads, 16 >> bits)


def fit_levels(x: torch.Tensor, count: int, rounds: int = 30) -> torch.Tensor:
    """k-means on each row of x."""
    x = x.sort().values.double()
    sums = torch.nn.functional.pad(x.cumsum(1), (1, 0))
    levels = x[:, (torch.arange(count) * 2 + 1) * x.shape[1] // (2 * count)]
    for _ in range(rounds):
        inner = torch.searchsorted(x, _midpoints(levels))
        edges = torch.cat([0 * inner[:, :1], inner, 0 * inner[:, :1] + x.shape[1]], dim=1)
        sizes = edges.diff()
        levels = torch.where(sizes > 0, sums.gather(1, edges).diff() / sizes, levels)
    return levels.float()


def nearest(x: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """The index of each value's closest level, among its head's sorted ones."""
    return torch.searchsorted(_midpoints(levels), x.flatten(1).contiguous()).view(x.shape)


def tabled(codes: torch.Tensor, bits: int, levels: torch.Tensor) -> Rows:
    packed = pack_bits(codes.flatten(0, 1).to(torch.uint8), bits)
    return Rows("table", codes.shape[-1], packed, bits, levels)


def without_mean(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What is left, and the channels' means as they are stored."""
    mean = narrow(x.float().mean(1))
    return x.float() - mean[:, None], mean


def gaussian(x: torch.Tensor, bits: int, unbiased: bool = False) -> Rows:
    """For rotated vectors, whose coordinates are close to Gaussian. Each has one scale.

    The scale of least error shrinks a vector, and so flattens attention if it is a key. The
    unbiased one keeps its product with the original.
    """
    levels = gaussian_levels(bits, len(x), x.device)
    packed, moments = round_to_levels(x.float().flatten(0, 1), levels[0, : 2**bits], UNIT)
    energy, overlap, power = moments.split(1, dim=1)
    scales = energy / (overlap + TINY) if unbiased else overlap / power
    return Rows("table", x.shape[-1], packed, bits, levels, scales=narrow(scales))


def per_channel(x: torch.Tensor, bits: int) -> Rows:
    """From each channel's least to its greatest."""
    codes, scales, offsets = _min_max(x, bits, dim=1)
    rows = tabled(codes, bits, uniform_levels(bits, len(x), 0, x.device))
    return replace(rows, channel_scales=scales[:, 0], channel_offsets=offsets[:, 0])


def per_token(x: torch.Tensor, bits: int, group: int) -> Rows:
    """From the least to the greatest in each group of a token's channels."""
    codes, scales, offsets = _min_max(in_groups(x, group), bits, dim=-1)
    rows = tabled(codes.flatten(2), bits, uniform_levels(bits, len(x), 0, x.device))
    scales, offsets = (factor[..., 0].flatten(0, 1) for factor in (scales, offsets))
    return replace(rows, scales=scales, offsets=offsets)


def some_channels(x: torch.Tensor, kept: torch.Tensor) -> Rows:
    """Each vector's channels `kept` [heads, tokens, count], in rising order, at 16 bits."""
    x, kept = x.flatten(0, 1).float(), kept.flatten(0, 1)
    bitmap = pack_bits(torch.zeros_like(x, dtype=torch.uint8).scatter_(1, kept, 1), 1)
    stored = narrow(x.gather(1, kept)).view(torch.uint8)
    return Rows("sparse", x.shape[1], torch.cat([bitmap, stored], dim=1))


def in_groups(x: torch.Tensor, group: int) -> torch.Tensor:
    """Where the size doesn't divide the width, groups are smaller."""
    return x.unflatten(-1, (-1, math.gcd(x.shape[-1], group)))


def bases(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A cache's `bases`, from orthonormal [heads, width, width] with a direction in each column."""
    return torch.stack([keys, values, values.mT]).contiguous()


@cache
def hadamard_bases(width: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (width,), generator=generator, device="cpu") * 2.0 - 1
    if width.bit_count() > 1:
        return random_bases(width, device)
    basis = hadamard(signs.diag(), width)[None].to(device)
    return bases(basis, basis)


@cache
def random_bases(width: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    q, r = torch.linalg.qr(torch.randn(1, width, width, generator=generator, device="cpu"))
    basis = (q * r[0].diagonal().sign()).to(device)
    return bases(basis, basis)


def _min_max(x: torch.Tensor, bits: int, dim: int) -> tuple[torch.Tensor, ...]:
    low, high = x.float().aminmax(dim=dim, keepdim=True)
    scales, offsets = narrow((high - low) / (2**bits - 1)), narrow(low)
    codes = (x.float() - offsets) / scales.float().clamp(min=TINY)
    return codes.round().clamp(0, 2**bits - 1), scales, offsets


def _midpoints(levels: torch.Tensor) -> torch.Tensor:
    return ((levels[:, 1:] + levels[:, :-1]) / 2).contiguous()
