"""Our formats as MLX's quantized layers, in which weight = scale · code + bias."""

from typing import Any

import torch

from compress.formats import Format, Integer, Mxfp4, Tensors, Weight

BITS, GROUP_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)


def settings_of(format: Format) -> dict[str, Any] | None:
    """The layer's entry in the config, or None if MLX has no such layer."""
    if isinstance(format, Mxfp4) and format.columns % format.group_size == 0:
        return {"group_size": format.group_size, "bits": 4, "mode": "mxfp4"}
    if isinstance(format, Integer) and format.bits in BITS and (size := _group_size(format)):
        return {"group_size": size, "bits": format.bits, "mode": "affine"}
    return None


def _group_size(format: Integer) -> int | None:
    """A group that is longer than MLX's becomes several with one scale."""
    sizes = [s for s in GROUP_SIZES if format.columns % s == 0 and format.group_size % s == 0]
    return max(sizes, default=None)


def added_bytes(format: Format, dtype: torch.dtype) -> int:
    """Each group gets a scale and a bias in `dtype`, where ours has at most a packed zero point."""
    if not (isinstance(format, Integer) and (size := _group_size(format))):
        return 0
    return format.specs()["codes"].nbytes + 2 * dtype.itemsize * format.size // size - format.nbytes


def layer_tensors(weight: Weight, dtype: torch.dtype) -> Tensors:
    """The tensors of the layer. MLX computes in the `dtype` of its scales."""
    format, stored = weight.format, weight.tensors
    codes = stored["codes"].contiguous().view(torch.uint32)  # Both are little-endian streams.
    if not isinstance(format, Integer):
        return {"weight": codes, "scales": stored["scales"]}
    step = _group_size(format)
    scales = format.by_column(stored["scales"])[:, ::step].to(dtype)
    zeros = format.zeros(stored)
    zero = 1 << (format.bits - 1) if zeros is None else format.by_column(zeros)[:, ::step]
    return {"weight": codes, "scales": scales, "biases": (-scales.float() * zero).to(dtype)}
