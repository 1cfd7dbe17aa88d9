"""All that a recipe does to one matrix: decomposing, pruning and quantizing, in that order."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from compress.decompose.factors import Factors
from compress.decompose.families import factorize
from compress.errors import CompressError
from compress.formats import Dense, Grid, Lossless, Masked, Weight
from compress.formats.k_quants import KQuant
from compress.prune.masks import MASKS
from compress.recipe import Decompose, Prune, Quantize
from compress.recipe.quantize import FITTED, TYPICAL_SHAPE
from compress.solve import Channels, InputProcessing, Layout, Problem
from compress.solve.channels import balancing_scales, fitted_scales
from compress.solve.compose import solve_layout
from compress.solve.masked import solve_kept

TYPICAL_PEAK = 4.0  # Of an input channel, over its root mean square.


@dataclass(frozen=True, eq=False)
class Treatment:
    """The steps that apply to one matrix.

    Attributes:
        dtype: That of values that are not quantized.
        quantize: The quantizing step, if any.
        sparsity: The step that prunes single weights, if any.
        decomposition: The decomposing step, if any.
        factors: The shape that was chosen for the decomposition.
        is_exact: Whether the source's bits are kept, in the lossless format.
        stores_scales: Whether channel scales that no neighbour can take may be stored. Most other
            engines have no place for them.
    """

    dtype: torch.dtype
    quantize: Quantize | None = None
    sparsity: Prune | None = None
    decomposition: Decompose | None = None
    factors: Factors | None = None
    is_exact: bool = False
    stores_scales: bool = True

    def __post_init__(self) -> None:
        if self.quantize and (self.sparsity or self.factors):
            _check_can_follow(self.quantize, bool(self.sparsity), bool(self.factors))

    @property
    def steps(self) -> list[Decompose | Prune | Quantize]:
        return [step for step in (self.decomposition, self.sparsity, self.quantize) if step]

    @property
    def key(self) -> object:
        """Projections with one input and one key share their input processing."""
        return id(self.quantize), id(self.sparsity), id(self.decomposition)

    @property
    def needs_hessian(self) -> bool:
        shaping = [step.needs_data for step in (self.sparsity, self.decomposition) if step]
        return any(shaping) or bool(self.quantize and self.quantize.solver.needs_data)

    @property
    def needs_data(self) -> bool:
        return self.needs_hessian or bool(self.quantize and self.quantize.needs_data)

    @property
    def error_correction(self) -> float:
        return self.steps[0].error_correction if self.needs_hessian else 0.0

    @property
    def weighs_rows(self) -> bool:
        by_ranks = self.decomposition and self.decomposition.needs_sensitivity
        return bool(by_ranks or (self.quantize and self.quantize.solver.weighs_rows))

    @property
    def weighs_outputs(self) -> bool:
        """Whether it has use for the gradients at its outputs."""
        if self.decomposition and self.decomposition.needs_sensitivity:
            return True
        step = self.quantize
        is_able = step and step.solver.needs_data and (step.solver.by_row or self.weighs_rows)
        return bool(step and is_able and step.weigh_outputs)

    @property
    def scales_channels(self) -> bool:
        return bool(self.quantize and self.quantize.scales_channels and not self.factors)

    def layout(self, rows: int, columns: int, is_down: bool = False) -> Layout:
        """The tree of formats that it makes of such a matrix."""
        if self.is_exact:
            return Layout(Lossless(rows=rows, columns=columns))
        if self.factors:
            each = self._of_factors
            format = self.factors.format(rows, columns, lambda *shape: each.layout(*shape).format)
            return Layout(format, by_matrix=True)
        layout = self._quantized(rows, columns, is_down)
        pattern = self.sparsity and self.sparsity.pattern
        if not (self.sparsity and pattern and pattern.fits(columns)):
            return layout
        values = self._quantized(rows, pattern.kept(columns), is_down).leaf
        return replace(layout, leaf=pattern.format(values, columns), permuted=self.sparsity.permute)

    def has_free_rows(self, layout: Layout) -> bool:
        """Whether some rows, solved alone, come out as they would among the rest."""
        if not (self.quantize and self.quantize.solver.by_row and layout.stacks):
            return False
        return all(spec.by_row for spec in layout.leaf.specs().values())

    def scales(self, channels: Channels, layout: Layout, is_scaled: bool) -> torch.Tensor:
        """The factors for the input channels, which are 1 unless `is_scaled`."""
        step = self.quantize
        if step and step.solver.scale and is_scaled:
            if isinstance(layout.leaf, Masked):  # Scales come first, so they are for whole rows.
                whole = step.layout(layout.leaf.rows, layout.leaf.columns).leaf
                layout = replace(layout, leaf=whole)
            return step.solver.scale(channels, layout, step.method_options())
        strength = step.channel_scaling if step and is_scaled else 0
        if strength != FITTED:
            return balancing_scales(channels, float(strength))
        leaf = layout.leaf
        noise = leaf.input_noise if isinstance(leaf, KQuant) else 0.0
        return fitted_scales(channels, getattr(leaf, "group_size", leaf.columns), noise)

    def arrange(self, channels: Channels, layout: Layout) -> tuple[torch.Tensor | None, Layout]:
        """The order of the input channels, if they are permuted, and the layout for it."""
        if self.sparsity and self.sparsity.pattern and layout.permuted:
            return self.sparsity.pattern.order(channels), layout
        if self.quantize and self.quantize.solver.arrange:
            return self.quantize.solver.arrange(channels, layout, self.quantize.method_options())
        return None, layout

    def solve(self, problem: Problem, layout: Layout, processing: InputProcessing) -> Weight:
        if not (self.factors and self.decomposition):
            return solve_layout(problem, layout, processing, partial(self._solve_leaf, layout))
        if not self.decomposition.calibrated:
            problem = Problem(problem.weight, notes=problem.notes)
        return factorize(problem, self.factors, self._of_factors.solve_alone)

    def prepare_alone(self, problem: Problem) -> tuple[Layout, InputProcessing]:
        """For a matrix that has no neighbour, and whose inputs are known only by their Hessian."""
        layout = self.layout(*problem.weight.shape)
        energy = problem.importance()
        channels = Channels(problem.weight, energy, TYPICAL_PEAK * energy.sqrt())
        scales = self.scales(channels, layout, layout.has_transform)
        order, layout = self.arrange(channels.scaled(scales), layout)
        return layout, InputProcessing.of(layout, channels, scales, order)

    def solve_alone(self, problem: Problem) -> Weight:
        return self.solve(problem, *self.prepare_alone(problem))

    @property
    def _of_factors(self) -> "Treatment":
        return replace(self, decomposition=None, factors=None)

    def _quantized(self, rows: int, columns: int, is_down: bool) -> Layout:
        if self.quantize:
            return self.quantize.layout(rows, columns, is_down)
        values = torch.empty(rows, columns, dtype=self.dtype, device="meta")
        return Layout(Dense.holding(values).format)

    def _solve_leaf(self, layout: Layout, problem: Problem) -> Weight:
        leaf, step = layout.leaf, self.quantize

        def store(problem: Problem) -> Weight:
            if step is None:
                return Dense.holding(problem.weight.to(self.dtype).contiguous())
            format = leaf.values if isinstance(leaf, Masked) else leaf
            return step.solver.solve(problem, format, step.method_options())

        if not (isinstance(leaf, Masked) and self.sparsity and self.sparsity.pattern):
            return store(problem)
        mask, weight = MASKS[self.sparsity.method](problem, self.sparsity.pattern)
        hessian = problem.hessian if step and step.solver.needs_data else None
        pruned = Problem(weight, hessian, problem.notes, problem.row_weights)
        if step and step.solver.masked:
            return step.solver.masked(pruned, mask, leaf)
        return solve_kept(pruned, mask, leaf, store)


def _check_can_follow(step: Quantize, is_pruned: bool, is_decomposed: bool) -> None:
    layout, reason = step.layout(*TYPICAL_SHAPE), None
    if layout.is_bound or layout.by_matrix:
        reason = "fits its format to a whole matrix"
    elif layout.permuted:
        reason = "reorders the input channels"
    elif is_pruned and step.solver.adapt and not isinstance(layout.leaf, Grid):
        reason = "codes neighbouring weights together"
    elif is_pruned and isinstance(layout.leaf, Grid) and layout.leaf.span > 1:
        raise CompressError(
            f"{step.scheme} can't follow pruning, as it codes neighbouring weights together: "
            "use another scheme"
        )
    if reason:
        earlier = "pruning" if is_pruned else "decomposition"
        raise CompressError(f"{step.method} can't follow {earlier}, as it {reason}: use another")
    if is_decomposed and layout.inputs and layout.inputs.static:
        raise CompressError(f"factors can't have the static scale of {step.scheme}: use another")
