"""The solvers' trials of a group's candidate scales, in C++."""

from typing import NamedTuple

import numpy as np
import torch

from compress.formats import K_QUANTS, Grid, Integer, KQuant, NonLinear, NormalFloat
from compress.formats.k_quants import IQ4XS
from compress.kernels.cpu.extension import native

WIDEST_GROUP = 256


class _Levels(NamedTuple):
    """A value is its level times the first of the params, less the offset."""

    offsets: torch.Tensor
    table: np.ndarray | None = None
    lowest: float = 0
    highest: float = 0


def best_candidates(
    grid: Grid,
    targets: torch.Tensor,
    candidates: torch.Tensor,
    weights: torch.Tensor,
    feedback: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Each row's best params, and with feedback its errors. It is None if there is no kernel.

    Args:
        grid: The format to round to.
        targets: One group, as [columns, rows].
        candidates: Params, as [count, candidates, rows].
        weights: Those of the columns' squared errors.
        feedback: Each column's shares of the errors before it, as [columns, columns].
    """
    is_served = targets.is_cpu and weights.ndim == 1 and len(targets) <= WIDEST_GROUP
    if native is None or not is_served or (levels := _levels(grid, candidates)) is None:
        return None
    best = torch.empty(targets.shape[1], dtype=torch.long, device="cpu")
    errors = targets.new_empty(0 if feedback is None else targets.shape)
    native.try_candidates(
        *(x.contiguous().numpy() for x in (targets, weights, candidates[0], levels.offsets)),
        None if feedback is None else feedback.contiguous().numpy(),
        *levels[1:],
        best.numpy(),
        None if feedback is None else errors.numpy(),
        torch.get_num_threads(),
    )
    return candidates.gather(1, best.expand(len(candidates), 1, -1))[:, 0], errors


def _levels(grid: Grid, params: torch.Tensor) -> _Levels | None:
    """A subclass may round otherwise, so only the types themselves are known."""
    if type(grid) is Integer:
        return _Levels(params[0] * params[1], highest=(1 << grid.bits) - 1)
    if type(grid) in (NormalFloat, NonLinear, IQ4XS):
        table = np.array(getattr(grid, "table", NonLinear.table), np.float32)
        return _Levels(torch.zeros_like(params[0]), table)
    if not (isinstance(grid, KQuant) and type(grid) in K_QUANTS and grid.span == 1):
        return None
    if grid.has_offsets:
        return _Levels(params[1], highest=(1 << grid.bits) - 1)
    middle = 1 << (grid.bits - 1)
    return _Levels(torch.zeros_like(params[0]), lowest=-middle, highest=middle - 1)
