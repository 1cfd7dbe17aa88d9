"""Choosing a group's levels, and rounding to the nearest of them."""

import torch
from torch.nn.functional import pad

from compress.formats import Grid, Weight
from compress.kernels import best_candidates
from compress.solve.problem import Problem

# The search passes over the same groups many times, so it takes as many as stay in cache.
GROUP_VALUES = 1 << 18


def nearest(problem: Problem, grid: Grid, *, scale_search: bool = True) -> Weight:
    """Rounds each weight to its nearest level.

    Args:
        problem: The weight. If it has a Hessian, the search weighs errors by the diagonal of that.
        grid: The format to round to.
        scale_search: Whether each group tries several ranges, or just covers its values.
    """
    width = min(grid.group_size, grid.columns)

    def in_groups(rows: torch.Tensor) -> torch.Tensor:
        return pad(rows, (0, -grid.columns % width)).reshape(-1, width).T.contiguous()

    step = max(1, GROUP_VALUES // grid.columns) if problem.weight.is_cpu else grid.rows
    frames = grid.frame(problem.weight).expand(grid.rows, grid.groups)
    codes, params = [], []
    for rows, frame in zip(problem.weight.split(step), frames.split(step), strict=True):
        groups = in_groups(rows)
        if not scale_search:
            found = grid.fit(groups, 1.0, frame.flatten())
        elif problem.hessian is None:
            found = best_params(grid, groups, groups.new_ones(width), frame.flatten())
        else:
            importance = in_groups(problem.importance().expand_as(rows))
            found = best_params(grid, groups, importance, frame.flatten())
        codes.append(grid.encode(groups, found).to(torch.uint8).T.reshape(len(rows), -1))
        params.append(found.unflatten(1, (len(rows), -1)))
    return Weight(grid, grid.pack(torch.cat(codes)[:, : grid.columns], torch.cat(params, 1)))


def best_params(
    grid: Grid, group: torch.Tensor, importance: torch.Tensor, frame: torch.Tensor
) -> torch.Tensor:
    """The params that round group [columns, rows] with the least importance-weighted error."""

    def cost(params: torch.Tensor) -> torch.Tensor:
        squares = grid.round(group, params).sub_(group).square_()
        return importance @ squares if importance.ndim == 1 else squares.mul_(importance).sum(0)

    candidates = grid.candidates(group, importance, frame)
    if candidates.shape[1] == 1:
        return candidates[:, 0]
    if found := best_candidates(grid, group, candidates, importance):
        return found[0]
    return cheapest(torch.stack([cost(params) for params in candidates.unbind(1)]), candidates)[0]


def cheapest(costs: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Each row's best candidate, by costs [candidates, rows], of tensors [n, candidates, rows]."""
    best = costs.nan_to_num_(torch.inf).min(0).indices
    return [tensor.gather(1, best.expand(len(tensor), 1, -1))[:, 0] for tensor in tensors]
