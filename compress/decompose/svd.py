"""Low rank by SVD-LLM's whitening (Wang et al., 2024), with the outputs weighed too.

Paper: https://arxiv.org/abs/2403.07378
"""

import scipy.linalg
import torch

from compress.decompose.factors import SolveFactor
from compress.formats import Pivoted, Weight
from compress.solve import Problem
from compress.solve.corrections import best_factors

RIDGE = 1e-6


def spectrum(problem: Problem) -> torch.Tensor:
    """For each rank from 0 up, the loss of the best matrix of that rank."""
    whitened = problem.weighed(problem.weight) @ problem.factor()
    whitened = whitened if len(whitened) <= whitened.shape[1] else whitened.T
    energies = torch.linalg.eigvalsh((whitened @ whitened.T).double()).clamp(min=0)
    return 0.5 * energies.cumsum(0).flip(0)


def low_rank(problem: Problem, rank: int, solve: SolveFactor) -> Weight:
    """Finds the best matrix of a rank, as some of its rows and the others' mixtures of them.

    `solve` gives each factor its stored format. The basis is solved first, and the mixtures then
    make up for its error.
    """
    rows, columns = problem.weight.shape
    weights = problem.row_importance()
    costly = problem.weighed(problem.weight) / weights.mean().sqrt()
    _, right = best_factors(problem.with_weight(costly), rank)
    nearest = following(problem, slice(None), right).weight
    root = (weights / weights.mean()).sqrt()[:, None]
    left = torch.linalg.qr(root * nearest).Q
    # The rows that are furthest from depending on each other give the smallest mixtures.
    pivots = scipy.linalg.qr(left.T.cpu().numpy(), mode="r", pivoting=True)[1]
    order = torch.from_numpy(pivots).long().to(left.device)
    chosen, others = order[:rank].sort().values, order[rank:].sort().values
    left = left / root
    spread = torch.linalg.solve(left[chosen], left, left=False)
    carried = weights @ spread.square()
    basis = solve(Problem(nearest[chosen] @ right, problem.hessian, problem.notes, carried))
    mix = solve(following(problem, others, basis.decode()))
    format = Pivoted(rows=rows, columns=columns, basis=basis.format, mix=mix.format)
    places = torch.cat([chosen, others]).argsort().to(format.specs()["order"].dtype)
    return format.holding({"order": places}, basis, mix)


def following(problem: Problem, rows: torch.Tensor | slice, first: torch.Tensor) -> Problem:
    """The problem of the second factor, which makes these rows from the outputs of `first`."""
    weighted = (
        first.double() if problem.hessian is None else first.double() @ problem.hessian.double()
    )
    hessian = with_ridge(weighted @ first.T.double())
    target = torch.linalg.solve(hessian, weighted @ problem.weight[rows].T.double()).T
    return Problem(target.float(), hessian.float(), problem.notes, problem.row_importance()[rows])


def with_ridge(hessian: torch.Tensor) -> torch.Tensor:
    """Adds a little to a Hessian's diagonal, so that even a singular one can be inverted."""
    diagonal = hessian.diagonal()
    floor = RIDGE * diagonal.median() if diagonal.median() > 0 else RIDGE * diagonal.max() + 1e-20
    return hessian + (1e-9 * diagonal + floor).diag()
