"""Posing the matrices' problems, and handing them to the recipe's methods."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise

import torch

from compress.checkpoint.report import Layer
from compress.errors import CompressError, naming_overflow
from compress.formats import Weight
from compress.pipeline.distributed import Team
from compress.pipeline.layerwise.sharing import Solved, solve_by_rows
from compress.pipeline.plan.assign import Assignment
from compress.pipeline.plan.treatment import Treatment
from compress.solve import Channels, InputProcessing, Layout, Problem, Statistics
from compress.solve.fisher import OutputFisher
from compress.solve.rows import solve_in_bands

ERROR_SAMPLES = 128  # Rows from which a layer's error is estimated.
SLAB_VALUES = 1 << 23  # Of the embedding and the head.


@dataclass(frozen=True)
class Solver:
    """Solves matrices.

    Attributes:
        row_weights: Those of the sensitivity analysis by matrix, if there was one.
        team: The processes that share each solve.
        fishers: The Fisher information at the outputs of the matrices that have it, by name.
    """

    row_weights: Mapping[str, torch.Tensor]
    team: Team
    fishers: Mapping[str, OutputFisher] = field(default_factory=dict)

    def solve_group(
        self,
        matrices: Mapping[str, torch.Tensor],
        assignment: Assignment,
        layouts: Mapping[str, Layout],
        processing: InputProcessing,
        statistics: Statistics | None,
    ) -> dict[str, Solved]:
        """Solves projections with one input: as one taller matrix, where their format allows."""
        first = next(iter(matrices))
        stacks = [matrices] if layouts[first].stacks else [{n: m} for n, m in matrices.items()]
        solved: dict[str, Solved] = {}
        with naming_overflow(first):
            if statistics is not None:
                statistics.finish()
            for stack in stacks:
                name = next(iter(stack))
                solved |= self._solve(
                    stack, assignment[name], layouts[name], processing, statistics
                )
        return solved

    def solve_end(
        self,
        name: str,
        matrix: torch.Tensor,
        treatment: Treatment,
        layout: Layout,
        device: torch.device,
        statistics: Statistics | None = None,
    ) -> Solved:
        """Solves the embedding or the head in slabs, as it can be too large to widen at once."""
        flat = torch.ones(matrix.shape[1], device=device)
        processing = InputProcessing.of(layout, Channels(matrix, flat, flat), flat)

        def solve(solver: Solver, rows: slice) -> Solved:
            slab = {name: matrix[rows].to(device, torch.float32)}
            return solver._solve(slab, treatment, layout, processing, statistics)[name]

        with naming_overflow(name):
            if not layout.stacks:
                return solve(self, slice(None))
            unweighted = replace(self, row_weights={})
            parts = [solve(unweighted, rows) for rows in layout.format.slabs(SLAB_VALUES)]
        error = float(f"{sum(part.layer.error for part in parts) / len(parts):.4g}")
        layer = Layer(name=name, error=error, notes=parts[0].layer.notes)
        return Solved(Weight.stack([part.weight for part in parts]), layer)

    def _solve(
        self,
        matrices: Mapping[str, torch.Tensor],
        treatment: Treatment,
        layout: Layout,
        processing: InputProcessing,
        statistics: Statistics | None,
    ) -> dict[str, Solved]:
        problem = self._problem(matrices, treatment, statistics)

        has_free_rows = treatment.has_free_rows(layout)

        def solve(whole: Problem) -> Weight:
            def some(rows: slice) -> Weight:
                part = whole.with_weight(whole.weight[rows], whole.row_weights, whole.fisher)
                return treatment.solve(part, layout.with_rows(len(part.weight)), processing)

            weight = solve_by_rows(self.team, len(whole.weight), has_free_rows, some)
            return weight.to(whole.weight.device)

        heights = [len(matrix) for matrix in matrices.values()]
        parts = dict(
            zip(matrices, map(problem.with_weight, problem.weight.split(heights)), strict=True)
        )
        in_bands = {
            name: partial(solve_in_bands, fisher=fisher.matrix, tokens=fisher.tokens, solve=solve)
            for name in matrices
            if (fisher := self.fishers.get(name)) and fisher.matrix is not None
        }
        if has_free_rows and in_bands:
            weights = [in_bands.get(name, solve)(part) for name, part in parts.items()]
        else:
            weights = _split(solve(problem), heights)
        pairs = zip(parts.items(), weights, strict=True)
        return {name: _checked(name, weight, part) for (name, part), weight in pairs}

    def _problem(
        self,
        matrices: Mapping[str, torch.Tensor],
        treatment: Treatment,
        statistics: Statistics | None,
    ) -> Problem:
        stacked = torch.cat(list(matrices.values()))
        problem = Problem(stacked)
        if statistics is not None:
            problem = statistics.problem(stacked, treatment.error_correction)
        if treatment.weighs_rows and all(name in self.row_weights for name in matrices):
            weights = torch.cat([self.row_weights[name] for name in matrices])
            problem = replace(problem, row_weights=weights.to(stacked))
        if treatment.weighs_rows and len(matrices) == 1:
            problem = replace(problem, fisher=self.fishers.get(next(iter(matrices))))
        return problem


def _split(weight: Weight, heights: list[int]) -> list[Weight]:
    if len(heights) == 1:
        return [weight]
    return [weight.take(slice(*edges)) for edges in pairwise(accumulate(heights, initial=0))]


def _checked(name: str, weight: Weight, problem: Problem) -> Solved:
    """Makes sure that the weight can be stored, and estimates its error for the report."""
    try:
        weight.check(name)
    except CompressError as error:
        raise CompressError(f"{error}; leave it out with --ignore") from None
    rows = slice(None, None, max(1, len(problem.weight) // ERROR_SAMPLES))
    loss = Problem(problem.weight[rows], problem.hessian).error(weight.take(rows).decode())
    notes = list(dict.fromkeys(problem.notes))
    return Solved(weight, Layer(name=name, error=float(f"{loss:.4g}"), notes=notes))
