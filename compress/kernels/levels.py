"""Rounding vectors to a table of levels, which is most of the work of packing a KV cache."""

import torch

from compress.formats.bits import pack_bits, packed_width
from compress.kernels.cpu import native
from compress.kernels.cpu.attention import WIDEST_HEAD


def round_to_levels(
    x: torch.Tensor, levels: torch.Tensor, deviation: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales each FP32 row to a root mean square of `deviation`, and takes the nearest levels.

    There are 2, 4, 8 or 16 levels, in ascending order. It returns the packed codes, and each
    row's means of x², x · level and level², from which a scale follows.
    """
    x, bits = x.contiguous(), len(levels).bit_length() - 1
    rows, width = x.shape
    if native is not None and x.is_cpu and width % 16 == 0 and width <= WIDEST_HEAD:
        packed = x.new_empty((rows, packed_width(width, bits)), dtype=torch.uint8)
        moments = x.new_empty((rows, 3))
        arrays = (each.detach().numpy() for each in (x, levels, packed, moments))
        native.round_to_levels(*arrays, deviation, torch.get_num_threads())
        return packed, moments
    energy = x.square().mean(1)
    scaled = x * (deviation * (energy[:, None] + 1e-12).rsqrt())
    codes = torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, right=True)
    rounded = levels[codes]
    moments = torch.stack([energy, (x * rounded).mean(1), rounded.square().mean(1)], dim=1)
    return pack_bits(codes.to(torch.uint8), bits), moments
