"""BitStack (Wang et al., 2024): each level holds a sign for each weight, and a low-rank magnitude.

The paper fits each level to what the ones before it left. A level then removes ever less, since the
largest weights are never reached. Here the magnitudes fall in fixed ratios. A weight's signs are
chosen together, with error feedback for every number of levels that may be loaded.

Paper: https://arxiv.org/abs/2410.23918
"""

from collections.abc import Mapping
from itertools import accumulate
from operator import mul

import torch
from pydantic import Field

from compress.formats import Integer, Stack, Tensors, Weight
from compress.formats.bits import pack_bits
from compress.solve import Layout, Options, Problem, register_method
from compress.solve.pull import Pull

# Each level's magnitude, over the weights' mean one. Ratios above a half let levels overlap, which
# leaves the feedback a choice, and lets the last ones reach further out.
MAGNITUDES = tuple(accumulate((1.8, 0.52, 0.52, 0.52, 0.55, 0.58, 0.6, 0.6), mul))
REACH = 1.15 * sum(MAGNITUDES)  # A little clipping pays.
MOST_WIDENING = 4.0
EMPHASIS = 3.0  # A level's squared error counts this many times that of the level before.
PART = 64  # Columns that take their feedback one by one.


class StackOptions(Options):
    rank: int = Field(default=1, ge=1, le=16)  # Of the magnitudes. Rotated weights need no more.


def _stacked(layout: Layout, options: StackOptions) -> Layout | None:
    """Plans a level for each bit of the scheme."""
    leaf = layout.leaf
    if not (isinstance(leaf, Integer) and leaf.symmetric) or layout.inputs or layout.outliers:
        return None
    rank = min(options.rank, leaf.rows, leaf.columns)
    stack = Stack(rows=leaf.rows, columns=leaf.columns, rank=rank, gains=(0.0,) * leaf.bits)
    return Layout(stack, by_matrix=True)


# The error of earlier layers depends on the size that is loaded, so it can't be corrected.
DEFAULTS = {"rotate": True, "channel_scaling": 0.5, "error_correction": 0}


@register_method(
    "bitstack", scheme="W8A16", adapt=_stacked, defaults=DEFAULTS, weighs_rows=True, trainable=False
)
def bitstack(problem: Problem, stack: Stack, options: StackOptions) -> Weight:
    """Stores levels of signs, of which compress.load(max_size=) reads as many as fit."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        u, s, v = torch.svd_lowrank(problem.weight.abs(), stack.rank + 4)
    left, right = (u * s)[:, : stack.rank], v.T[: stack.rank]
    # A row's levels must reach its largest weights, which may be those that make a sink.
    peaks = (problem.weight / (left @ right)).nan_to_num_(0, 0, 0).abs_().amax(1, keepdim=True)
    left = (left * (peaks / REACH).clamp(1, MOST_WIDENING)).bfloat16()
    magnitudes = v.new_tensor(MAGNITUDES[: len(stack.gains)])
    rights = (magnitudes[:, None, None] * right).bfloat16()
    negative, losses = _signs(problem, left.float(), rights.float())
    tensors: Tensors = {}
    for level, right in enumerate(rights):
        signs = pack_bits(negative[level].to(torch.uint8), 1)
        tensors |= {f"signs_{level}": signs, f"left_{level}": left.clone()}
        tensors[f"right_{level}"] = right.clone(memory_format=torch.contiguous_format)
    gains = (-losses.diff() / stack.first(1).nbytes).clamp(min=0).cummin(0).values.tolist()
    falling = tuple(float(f"{gain:.3g}") for gain in (gains[:1] or [0.0]) + gains)
    return Weight(stack.model_copy(update={"gains": falling}), tensors)


def _signs(
    problem: Problem, left: torch.Tensor, rights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Where each level is negative, as [levels, rows, columns], and the loss after each level."""
    levels, (rows, columns), device = len(rights), problem.weight.shape, left.device
    bits = torch.arange(1 << levels, device=device)[:, None] >> torch.arange(levels, device=device)
    patterns = 1.0 - 2 * (bits & 1)  # [2^levels, levels]
    sums = (patterns * left.new_tensor(MAGNITUDES[:levels])).cumsum(1) / MAGNITUDES[0]
    emphasised = sums * EMPHASIS ** torch.arange(levels, device=device)
    squares = (emphasised * sums).sum(1)

    order = problem.importance().argsort(descending=True, stable=True)
    errors = problem.weight.T[order].repeat(1, levels)  # [columns, levels · rows]
    pull = Pull(problem.factor(order.flip(0)), errors)
    negative = torch.empty(columns, levels, rows, dtype=torch.bool, device=device)
    losses = left.new_zeros(levels * rows)
    for start in range(0, columns, PART):
        u, targets = pull.targets(start, min(start + PART, columns))
        feedback = (u / u.diagonal()[:, None]).T
        for at, column in enumerate(order[start : start + PART].tolist()):
            target = targets[at].addmv_(targets[:at].T, feedback[at, :at], alpha=-1)
            sizes = rights[:, :, column] @ left.T  # [levels, rows]
            ratios = (target.view(levels, rows) / sizes[0]).nan_to_num_(0, 0, 0)
            signs = patterns[squares.addmm(ratios.T, emphasised.T, alpha=-2).min(1).indices].T
            values = (signs * sizes).cumsum(0).flatten()
            negative[column] = signs < 0
            errors[start + at] -= values
            target -= values
        losses += u.diagonal() ** -2 @ targets.square()
    return negative.permute(1, 2, 0), losses.view(levels, rows) @ problem.row_importance()


def levels_within(stacks: Mapping[str, Stack], room: int) -> dict[str, Stack]:
    """Cuts each stack to its first level, plus the most useful levels that fit in `room` bytes.

    More room only ever adds levels.
    """
    counts = dict.fromkeys(stacks, 1)
    levels = [(gain, name) for name, stack in stacks.items() for gain in stack.gains[1:]]
    for _, name in sorted(levels, key=lambda level: -level[0]):
        room -= stacks[name].first(1).nbytes
        if room < 0:
            break
        counts[name] += 1
    return {name: stacks[name].first(count) for name, count in counts.items()}
