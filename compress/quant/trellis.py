"""Trellis coding with error feedback, in the manner of QTIP (Tseng et al., 2024) and EXL3.

The inputs are rotated, which makes the weights Gaussian. QTIP feeds errors back only between its
tiles. Here each surviving path has its own feedback too, so none is lost within a path.

Paper: https://arxiv.org/abs/2406.11235
"""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from compress.formats import Integer, Trellis, Weight
from compress.formats.bits import pack_bits
from compress.formats.trellis import LEVELS, SEGMENT, STRIDE
from compress.kernels.viterbi import best_paths
from compress.solve import Layout, Options, Problem, register_method
from compress.solve.pull import Pull

# Multiples of the scale that suits Gaussian weights. More levels make clipping cost more.
STRETCHES = {2: (1.02,), 3: (1.02,), 4: (0.98, 1.07), 5: (0.98, 1.1)}
# A row whose weight lies in one block of the rotation, such as one head, is clipped by those. So
# one that loses this many times the median relative loss tries wider levels too.
CLIPPED = 1.5
WIDER = (1.3, 1.7, 2.2, 3.0, 4.0)
SLAB_VALUES = 1 << 22
GPU_SLAB_VALUES = 1 << 25  # There, each slab costs the same number of launches.


def _coded(layout: Layout, options: Options) -> Layout | None:
    leaf = layout.leaf
    if not (isinstance(leaf, Integer) and leaf.symmetric and leaf.bits in LEVELS):
        return None
    group = leaf.group_size if leaf.group_size % SEGMENT == 0 else leaf.columns
    coded = Trellis(rows=leaf.rows, columns=leaf.columns, bits=leaf.bits, group_size=group)
    return replace(layout, leaf=coded)


@register_method(
    "trellis",
    adapt=_coded,
    defaults={"rotate": True, "channel_scaling": 0.3},
    by_row=True,
    recommended=True,
)
def trellis(problem: Problem, format: Trellis, options: Options) -> Weight:
    """Searches for the best path through twice as many levels as its bits can name."""
    paths = _paths(problem.importance())
    order = torch.cat(paths)
    flipped = problem.factor(order.flip(0))

    def solve(rows: torch.Tensor, stretches: tuple[float, ...]) -> tuple[torch.Tensor, ...]:
        """Each row's codes, scales and loss, at the stretch that suits it best."""
        tried = rows.new_tensor(stretches)[:, None, None] * _fitting_scales(rows, format)
        scales = tried.half().flatten(0, 1)
        steps = format.by_column(scales).T[order]
        codes, losses = _follow(rows.T[order].repeat(1, len(tried)), steps, flipped, paths, format)
        best = losses.view(-1, len(rows)).argmin(0) * len(rows)
        best += torch.arange(len(rows), device=best.device)
        return codes[order.argsort()[:, None], best].T, scales[best], losses[best]

    usual = STRETCHES[format.bits]
    parts = []
    slab_values = GPU_SLAB_VALUES if problem.weight.is_cuda else SLAB_VALUES
    for rows in problem.weight.split(max(1, slab_values // format.columns)):
        codes, scales, losses = solve(rows, usual)
        relative = losses / rows.square().sum(1)
        if (clipped := relative > CLIPPED * relative.nanmedian()).any():
            codes[clipped], scales[clipped], _ = solve(rows[clipped], usual + WIDER)
        tensors = {"codes": pack_bits(codes, format.bits), "scales": scales}
        parts.append(Weight(format.with_rows(len(rows)), tensors))
    return Weight.stack(parts)


def _paths(importance: torch.Tensor) -> list[torch.Tensor]:
    """The columns of each path through the trellis, with the most important path first."""
    segments = torch.arange(len(importance), device=importance.device).split(SEGMENT)
    paths = [part[first::STRIDE] for part in segments for first in range(min(STRIDE, len(part)))]
    peaks = torch.stack([importance[path].max() for path in paths])
    return [paths[index] for index in peaks.argsort(descending=True, stable=True).tolist()]


def _fitting_scales(rows: torch.Tensor, format: Trellis) -> torch.Tensor:
    width = min(format.group_size, format.columns)
    squares = pad(rows.square(), (0, -format.columns % width), value=torch.nan)
    return squares.unflatten(1, (-1, width)).nanmean(2).sqrt() / LEVELS[format.bits][1]


def _follow(
    errors: torch.Tensor,
    steps: torch.Tensor,
    flipped: torch.Tensor,
    paths: list[torch.Tensor],
    format: Trellis,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Solves each path in turn, and returns the codes and each row's loss.

    `errors` [columns, rows] starts as W, and becomes W − Ŵ.
    """
    codes = torch.empty_like(errors, dtype=torch.uint8)
    losses = torch.zeros_like(errors[0])
    pull, done = Pull(flipped, errors), 0
    for path in paths:
        span = slice(done, done + len(path))
        (u, targets), step = pull.targets(done, span.stop), steps[done]
        in_steps = torch.where(step > 0, targets / step, 0)
        feedback = u / u.diagonal()[:, None]
        codes[span], levels, loss = best_paths(in_steps, feedback, u.diagonal() ** -2, format.bits)
        errors[span] -= levels * step
        losses = losses + loss * step**2
        done = span.stop
    return codes, losses
