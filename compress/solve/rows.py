"""Error feedback from row to row, for a loss that weighs the outputs too.

The loss is tr(G E H Eᵀ), as fisher.py explains, and solvers see only H. Here the rows are
solved in a few bands, and each band makes up for the errors of those before it, as later columns do
in GPTQ. This is a coarse form of YAQA (Tseng et al., 2025, https://arxiv.org/abs/2505.22988).
"""

from collections.abc import Callable
from itertools import pairwise

import torch

from compress.formats import Weight
from compress.solve.fisher import DAMPING, damped
from compress.solve.problem import Problem
from compress.solve.pull import Pull

BANDS = 6
PREDICTIONS_DAMPING = 0.05  # With it, the predicted gains match those in a whole model's KL.

# Takes a band's rows and their targets, and gives what they become.
Round = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Bands:
    """A matrix's rows in bands, the costliest first, for a G from `tokens`."""

    def __init__(
        self, weight: torch.Tensor, fisher: torch.Tensor, tokens: int, damping: float = DAMPING
    ) -> None:
        self._weight = weight
        fisher = damped(fisher, tokens, damping)
        sizes = fisher.diagonal() * weight.square().mean(1)
        self.order = sizes.argsort(descending=True, stable=True)
        self._flipped = Problem(weight.T, fisher).factor(self.order.flip(0))
        self._edges = list(pairwise(sorted({len(weight) * n // BANDS for n in range(BANDS + 1)})))

    def costs(self) -> tuple[torch.Tensor, torch.Tensor]:
        """What each row's own rounding error costs with the feedback, and what without it."""
        r, places = self._flipped.flip(0, 1).square_(), self.order.argsort()
        within = torch.cat([r[start:stop, start:stop].sum(1) for start, stop in self._edges])
        return within[places], r.sum(1)[places]

    def run(self, round: Round) -> None:
        errors = self._weight[self.order]  # W, becoming W − Ŵ
        pull = Pull(self._flipped, errors)
        for start, stop in self._edges:
            _, targets = pull.targets(start, stop)
            errors[start:stop] -= round(self.order[start:stop], targets)


def solve_in_bands(
    problem: Problem, fisher: torch.Tensor, tokens: int, solve: Callable[[Problem], Weight]
) -> Weight:
    """Solves the costliest rows first, for a G from `tokens`. `solve` must treat each row alone."""
    bands, solved = Bands(problem.weight, fisher, tokens), []

    def round(_: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        solved.append(solve(problem.with_weight(targets)).to(targets.device))
        return solved[-1].decode()

    bands.run(round)
    return Weight.stack(solved).take(bands.order.argsort())


def gain_of_bands(weight: torch.Tensor, fisher: torch.Tensor, tokens: int) -> float:
    """The fraction of the loss that `solve_in_bands` is expected to leave."""
    left, whole = Bands(weight, fisher, tokens, PREDICTIONS_DAMPING).costs()
    sizes = weight.square().mean(1)
    return float(sizes @ left) / max(float(sizes @ whole), 1e-30)
