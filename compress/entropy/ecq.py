"""Entropy-coded quantization: a fine grid without groups or clipping, and a coder for the bits.

With error feedback, the loss is the sum of (row's weight) · R²ⱼⱼ · (rounding error)². For a given
rate it is least when every term is alike, so weight (i, j) has the step c / (√weightᵢ · Rⱼⱼ), and
c is searched until the coded size is the one asked for. Feedback between the rows lowers their
weights, as that between the columns does Rⱼⱼ.
"""

import math
from dataclasses import replace

import torch
from pydantic import Field

from compress.entropy.codec import coded_size
from compress.formats import Integer, Scattered, Sum, Transform, Transformed, Weight
from compress.formats.bits import pack_bits
from compress.solve import Layout, Options, Problem, register_method
from compress.solve.feedback import Feedback
from compress.solve.rows import Bands

FEWEST_BITS, MOST_BITS = 1.5, 8.0
RARE = 1e-3  # The fraction of codes that may be too large for the fixed width.
MOST_OUTLIERS = (
    0.01  # Even at 8 bits. A finer grid than that would be slow, so the rate stays lower.
)
TOLERANCE = 0.006  # In bits a weight, below what is asked for.
TRIES = 8
GAUSSIAN = 0.5 * math.log2(2 * math.pi * math.e)
# Steps are powers of 2 to the power of these, so that they cost a few bits each.
ROW_NOTCH, COLUMN_NOTCH = 0.25, 0.25


class EcqOptions(Options):
    bits: float = Field(default=4.25, ge=FEWEST_BITS, le=MOST_BITS)  # On disk, tables included.


def _unshaped(layout: Layout, options: EcqOptions) -> Layout | None:
    leaf = layout.leaf
    if not isinstance(leaf, Integer) or layout.inputs or layout.outliers:
        return None
    by_row = Integer(rows=leaf.rows, columns=leaf.columns, group_size=leaf.columns, bits=8)
    return Layout(by_row, is_bound=True, coded_bits=options.bits)


DEFAULTS = {"channel_scaling": 0}


@register_method(
    "ecq", scheme="W8A16", adapt=_unshaped, defaults=DEFAULTS, weighs_rows=True, recommended=True
)
def ecq(problem: Problem, grid: Integer, options: EcqOptions) -> Weight:
    """Rounds to a fine grid with error feedback, sized for the entropy coder."""
    feedback, fisher, bands = Feedback(problem), problem.fisher, None
    if fisher and fisher.matrix is not None:
        bands = Bands(problem.weight, fisher.matrix, fisher.tokens)
        left, whole = bands.costs()
        problem = replace(problem, row_weights=problem.row_importance() * left / whole)
    rows, columns = _steps(problem, feedback)
    # Rates fall by one bit for each octave of the step, or by less when they are low.
    octave = _rate(problem.weight, rows, columns) - options.bits + 0.1
    first = best = None
    over = under = None  # The nearest tries on each side, as their octave and their miss.
    for attempt in range(2 * TRIES):
        scales = (rows * 2**octave).clamp(2.0**-24, 60000).half()
        weight = _stored(_codes(problem, feedback, bands, scales.float(), columns), scales, columns)
        miss = 8 * coded_size(weight) / grid.size - options.bits + TOLERANCE / 2
        miss = max(miss, math.log2(_outlier_fraction(weight) / MOST_OUTLIERS + 1e-9) / 8)
        first = first or weight
        if miss <= TOLERANCE / 2:
            best, under = weight, (octave, miss)
        else:
            over = octave, miss
        if best is not None and (abs(miss) <= TOLERANCE / 2 or attempt >= TRIES):
            return best
        if over and under:
            position = min(0.9, max(0.1, over[1] / (over[1] - under[1])))
            octave = over[0] + position * (under[0] - over[0])
        else:
            octave += max(-1, min(1, miss)) * (1 + 0.2 * attempt)
    if best is None:
        problem.notes.append(
            "the matrix is too small for the rate asked for, so it takes more bits"
        )
    return best or first or weight


@register_method("ecq-rtn", needs_data=False, scheme="W8A16", adapt=_unshaped)
def ecq_without_data(problem: Problem, grid: Integer, options: EcqOptions) -> Weight:
    """Rounds to a fine grid without data, sized for the entropy coder."""
    return ecq(replace(problem, hessian=None), grid, options)


def rate_at_unit_loss(problem: Problem) -> float:
    """The rate, in bits a weight, at which c is 1.

    At b bits, each weight adds 4^(rate − b) / 24 to the KL.
    """
    rate = _rate(problem.weight, *_steps(problem, Feedback(problem)))
    return rate + 0.5 * math.log2(max(problem.row_gain, 1e-3))


def _steps(problem: Problem, feedback: Feedback) -> tuple[torch.Tensor, torch.Tensor]:
    def notched(weights: torch.Tensor, notch: float) -> tuple[torch.Tensor, torch.Tensor]:
        octaves = -0.5 * weights.clamp(min=1e-30).log2()
        middle = octaves.median()
        return (((octaves - middle).clamp(-8, 6) / notch).round() * notch).exp2(), middle.exp2()

    rows, row_unit = notched(problem.row_importance(), ROW_NOTCH)
    columns, column_unit = notched(feedback.importance(), COLUMN_NOTCH)
    return rows * row_unit * column_unit, columns.bfloat16().float()


def _outlier_fraction(weight: Weight) -> float:
    return len(weight.tensors.get("extra_places", ())) / weight.format.size


def _rate(weight: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> float:
    squares = (weight / columns).square_()
    by_row = squares.mean(1).clamp(min=1e-30)
    by_column = squares.div_(by_row[:, None]).mean(0).clamp(min=1e-4)
    by_row = by_row.clamp(min=1e-4 * float(by_row.mean()))
    return GAUSSIAN + float((by_row.sqrt() / rows).log2().mean() + 0.5 * by_column.log2().mean())


def _codes(
    problem: Problem,
    feedback: Feedback,
    bands: Bands | None,
    by_row: torch.Tensor,
    columns: torch.Tensor,
) -> torch.Tensor:
    """The multiples of their steps that the weights are rounded to."""
    by_column, rounded = columns.tolist(), torch.empty_like(problem.weight)

    def round(rows: torch.Tensor | slice, targets: torch.Tensor) -> torch.Tensor:
        scales = by_row[rows]

        def nearest(column: int, values: torch.Tensor) -> torch.Tensor:
            step = scales * by_column[column]
            return values.div_(step).round_().mul_(step)

        rounded[rows] = band = feedback.run(nearest, targets)
        return band

    if bands:
        bands.run(round)
    else:
        round(slice(None), problem.weight)
    return rounded.div_(columns).div_(by_row[:, None]).round_()


def _stored(codes: torch.Tensor, scales: torch.Tensor, columns: torch.Tensor) -> Weight:
    by_row = scales.float()
    sizes = (codes + 0.5).abs_()
    bits = next((b for b in range(2, 8) if (sizes > 2 ** (b - 1)).sum() <= RARE * codes.numel()), 8)
    half = 2 ** (bits - 1)
    count, width = codes.shape
    (places,) = (sizes.flatten() > half).nonzero(as_tuple=True)
    clipped = codes.clamp(-half, half - 1)
    format = Integer(rows=count, columns=width, group_size=width, bits=bits)
    packed = pack_bits((clipped + half).to(torch.uint8), bits)
    weight = Weight(format, {"codes": packed, "scales": scales[:, None]})
    if len(places):
        rest = (codes.flatten()[places] - clipped.flatten()[places]) * by_row[places // width]
        weight = Sum.around(weight, Scattered.holding(places, rest.half(), count, width))
    return Transformed.around(weight, node_tensors=Transform(columns).tensors())
