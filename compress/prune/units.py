"""Removing whole inputs of a projection: an MLP's units, or groups of attention's heads.

A unit is `size` adjacent columns. Each method gives the units that stay, and the weight with zeros
in the others' columns.
"""

from collections.abc import Callable, Iterator

import torch

from compress.solve import Problem

Thinned = tuple[torch.Tensor, torch.Tensor]

ROUNDS = 96  # That removing every unit would take. Those of one round are scored together.
ALTERNATIONS = 4


def removals(
    problem: Problem, size: int, step: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor, float]]:
    """Optimal brain surgeon: takes out the units that the others can best make up for.

    After each `step` units it yields those that are left, the weight, and the loss so far.
    """
    weight, inverse = problem.weight.clone(), torch.cholesky_inverse(problem.factor())
    count, rows = weight.shape[1] // size, problem.row_importance()[:, None]
    columns, loss = torch.arange(count * size, device=weight.device).view(count, size), 0.0
    left, at_once = torch.arange(count, device=weight.device), max(1, count // ROUNDS)
    while len(left) > step:
        for taken in range(0, step, at_once):
            own = columns[left]
            parts = weight[:, own].permute(1, 2, 0)
            shifts = torch.linalg.solve(inverse[own[:, :, None], own[:, None]], parts)
            order = ((parts * shifts).sum(1) @ rows)[:, 0].argsort(stable=True)
            cut = min(at_once, step - taken)
            gone, left = own[order[:cut]].flatten(), left[order[cut:]].sort().values
            update = torch.linalg.solve(inverse[gone[:, None], gone], inverse[gone])
            shift = torch.linalg.solve(inverse[gone[:, None], gone], weight[:, gone], left=False)
            loss += 0.5 * float((rows * shift * weight[:, gone]).sum())
            weight.addmm_(weight[:, gone], update, alpha=-1)
            inverse.addmm_(inverse[:, gone], update, alpha=-1)
        yield left, weight, loss


def obs(problem: Problem, size: int, count: int, producers: torch.Tensor) -> Thinned:
    """`producers` [units] has the squared norm of the rows that make each unit."""
    left, _, _ = next(removals(problem, size, len(producers) - count))
    return left, refitted(problem, left, size)


def magnitude(problem: Problem, size: int, count: int, producers: torch.Tensor) -> Thinned:
    left = _highest(producers + _by_unit(problem.weight.square().sum(0), size), count)
    kept = torch.zeros_like(problem.weight[0]).index_fill_(0, unit_columns(left, size), 1)
    return left, problem.weight * kept


def structprune(problem: Problem, size: int, count: int, producers: torch.Tensor) -> Thinned:
    """Scores units by weight times input, and refits the others, in turns."""
    weight, left = problem.weight, torch.arange(len(producers), device=producers.device)
    for turn in range(1, ALTERNATIONS + 1):
        quota = len(producers) - (len(producers) - count) * turn // ALTERNATIONS
        left = left[_highest(_by_unit(wanda_scores(weight, problem), size)[left], quota)]
        weight = refitted(problem, left, size)
    return left, weight


def wanda_scores(weight: torch.Tensor, problem: Problem) -> torch.Tensor:
    return weight.abs().mean(0) * problem.importance().sqrt()


def softmax_shares(importances: list[float], mean: float, most: float) -> list[float]:
    """StructPrune's shares to remove, up to `most`: the more important a layer, the less."""
    scores = torch.tensor(importances, dtype=torch.float64)
    weights = (-scores / scores.sum().clamp(min=1e-30) * len(scores) / 4).softmax(0)
    capped = torch.zeros_like(scores, dtype=torch.bool)
    for _ in importances:
        free = mean * len(scores) - most * capped.sum()
        shares = torch.where(capped, most, free * weights / weights[~capped].sum())
        capped |= shares > most
    return list(shares.clamp(max=most).tolist())


def refitted(problem: Problem, units: torch.Tensor, size: int) -> torch.Tensor:
    """By least squares."""
    columns, weight = unit_columns(units, size), torch.zeros_like(problem.weight)
    assert problem.hessian is not None
    targets = problem.hessian[columns] @ problem.weight.T
    weight[:, columns] = torch.cholesky_solve(targets, problem.factor(columns)).T
    return weight


def unit_columns(units: torch.Tensor, size: int) -> torch.Tensor:
    return (units[:, None] * size + torch.arange(size, device=units.device)).flatten()


def _by_unit(by_column: torch.Tensor, size: int) -> torch.Tensor:
    return by_column.view(-1, size).sum(1)


def _highest(scores: torch.Tensor, count: int) -> torch.Tensor:
    return scores.topk(count).indices.sort().values


UNITS: dict[str, Callable[[Problem, int, int, torch.Tensor], Thinned]] = {
    "obs": obs,
    "structprune": structprune,
    "magnitude": magnitude,
}
