"""Dividing a decomposition's budget among the matrices, by the loss that each rank buys."""

import math
from collections.abc import Mapping

from compress.decompose.factors import Factors, ladder
from compress.decompose.families import LOW_RANK, ladder_losses
from compress.errors import CompressError
from compress.pipeline.allocate.sensitivity import Measure
from compress.pipeline.plan.assign import Decompositions, match_steps
from compress.pipeline.plan.index import ModelIndex
from compress.recipe import Decompose, Recipe
from compress.solve import Problem
from compress.solve.allocate import allocate

Shapes = Mapping[str, tuple[int, int]]


def rank_measure(index: ModelIndex, recipe: Recipe) -> Measure:
    """What the sensitivity analysis records for `choose_ranks`: the loss of each option."""
    steps = _steps(index, recipe)
    families = {name: step.families for name, step in steps.items() if step.needs_sensitivity}

    def losses(name: str, problem: Problem) -> list[float]:
        offered = families.get(name, ())
        return [loss for each in offered for loss in ladder_losses(each, problem, len(offered) > 1)]

    return Measure(losses, key=("ladders", families), weighs_outputs=True)


def choose_ranks(
    index: ModelIndex, recipe: Recipe, losses: Mapping[str, list[float]]
) -> Decompositions:
    """A matrix that is left out stays dense. Without losses, all shrink by about as much."""
    steps = _steps(index, recipe)
    chosen: dict[str, tuple[Decompose, Factors]] = {}
    for step in recipe.of(Decompose):
        if shapes := {name: index.shape(name) for name in steps if steps[name] is step}:
            found = _at_rank(step.rank, shapes) if step.rank else _by_fraction(step, shapes, losses)
            chosen |= {name: (step, factors) for name, factors in found.items()}
    return chosen


def _steps(index: ModelIndex, recipe: Recipe) -> dict[str, Decompose]:
    steps = recipe.of(Decompose)
    ends = {end: step for step in steps if step.embedding for end in index.ends}
    return match_steps(index, steps) | ends


def _at_rank(rank: int, shapes: Shapes) -> dict[str, Factors]:
    most = max(map(min, shapes.values())) - 1
    if rank > most:
        raise CompressError(f"no matrix would shrink at rank {rank}: give one from 1 to {most}")
    factors = Factors(LOW_RANK, rank)
    return {
        name: factors
        for name, shape in shapes.items()
        if rank < min(shape) and _cost(factors, shape) < math.prod(shape)
    }


def _by_fraction(
    step: Decompose, shapes: Shapes, losses: Mapping[str, list[float]]
) -> dict[str, Factors]:
    ladders = {
        shape: [factors for family in step.families for factors in ladder(family, *shape)]
        for shape in set(shapes.values())
    }
    options = {}
    for name, shape in shapes.items():
        size = math.prod(shape)
        costs = [_cost(factors, shape) for factors in ladders[shape]]
        guessed = [size * (1 - cost / size) ** 2 for cost in costs]
        options[name] = [*zip(costs, losses.get(name) or guessed, strict=True), (size, 0.0)]
    total = sum(map(math.prod, shapes.values()))
    most = 1 - sum(min(each)[0] for each in options.values()) / total
    if step.fraction > most:
        raise CompressError(
            f"{step.spec} can't be met: give a fraction above 0, "
            f"up to {math.floor(100 * most) / 100}"
        )
    chosen = allocate(options, (1 - step.fraction) * total)
    return {n: ladders[shapes[n]][at] for n, at in chosen.items() if at < len(ladders[shapes[n]])}


def _cost(factors: Factors, shape: tuple[int, int]) -> int:
    """The numbers to store. Low-rank factors need the order of the rows too."""
    return factors.numbers(*shape) + (shape[0] if factors.rank else 0)
