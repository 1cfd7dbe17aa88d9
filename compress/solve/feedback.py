"""The sweep's error feedback, for any rounding that is fixed beforehand."""

from collections.abc import Callable

import torch

from compress.solve.problem import Problem
from compress.solve.pull import Pull

RUN = 32  # Columns take their feedback one by one only from the last few.

# Takes a column's index and its targets, which it may change, and gives what they become.
Round = Callable[[int, torch.Tensor], torch.Tensor]


class Feedback:
    """Visits columns by falling importance. With H = R Rᵀ, the loss is Σ R²ⱼⱼ · (error of j)²."""

    def __init__(self, problem: Problem) -> None:
        self._weight = problem.weight
        self._order = problem.importance().argsort(descending=True, stable=True)
        self._diagonal, self._flipped = problem.importance()[self._order].sqrt(), None
        if problem.hessian is not None:
            self._flipped = problem.factor(self._order.flip(0))
            self._diagonal = self._flipped.diagonal().flip(0)

    def importance(self) -> torch.Tensor:
        """R²ⱼⱼ, by the weight's own columns."""
        return self._diagonal.square()[self._order.argsort()]

    def run(self, round: Round, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Rounds the problem's weight, or other rows with the same inputs."""
        errors = (self._weight if rows is None else rows).T[self._order].contiguous()
        pull = None if self._flipped is None else Pull(self._flipped, errors)
        rounded, columns = torch.empty_like(errors), self._order.tolist()
        for start in range(0, len(errors), RUN):
            targets = errors[start : start + RUN].clone()
            if pull:
                r, pulled = pull.on(start, start + len(targets))
                targets.addcdiv_(pulled, r.diagonal()[:, None])
                shares = (r / r.diagonal()).T.contiguous()
            for at, target in enumerate(targets, start):
                if pull:
                    target.addmv_(errors[start:at].T, shares[at - start, : at - start])
                rounded[columns[at]] = result = round(columns[at], target)
                errors[at] -= result
        return rounded.T.contiguous()
