"""The treatments that a target chooses from for each matrix, and what each costs."""

from functools import cache
from typing import Any

import torch

from compress.decompose.factors import Factors, ladder
from compress.decompose.families import LOW_RANK
from compress.entropy.ecq import FEWEST_BITS, MOST_BITS, rate_at_unit_loss
from compress.exporters import EXPORTERS
from compress.formats import Format
from compress.pipeline.allocate.losses import LossEstimator
from compress.pipeline.allocate.sensitivity import Measure
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.treatment import Treatment
from compress.recipe import Decompose, Prune, Quantize, Recipe
from compress.solve import Problem
from compress.solve.allocate import Option

GROUP_SIZES = (32, 64, 128, -1)
RATES = [k / 32 for k in range(int(32 * FEWEST_BITS), int(32 * MOST_BITS) + 1)]
CORRECTION_RANKS = (8, 32)
KEPT_RANKS = (1 / 8, 1 / 4, 1 / 2)

# A candidate: the fields of a quantizing step, and perhaps a `sparsity`, `rank` or coded `bits`.
Settings = dict[str, Any]


class Candidates:
    """Trellises and integers, and for the blocks also corrections, factors and 2:4 sparsity.

    Attributes:
        treatments: The candidates for each matrix that the target decides on.
    """

    def __init__(self, index: ModelIndex, recipe: Recipe) -> None:
        assert recipe.target
        self._index = index
        self._target = recipe.target
        self._export_to = recipe.export_to
        names = [name for name in index.projections if name not in index.ignored]
        if recipe.embedding_bits is None and not (recipe.embedding or recipe.head):
            names += index.ends
        self.treatments = {
            name: [_treatment(**self._defaults(name) | each) for each in self._offered(name)]
            for name in names
        }

    @property
    def measure(self) -> Measure:
        """What the sensitivity analysis records for `options`."""

        def figures(name: str, problem: Problem) -> list[float]:
            return self._figures(name, problem) if name in self.treatments else []

        names = list(self.treatments)
        key = type(self).__name__, names, self._export_to, self._target.trellis
        return Measure(figures, key, weighs_outputs=True)

    def sets(self) -> list[tuple[str, ...]]:
        """The matrices that must take the same option."""
        return [(name,) for name in self.treatments]

    def options(self, name: str, figures: list[float] | None) -> list[Option]:
        """The bytes and the KL of each candidate, and last those of leaving the matrix alone.

        Without figures, the losses are those of any matrix, and good only for comparing.
        """
        formats = self._formats(name)
        losses = figures or [_guessed_loss(format) for format in formats]
        unchanged = self._index.matrix(name).nbytes, 0.0
        return [*zip(map(_bytes, formats), losses, strict=True), unchanged]

    def _offered(self, name: str) -> list[Settings]:
        if not (self._target.calibrated and self._target.trellis):
            return _integers(range(2, 9))
        # Below 5 bits, a trellis always loses less than integers of the same size.
        offered = [_trellis(bits, group_size=size) for bits in range(2, 6) for size in (128, -1)]
        offered += _integers(range(5, 9))
        if name in self._index.ends:
            return offered
        rows, columns = self._index.shape(name)
        offered += [_trellis(bits, low_rank=k) for bits in range(2, 6) for k in CORRECTION_RANKS]
        ranks = [factors.rank for factors in ladder(LOW_RANK, rows, columns)]
        kept = sorted({ranks[int(fraction * len(ranks))] for fraction in KEPT_RANKS if ranks})
        offered += [_trellis(bits, rank=rank) for bits in (2, 3, 4) for rank in kept]
        if columns % 4 == 0:
            # These win where the source is sparse already, which a rotation would undo.
            sparse = {"sparsity": "2:4", "rotate": False}
            offered += [{"scheme": f"W{bits}A16"} | sparse for bits in (3, 4, 5, 6, 8)]
        return offered

    def _figures(self, name: str, problem: Problem) -> list[float]:
        treatments = self.treatments[name]
        return list(map(LossEstimator(problem, treatments[0]).loss, treatments))

    def _formats(self, name: str) -> list[Format]:
        return [_format(each, *self._index.shape(name)) for each in self.treatments[name]]

    def _defaults(self, name: str) -> Settings:
        is_end = name in self._index.ends
        has_inputs = self._target.calibrated and (not is_end or self._index.is_head(name))
        defaults: Settings = {"method": "gptq" if has_inputs else "rtn", "rotate": True}
        if is_end:
            defaults["channel_scaling"] = 0
        if is_end and self._index.structure.tied:
            defaults["error_correction"] = 0
        return defaults


class CodedCandidates(Candidates):
    """Entropy-coded grids at any rate."""

    def options(self, name: str, figures: list[float] | None) -> list[Option]:
        size = self._index.size(name)
        unit_rate = figures[0] if figures else 0
        return [(int(size * bits / 8), size * 4 ** (unit_rate - bits) / 24) for bits in RATES]

    def _offered(self, name: str) -> list[Settings]:
        method = "ecq" if self._target.calibrated else "ecq-rtn"
        return [{"method": method, "rotate": False, "bits": bits} for bits in RATES]

    def _figures(self, name: str, problem: Problem) -> list[float]:
        return [rate_at_unit_loss(problem)]


class ExportCandidates(Candidates):
    """What another engine can hold."""

    def __init__(self, index: ModelIndex, recipe: Recipe) -> None:
        self._exporter = EXPORTERS[str(recipe.export_to)]
        super().__init__(index, recipe)

    def sets(self) -> list[tuple[str, ...]]:
        joined = list(self._exporter.format_sets(self._index.source.model))
        if self._exporter.fuses_projections:
            joined += [
                [f"{block}.{name}" for name in unit]
                for block, stages in self._index.stages.items()
                for stage in stages
                for unit in stage.units
            ]
        first: dict[str, str] = {}  # Of the earliest set that has the matrix.
        for names in reversed(joined):
            first |= dict.fromkeys(names, names[0])
        sets: dict[str, list[str]] = {}
        for name in self.treatments:
            sets.setdefault(first.get(name, name), []).append(name)
        return list(map(tuple, sets.values()))

    def options(self, name: str, figures: list[float] | None) -> list[Option]:
        """Candidates that don't fit the matrix's width become worse than leaving it alone."""
        *options, unchanged = super().options(name, figures)
        exporter, dtype = self._exporter, self._index.matrix(name).dtype
        worse = unchanged[0] + 1, unchanged[1]
        exported = [
            (nbytes + exporter.added_bytes(format, dtype), loss)
            if exporter.holds(format)
            else worse
            for (nbytes, loss), format in zip(options, self._formats(name), strict=True)
        ]
        return [*exported, unchanged]

    def _offered(self, name: str) -> list[Settings]:
        return [settings | {"rotate": False} for settings in self._exporter.menu]


def candidates_for(index: ModelIndex, recipe: Recipe) -> Candidates:
    """The candidates of a recipe that has a target."""
    if recipe.export_to:
        return ExportCandidates(index, recipe)
    # In memory, a coded grid is wider than a fixed one of the same accuracy.
    if recipe.entropy and not (recipe.target and recipe.target.memory):
        return CodedCandidates(index, recipe)
    return Candidates(index, recipe)


def _integers(widths: range) -> list[Settings]:
    return [{"scheme": f"W{b}A16", "group_size": size} for b in widths for size in GROUP_SIZES]


def _trellis(bits: int, **others: Any) -> Settings:
    return {"method": "trellis", "scheme": f"W{bits}A16", "group_size": -1} | others


@cache  # Matrices with equal settings share one treatment, and so their input processing.
def _treatment(
    sparsity: str | None = None, rank: int = 0, bits: float | None = None, **fields: Any
) -> Treatment:
    return Treatment(
        torch.float32,
        Quantize.model_validate(fields | {"options": {"bits": bits} if bits else {}}),
        Prune(spec=sparsity) if sparsity else None,
        Decompose(spec=LOW_RANK, rank=rank) if rank else None,
        Factors(LOW_RANK, rank) if rank else None,
    )


@cache
def _format(treatment: Treatment, rows: int, columns: int) -> Format:
    return treatment.layout(rows, columns).format


@cache
def _bytes(format: Format) -> int:
    return format.nbytes


@cache
def _guessed_loss(format: Format) -> float:
    grid: Any = next(format.leaves())[1]
    dropped = format.size - grid.size
    return dropped + format.size * 4.0 ** -getattr(grid, "bits", 4) * grid.group_size**0.3
