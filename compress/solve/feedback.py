"""The sweep's error feedback, for any rounding that is fixed beforehand."""

from collections.abc import Callable

import torch

from compress.solve.problem import Problem

RUN = 32  # Columns take their feedback one by one only from the last few.

# Takes a column's index and its targets, which it may change, and gives what they become.
Round = Callable[[int, torch.Tensor], torch.Tensor]


class Feedback:
    """Visits columns by falling importance. With H = R Rᵀ, the loss is Σ R²ⱼⱼ · (error of j)²."""

    def __init__(self, problem: Problem) -> None:
        self._weight = problem.weight
        self._order = problem.importance().argsort(descending=True, stable=True)
        self._diagonal, self._shares = problem.importance()[self._order].sqrt(), None
        if problem.hessian is not None:
            upper = problem.factor(self._order.flip(0)).flip(0, 1)
            self._diagonal = upper.diagonal().clone()
            self._shares = upper.div_(self._diagonal).T.contiguous()

    def importance(self) -> torch.Tensor:
        """R²ⱼⱼ, by the weight's own columns."""
        return self._diagonal.square()[self._order.argsort()]

    def run(self, round: Round) -> torch.Tensor:
        """The rounded matrix."""
        errors, shares = self._weight.T[self._order].contiguous(), self._shares
        rounded, columns = torch.empty_like(errors), self._order.tolist()
        for start in range(0, len(errors), RUN):
            targets = errors[start : start + RUN].clone()
            if shares is not None:
                targets.addmm_(shares[start : start + RUN, :start], errors[:start])
            for at, target in enumerate(targets, start):
                if shares is not None:
                    target.addmv_(errors[start:at].T, shares[at, start:at])
                rounded[columns[at]] = result = round(columns[at], target)
                errors[at] -= result
        return rounded.T.contiguous()
