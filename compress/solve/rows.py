"""Error feedback from row to row, for a loss that weighs the outputs too.

The loss is tr(G E H Eᵀ), as fisher.py explains, and solvers see only H. Here the rows are
solved in a few bands, and each band makes up for the errors of those before it, as later columns do
in GPTQ. This is a coarse form of YAQA (Tseng et al., 2025, https://arxiv.org/abs/2505.22988).
"""

from collections.abc import Callable
from itertools import pairwise

import torch

from compress.formats import Weight
from compress.solve.problem import Problem
from compress.solve.pull import Pull

BANDS = 6
# Of G's diagonal. It stands for all that the product of two factors misses.
DAMPING = 0.4
SCARCITY = 7.5  # As for H, more of the median is added where there are few tokens for each row.
PREDICTIONS_DAMPING = 0.05  # With it, the predicted gains match those in a whole model's KL.


def solve_in_bands(
    problem: Problem, fisher: torch.Tensor, tokens: int, solve: Callable[[Problem], Weight]
) -> Weight:
    """Solves the costliest rows first, for a G from `tokens`. `solve` must treat each row alone."""
    order, flipped = _factored(problem.weight, fisher, tokens, DAMPING)
    errors = problem.weight[order]  # W, becoming W − Ŵ
    pull = Pull(flipped, errors)
    bands = []
    for start, stop in _bands(len(order)):
        _, targets = pull.targets(start, stop)
        bands.append(solve(problem.with_weight(targets)).to(errors.device))
        errors[start:stop] -= bands[-1].decode()
    return Weight.stack(bands).take(order.argsort())


def gain_of_bands(weight: torch.Tensor, fisher: torch.Tensor, tokens: int) -> float:
    """The fraction of the loss that `solve_in_bands` is expected to leave."""
    order, flipped = _factored(weight, fisher, tokens, PREDICTIONS_DAMPING)
    r, sizes = flipped.flip(0, 1).square_(), weight.square().mean(1)[order]
    left = sum(float(sizes[a:b] @ r[a:b, a:b].sum(1)) for a, b in _bands(len(order)))
    return left / max(float(sizes @ r.sum(1)), 1e-30)


def _factored(
    weight: torch.Tensor, fisher: torch.Tensor, tokens: int, damping: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The order of the rows, and G's factor in the reverse of that."""
    damped = fisher.clone()
    diagonal = damped.diagonal()
    floor = (1 / 8 + SCARCITY * len(diagonal) / tokens) * diagonal[diagonal > 0].median()
    diagonal += damping * (diagonal + floor)
    order = (diagonal * weight.square().mean(1)).argsort(descending=True, stable=True)
    return order, Problem(weight.T, damped).factor(order.flip(0))


def _bands(rows: int) -> list[tuple[int, int]]:
    return list(pairwise(sorted({rows * band // BANDS for band in range(BANDS + 1)})))
