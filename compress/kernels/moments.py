"""Accumulating Hessians and cross moments, which are most of calibration's arithmetic."""

from contextlib import nullcontext

import torch

from compress.kernels.cpu import native
from compress.kernels.precision import fast_matmuls


def add_moments(sums: torch.Tensor, a: torch.Tensor, b: torch.Tensor | None = None) -> None:
    """sums += aᵀb, for FP32 [tokens, channels]. Without b it is aᵀa, in the upper triangle only.

    On a CPU the factors are rounded to 8 bits: src/moments.h says why that is harmless. On
    a GPU they are rounded to TF32.
    """
    a = a.contiguous()
    b = a if b is None else b.contiguous()
    if native is not None and a.is_cpu and native.current_isa() != "portable":
        native.add_moments(sums.numpy(), a.numpy(), b.numpy(), torch.get_num_threads())
    else:
        with fast_matmuls() if a.is_cuda else nullcontext():
            sums.addmm_(a.T, b)


def mirror_upper(matrix: torch.Tensor, band: int = 256) -> None:
    """Completes a symmetric matrix of which only the upper triangle is right."""
    for start in range(0, len(matrix), band):
        rows = slice(start, start + band)
        matrix[rows, :start] = matrix[:start, rows].T
        matrix[rows, rows] = matrix[rows, rows].triu() + matrix[rows, rows].triu(1).T
