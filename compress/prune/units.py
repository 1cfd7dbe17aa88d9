"""Structured pruning of a projection's inputs: an MLP's units, or groups of attention heads.

A unit is `size` adjacent columns. Each method takes the projection's problem, `size`, the `count`
of units to keep, and `producers` [units], the squared norms of the rows that make each unit. It
returns the units that stay, and the weight with zeros in the others' columns.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from compress.prune import nested
from compress.prune.structprune import Mlp, refit_first, softmax_allocation
from compress.solve import Problem

Pruned = tuple[torch.Tensor, torch.Tensor]

ROUNDS = 96  # Removing every unit would take this many. A round's units are scored together.


def removals(problem: Problem, size: int, step: int) -> Iterator[tuple[torch.Tensor, float]]:
    """Removes, by Optimal Brain Surgeon, the units that the others can best make up for.

    After each `step` units it yields those that are left, and the loss so far.
    """
    weight = problem.weighed(problem.weight)
    inverse = torch.cholesky_inverse(problem.factor())
    count = weight.shape[1] // size
    columns = torch.arange(count * size, device=weight.device).view(count, size)
    left = torch.arange(count, device=weight.device)
    at_once = max(1, count // ROUNDS)
    loss = 0.0
    while len(left) > step:
        for taken in range(0, step, at_once):
            remaining = columns[left]
            parts = weight[:, remaining].permute(1, 2, 0)
            shifts = torch.linalg.solve(inverse[remaining[:, :, None], remaining[:, None]], parts)
            order = (parts * shifts).sum((1, 2)).argsort(stable=True)
            cut = min(at_once, step - taken)
            gone, left = remaining[order[:cut]].flatten(), left[order[cut:]].sort().values
            update = torch.linalg.solve(inverse[gone[:, None], gone], inverse[gone])
            shift = torch.linalg.solve(inverse[gone[:, None], gone], weight[:, gone], left=False)
            loss += 0.5 * float((shift * weight[:, gone]).sum())
            weight.addmm_(weight[:, gone], update, alpha=-1)
            inverse.addmm_(inverse[:, gone], update, alpha=-1)
        yield left, loss


def obs(problem: Problem, size: int, count: int, producers: torch.Tensor) -> Pruned:
    """Removes units by Optimal Brain Surgeon, and refits the others.

    As in ZipLM (Kurtic et al., 2023): https://arxiv.org/abs/2302.04089
    """
    left, _ = next(removals(problem, size, len(producers) - count))
    return left, refitted(problem, left, size)


def magnitude(problem: Problem, size: int, count: int, producers: torch.Tensor) -> Pruned:
    """Keeps the units whose rows and columns have the largest norms, and refits nothing."""
    return _keeping_highest(problem, size, count, _energies(problem, size, producers))


def extremes(problem: Problem, size: int, count: int, producers: torch.Tensor) -> Pruned:
    """Keeps the units whose norms are furthest from the median, and refits nothing.

    A model can depend on its smallest units as much as on its largest.
    """
    logs = _energies(problem, size, producers).log()
    distances = (logs - logs.median()).abs().masked_fill(logs.isneginf(), -1)  # Zeros go first.
    return _keeping_highest(problem, size, count, distances)


def structprune(problem: Problem, size: int, count: int, producers: torch.Tensor) -> Pruned:
    """Shares the units out by a softmax, and refits both of an MLP's matrices in turns.

    It chooses units as `obs` does, and structprune.py has the rest.
    """
    return obs(problem, size, count, producers)


def refitted(problem: Problem, units: torch.Tensor, size: int) -> torch.Tensor:
    """The weight that uses only these units, fitted by least squares."""
    columns = unit_columns(units, size)
    weight = torch.zeros_like(problem.weight)
    assert problem.hessian is not None
    targets = problem.hessian[columns] @ problem.weight.T
    weight[:, columns] = torch.cholesky_solve(targets, problem.factor(columns)).T
    return weight


def unit_columns(units: torch.Tensor, size: int) -> torch.Tensor:
    return (units[:, None] * size + torch.arange(size, device=units.device)).flatten()


def _energies(problem: Problem, size: int, producers: torch.Tensor) -> torch.Tensor:
    """Each unit's sum of squares, over its rows and its columns."""
    return producers + problem.weight.square().sum(0).view(-1, size).sum(1)


def _keeping_highest(problem: Problem, size: int, count: int, scores: torch.Tensor) -> Pruned:
    left = scores.topk(count).indices.sort().values
    kept = torch.zeros_like(problem.weight[0]).index_fill_(0, unit_columns(left, size), 1)
    return left, problem.weight * kept


def removal_losses(problem: Problem, size: int, step: int) -> list[float]:
    """The loss of removing no units, `step` of them, twice as many, and so on."""
    return [0.0, *(loss for _, loss in removals(problem, size, step))]


class UnitMethod(NamedTuple):
    """A method of structured pruning.

    Attributes:
        prune: Chooses the units that stay, and refits them.
        measure: What the sensitivity analysis records for each layer.
        apportion: Turns the layers' figures into the steps that each gives up, given their mean.
            Without it, the sum of the losses is minimised.
        refit_first: Changes the matrices that make an MLP's units, once those are chosen.
        nests: Whether `prune` only sorts the units, so that the choice is left until loading.
    """

    prune: Callable[[Problem, int, int, torch.Tensor], Pruned]
    measure: Callable[[Problem, int, int], list[float]] = removal_losses
    apportion: Callable[[list[list[float]], float], list[float]] | None = None
    refit_first: Callable[[Mlp, torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    nests: bool = False


UNITS = {
    "obs": UnitMethod(obs),
    "structprune": UnitMethod(structprune, removal_losses, softmax_allocation, refit_first),
    "extremes": UnitMethod(extremes),
    "magnitude": UnitMethod(magnitude),
    "nested": UnitMethod(nested.sort_units, nested.prefix_losses, nests=True),
}
