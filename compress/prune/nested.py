"""Sorting an MLP's units so that each prefix is a model, as Once-for-All does (Cai et al., 2020).

Nothing is refitted, since a refit for one width would spoil the others. The paper sorts by the norm
of a unit's weights, and ours by the error that its absence adds.

Paper: https://arxiv.org/abs/1908.09791
"""

import torch

from compress.solve import Problem

ROUNDS = 128  # A round's units are scored together.


def sort_units(
    problem: Problem, size: int, count: int, producers: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Sorts the units, so that compress.load(max_size=) can leave out the last ones."""
    return _removals(problem)[0].flip(0), problem.weight


def prefix_losses(problem: Problem, size: int, step: int) -> list[float]:
    """The loss without the last 0, `step`, 2 · `step`, ... units."""
    return [0.0, *_removals(problem)[1][step - 1 : -1 : step].tolist()]


def _removals(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    """The units in the order in which they go, and the loss after each."""
    assert problem.hessian is not None
    weight = problem.weighed(problem.weight)
    # Removing a set of units loses half the sum of this, over that set's rows and columns.
    pairs = weight.T @ weight * problem.hessian
    costs, order = pairs.diagonal().clone(), []
    for count in map(len, costs.tensor_split(min(ROUNDS, len(costs)))):
        order.append(costs.argsort(stable=True)[:count])
        costs += 2 * pairs[order[-1]].sum(0)
        costs[order[-1]] = torch.inf
    units = torch.cat(order)
    ordered = pairs[units[:, None], units]
    return units, (ordered.tril().sum(1) - ordered.diagonal() / 2).cumsum(0)
