"""Rounding column by column, with each column's error made up for by those still to come.

This is GPTQ (Frantar et al., 2022) in the form of LDLQ (Chee et al., 2023), which never inverts H.
"""

import torch

from compress.formats import Grid, Weight
from compress.kernels import best_candidates, round_in_one_launch
from compress.solve.problem import Problem
from compress.solve.pull import Pull
from compress.solve.search import best_params, cheapest

# Wider groups are swept in parts of this many columns, so that most work is in large matmuls.
PART = 128
# Within a part, columns take their feedback one by one only from the last few.
RUN = 16


def sweep(problem: Problem, grid: Grid, *, scale_search: bool = True) -> Weight:
    """Solves a problem on any grid by GPTQ: https://arxiv.org/abs/2210.17323

    Args:
        problem: The weight, and the Hessian of its inputs.
        grid: The format to round to.
        scale_search: Whether each group tries several ranges, or just covers its values.
    """
    groups = _visiting_order(problem.importance(), grid.group_size, grid.span)
    order = torch.cat([columns for _, columns in groups])
    flipped = problem.factor(order.flip(0))
    count = len(order)
    frames = grid.frame(problem.weight).expand(grid.rows, grid.groups)

    errors = problem.weight.T[order].contiguous()  # [columns, rows]: W, becoming W − Ŵ
    codes = torch.empty_like(errors, dtype=torch.uint8)
    params: dict[int, torch.Tensor] = {}
    pull, done = Pull(flipped, errors), 0
    for index, columns in groups:
        end = done + len(columns)
        while done < end:
            stop = min(done + PART, end)
            u, targets = pull.targets(done, stop)
            importance = flipped.diagonal()[count - end : count - done].flip(0).square()
            if index in params:
                candidates = params[index][:, None]
            else:
                group, frame = torch.cat([targets, errors[stop:end]]), frames[:, index]
                if not scale_search:
                    candidates = grid.fit(group, 1.0, frame)[:, None]
                elif stop < end:
                    candidates = best_params(grid, group, importance, frame)[:, None]
                else:
                    candidates = grid.candidates(group, importance, frame)
            rounded, params[index] = _round_with_feedback(grid, targets, candidates, u)
            codes[done:stop] = rounded
            errors[done:stop] -= grid.levels(rounded, params[index])
            done = stop

    by_group = torch.stack([params[index] for index in range(len(groups))], dim=-1)
    return Weight(grid, grid.pack(codes[order.argsort()].T, by_group))


def _visiting_order(
    importance: torch.Tensor, width: int, span: int
) -> list[tuple[int, torch.Tensor]]:
    """Groups by falling importance, and likewise each one's spans, so both stay contiguous."""
    runs = importance.view(-1, span).amax(1).repeat_interleave(span).split(width)
    peaks = torch.stack([run.max() for run in runs])
    return [
        (index, index * width + runs[index].argsort(descending=True, stable=True))
        for index in peaks.argsort(descending=True, stable=True).tolist()
    ]


def _round_with_feedback(
    grid: Grid, targets: torch.Tensor, candidates: torch.Tensor, u: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes for targets [columns, rows], and their params.

    All candidates [count, n, rows] are swept, and each row keeps the one whose error
    came out least. Feedback moves the values, so no search beforehand could know which that is.
    """
    if grid.span > 1:
        return _round_spans(grid, targets, candidates, u)
    feedback, weights = (u / u.diagonal()[:, None]).T.contiguous(), u.diagonal() ** -2
    given = grid, targets, candidates, weights, feedback
    params, errors = best_candidates(*given) or _side_by_side(*given)
    return grid.encode(targets.addmm(feedback, errors, alpha=-1), params), params


def _round_spans(
    grid: Grid, targets: torch.Tensor, candidates: torch.Tensor, u: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same for columns that are coded together, whose feedback is within the search."""
    wanted, params = targets.repeat(1, candidates.shape[1]), candidates.flatten(1)
    codes, costs = torch.empty_like(wanted), torch.zeros_like(wanted[0])
    for start in range(0, len(targets), grid.span):
        span, later = slice(start, start + grid.span), slice(start + grid.span, None)
        whitening = u[span, span].inverse().T
        codes[span] = grid.encode_span(wanted[span], params, whitening)
        errors = whitening @ (wanted[span] - grid.levels(codes[span], params))
        wanted[later].addmm_(u[span, later].T, errors, alpha=-1)
        costs += errors.square_().sum(0)
    shape = candidates.shape[1:]
    codes, params = cheapest(costs.view(shape), codes.unflatten(1, shape), candidates)
    return codes, params


def _side_by_side(
    grid: Grid,
    targets: torch.Tensor,
    candidates: torch.Tensor,
    weights: torch.Tensor,
    feedback: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """What `best_candidates` gives, for any grid and device."""
    errors, params = targets.repeat(1, candidates.shape[1]), candidates.flatten(1)
    is_done = round_in_one_launch(grid, errors, feedback, params)
    for start in () if is_done else range(0, len(targets), RUN):
        run = errors[start : start + RUN]
        run.addmm_(feedback[start : start + RUN, :start], errors[:start], alpha=-1)
        for column, error in enumerate(run, start):
            error.addmv_(errors[start:column].T, feedback[column, start:column], alpha=-1)
            error -= grid.round(error, params)
    costs = (weights @ errors.square()).view(candidates.shape[1:])
    errors, params = cheapest(costs, errors.unflatten(1, costs.shape), candidates)
    return params, errors
