"""What an option would cost in the model's KL, without solving for it."""

from functools import cached_property

import torch

from compress.formats import Format, Grid, Transform, Trellis
from compress.kernels.linalg import product
from compress.pipeline.plan.treatment import Treatment
from compress.prune.pattern import Pattern
from compress.quant.trellis import trellis
from compress.solve import Channels, Options, Problem
from compress.solve.feedback import Feedback
from compress.solve.search import nearest

SAMPLED_VALUES = 1 << 15
# Rounding two factors costs about this much more than rounding the matrix at the same width.
FACTORS_ROUNDING = 1.5


def _folded(problem: Problem, treatment: Treatment) -> Transform | None:
    """The channel scales that a neighbour is likely to take."""
    if not treatment.scales_channels:
        return None
    energy, unexplained = problem.importance(), Feedback(problem).importance()
    channels = Channels(problem.weight, energy, energy.sqrt(), unexplained, problem.row_weights)
    return Transform(treatment.scales(channels, treatment.layout(*problem.weight.shape), True))


class LossEstimator:
    """Estimates for one matrix. With error feedback, rounding leaves ½ Σ gᵢ · R²ⱼⱼ · errorᵢⱼ²."""

    def __init__(self, problem: Problem, usual: Treatment) -> None:
        """All roundings are taken to have the transform of `usual`."""
        transform = usual.prepare_alone(problem)[1].transform or _folded(problem, usual)
        self._plain = problem
        self._problem = problem.transformed(transform) if transform else problem
        self._columns = Feedback(self._problem).importance()
        weight = self._problem.weight
        # Some rows stand for all, drawn by their part in the loss.
        parts = problem.row_importance() * (weight.square() @ self._columns)
        count = max(8, SAMPLED_VALUES // weight.shape[1])
        marks = (torch.arange(count).to(parts) + 0.5) / count * parts.sum()
        self._sample = weight[torch.searchsorted(parts.cumsum(0), marks).clamp(max=len(weight) - 1)]
        self._whole = 0.5 * float(parts.sum())
        # Many options differ only in their bits, and share these.
        self._errors: dict[Format, float] = {}
        self._pruned: dict[Pattern, float] = {}
        self._left: dict[int, float] = {}

    def loss(self, treatment: Treatment) -> float:
        assert treatment.quantize
        layout = treatment.quantize.layout(*self._problem.weight.shape)
        relative = self._relative_error(layout.leaf.with_rows(len(self._sample)))
        if treatment.factors:
            dropped = (
                self._plain.row_importance() @ self._components[:, treatment.factors.rank :] ** 2
            )
            return 0.5 * float(dropped.sum()) + FACTORS_ROUNDING * relative * self._whole
        if layout.rank:
            return relative * self._without(layout.rank)
        loss = relative * self._whole
        if treatment.sparsity and treatment.sparsity.pattern:
            loss += self._pruning(treatment.sparsity.pattern)
        return loss * self._plain.row_gain if treatment.weighs_outputs else loss

    def _relative_error(self, leaf: Format) -> float:
        if leaf not in self._errors:
            sample, problem = self._sample, Problem(self._sample)
            assert isinstance(leaf, Grid | Trellis)
            found = (
                nearest(problem, leaf)
                if isinstance(leaf, Grid)
                else trellis(problem, leaf, Options())
            )
            errors = (found.decode() - sample).square() @ self._columns
            energies = (sample.square() @ self._columns).clamp(min=1e-30)
            self._errors[leaf] = float((errors / energies).mean())
        return self._errors[leaf]

    def _pruning(self, pattern: Pattern) -> float:
        """An upper bound on the loss of pruning, since the kept values are refitted."""
        if pattern not in self._pruned:
            losses = self._plain.weight.square() * self._plain.importance()
            by_row = (losses * ~pattern.mask(losses)).sum(1)
            self._pruned[pattern] = 0.5 * float(self._plain.row_importance() @ by_row)
        return self._pruned[pattern]

    def _without(self, rank: int) -> float:
        """The size of what is left to round, once a correction has taken its part."""
        if rank not in self._left:
            left, weight = torch.linalg.qr(self._components[:, :rank]).Q, self._problem.weight
            rest = weight.addmm(left, left.T @ weight, alpha=-1).square_()
            self._left[rank] = 0.5 * float(self._plain.row_importance() @ rest @ self._columns)
        return self._left[rank]

    @cached_property
    def _components(self) -> torch.Tensor:
        """U Σ of the whitened weight, the largest first."""
        whitened = product(self._plain.weight, self._plain.factor().T)
        if len(whitened) > whitened.shape[1]:
            right = torch.linalg.eigh(product(whitened.T, whitened.T)).eigenvectors.flip(1)
            return product(whitened, right.T)
        energies, left = torch.linalg.eigh(product(whitened, whitened))
        return (left * energies.clamp(min=0).sqrt()).flip(1)
