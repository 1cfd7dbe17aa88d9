"""The solvers' large FP32 linear algebra, arranged so that nearly all of it is one fast product.

On AMD's CPUs with AVX-512, MKL multiplies at half of oneDNN's speed and factors at a quarter.
"""

from functools import cache

import torch

from compress.kernels.precision import fast_matmuls, has_bf16_matmuls

PANEL = 256  # Columns that LAPACK takes at once.
SMALLEST_PRODUCT = 1 << 23  # Multiplications. For fewer, oneDNN's set-up costs more than it gains.


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Returns a bᵀ."""
    if not (_prefers_onednn(a) and a.numel() * len(b) >= SMALLEST_PRODUCT):
        return a @ b.T
    with fast_matmuls():
        return a @ b.T


def reordered(matrix: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """These rows and columns of a square matrix. It takes a band at a time, which stays cached."""
    result = matrix.new_empty(len(order), len(order))
    for rows, band in zip(order.split(PANEL), result.split(PANEL), strict=True):
        torch.index_select(matrix.index_select(0, rows), 1, order, out=band)
    return result


def cholesky_in_place(matrix: torch.Tensor) -> bool:
    """Overwrites a symmetric matrix with its lower factor, and says whether it has one."""
    if not _prefers_onednn(matrix):
        # Its transpose is the same matrix in the column-major order that LAPACK factors in place.
        failed = matrix.new_empty((), dtype=torch.int32)
        torch.linalg.cholesky_ex(matrix.T, upper=True, out=(matrix.T, failed))
        return not failed
    for start in range(0, len(matrix), PANEL):
        stop = start + PANEL
        panel = matrix[start:, start:stop]
        panel -= product(matrix[start:, :start], matrix[start:stop, :start])
        corner, failed = torch.linalg.cholesky_ex(panel[:PANEL])
        if failed:
            return False
        panel[:PANEL], panel[PANEL:] = corner, product(panel[PANEL:], _inverse(corner))
        matrix[start:stop, stop:] = 0
    return True


def divide_by_factored(rows: torch.Tensor, lower: torch.Tensor) -> torch.Tensor:
    """Returns rows · (L Lᵀ)⁻¹."""
    if not _prefers_onednn(rows):
        half = torch.linalg.solve_triangular(lower, rows.T, upper=False)
        return torch.linalg.solve_triangular(lower.T, half, upper=True).T
    found = rows.clone(memory_format=torch.contiguous_format)
    panels = [slice(start, start + PANEL) for start in range(0, len(lower), PANEL)]
    inverses = [_inverse(lower[at, at]) for at in panels]
    for at, inverse in zip(panels, inverses, strict=True):
        known = product(found[:, : at.start], lower[at, : at.start])
        found[:, at] = product(found[:, at] - known, inverse)
    for at, inverse in zip(panels[::-1], inverses[::-1], strict=True):
        known = product(found[:, at.stop :], lower[at.stop :, at].T)
        found[:, at] = product(found[:, at] - known, inverse.T)
    return found


def _inverse(lower: torch.Tensor) -> torch.Tensor:
    return torch.linalg.solve_triangular(lower, torch.eye(len(lower)).to(lower), upper=False)


def _prefers_onednn(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and _onednn_is_exact()


@cache
def _onednn_is_exact() -> bool:
    """Whether fast matmuls go to oneDNN and yet keep FP32, as they do with BF16 but no AMX."""
    x = torch.full((256, 256), 1 + 2**-12, device="cpu")
    with fast_matmuls():
        is_exact = (x @ torch.eye(256, device="cpu")).equal(x)
    return is_exact and has_bf16_matmuls(x.device)
