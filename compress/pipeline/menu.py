"""The options that a target chooses from for each matrix, and what each costs in KL."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from compress.entropy.ecq import FEWEST_BITS, MOST_BITS, rate_at_unit_loss
from compress.export import ENGINES
from compress.formats import Format, Grid
from compress.pipeline.choices import multiplies
from compress.pipeline.plan import Outline
from compress.pipeline.treatment import Treatment
from compress.recipe import Quantize, Recipe
from compress.solve import Problem
from compress.solve.allocate import Option
from compress.solve.feedback import Feedback
from compress.solve.search import nearest

GROUPS = (32, 64, 128, -1)
WIDTHS = [(bits, group) for bits in range(2, 9) for group in GROUPS]
RATES = [k / 32 for k in range(int(32 * FEWEST_BITS), int(32 * MOST_BITS) + 1)]
SAMPLED_VALUES = 1 << 15


class Menu:
    """Integer grids of every width and group size, rotated. A last option leaves a matrix alone."""

    def __init__(self, outline: Outline, recipe: Recipe) -> None:
        assert recipe.target
        self._outline, self._recipe, self._calibrated = outline, recipe, recipe.target.calibrated
        is_open = recipe.embedding_bits is None and not (recipe.embedding or recipe.head)
        names = [name for name in outline.candidates if name not in outline.ignored]
        self.names = names + list(outline.ends) * is_open

    def settings(self) -> list[dict[str, Any]]:
        return [{"scheme": f"W{bits}A16", "group_size": group} for bits, group in WIDTHS]

    def sets(self) -> list[tuple[str, ...]]:
        """The matrices that must take the same option."""
        return [(name,) for name in self.names]

    def measure(self, name: str, problem: Problem) -> list[float]:
        """Rounds some rows, drawn by their part in the loss. Feedback leaves Σ R²ⱼⱼ · error²."""
        if name not in self.names:
            return []
        _, front = Treatment(torch.float32, self.step(name, 0)).front_for(problem)
        problem = problem.transformed(front.transform) if front.transform else problem
        columns, weight = Feedback(problem).importance(), problem.weight
        parts = problem.row_importance() * (weight.square() @ columns)
        count = max(8, SAMPLED_VALUES // weight.shape[1])
        marks = (torch.arange(count).to(parts) + 0.5) / count * parts.sum()
        sample = weight[torch.searchsorted(parts.cumsum(0), marks).clamp(max=len(weight) - 1)]
        energies, losses = (sample.square() @ columns).clamp(min=1e-30), []
        for index in range(len(self.settings())):
            grid = self.step(name, index).layout(*sample.shape).leaf
            assert isinstance(grid, Grid)
            errors = (nearest(Problem(sample), grid).decode() - sample).square() @ columns
            losses.append(0.5 * float(parts.sum() * (errors / energies).mean()))
        return losses

    def options(self, name: str, figures: list[float] | None) -> list[Option]:
        """Without figures, the losses are those of any matrix, and good only for comparing."""
        shape = self._outline.shapes[name]
        formats = self._formats(name)
        losses = figures or [_guessed_loss(format) for format in formats]
        whole = shape.numel() * self._outline.dtypes[name].itemsize
        return [*zip(map(_bytes, formats), losses, strict=True), (whole, 0.0)]

    def _formats(self, name: str) -> list[Format]:
        keys = (self._step_key(name, index) for index in range(len(self.settings())))
        return [_format(key, *self._outline.shapes[name]) for key in keys]

    def recipe(self, chosen: Mapping[str, int]) -> Recipe:
        """An ordinary one, with a step for each option that is in use."""
        chosen = {name: index for name, index in chosen.items() if index < len(self.settings())}
        by_option: dict[int, list[str]] = {}
        changes: dict[str, Any] = {
            "target": None,
            "embedding_bits": self._recipe.embedding_bits or 16,
        }
        for name, index in chosen.items():
            if name in self._outline.ends:
                is_embedding = name == self._outline.model.structure.embedding
                changes["embedding" if is_embedding else "head"] = self.step(name, index)
            else:
                by_option.setdefault(index, []).append(name)
        steps = [
            self.step(names[0], index).model_copy(update={"targets": tuple(names)})
            for index, names in sorted(by_option.items())
        ]
        return self._recipe.model_copy(update=changes | {"steps": (*self._recipe.steps, *steps)})

    def step(self, name: str, index: int) -> Quantize:
        return _step(self._step_key(name, index))

    def _step_key(self, name: str, index: int) -> tuple[tuple[str, Any], ...]:
        structure, is_end = self._outline.model.structure, name in self._outline.ends
        has_inputs = self._calibrated and (not is_end or multiplies(structure, name))
        own: dict[str, Any] = {"method": "gptq" if has_inputs else "rtn", "rotate": not is_end}
        if is_end:
            own |= {"channel_scaling": 0} | ({"error_correction": 0} if structure.tied else {})
        return tuple((own | self.settings()[index]).items())


class CodedMenu(Menu):
    """Entropy-coded grids at any rate."""

    def settings(self) -> list[dict[str, Any]]:
        return _coded_settings("ecq" if self._calibrated else "ecq-rtn")

    def measure(self, name: str, problem: Problem) -> list[float]:
        return [rate_at_unit_loss(problem)] if name in self.names else []

    def options(self, name: str, figures: list[float] | None) -> list[Option]:
        size, unit = self._outline.shapes[name].numel(), figures[0] if figures else 0
        return [(int(size * bits / 8), size * 4 ** (unit - bits) / 24) for bits in RATES]


class EngineMenu(Menu):
    """What another engine can hold."""

    def __init__(self, outline: Outline, recipe: Recipe) -> None:
        super().__init__(outline, recipe)
        self._engine = ENGINES[str(recipe.export_to)]

    def settings(self) -> list[dict[str, Any]]:
        return [own | {"rotate": False} for own in self._engine.menu]

    def sets(self) -> list[tuple[str, ...]]:
        if not self._engine.fuses_projections:
            return super().sets()
        units = [
            tuple(own for name in unit if (own := f"{block}.{name}") in self.names)
            for block, stages in self._outline.tracing.stages.items()
            for stage in stages
            for unit in stage.units
        ]
        return [*filter(None, units), *((n,) for n in self.names if n in self._outline.ends)]

    def options(self, name: str, figures: list[float] | None) -> list[Option]:
        """Those that don't fit the matrix's width become worse than leaving it alone."""
        *options, whole = super().options(name, figures)
        held = map(self._engine.holds, self._formats(name))
        worse = whole[0] + 1, whole[1]
        return [*(o if fits else worse for o, fits in zip(options, held, strict=True)), whole]


def menu_for(outline: Outline, recipe: Recipe) -> Menu:
    if recipe.export_to:
        return EngineMenu(outline, recipe)
    # In memory, a coded grid is wider than a fixed one of the same accuracy.
    is_coded = recipe.entropy and not (recipe.target and recipe.target.memory)
    return (CodedMenu if is_coded else Menu)(outline, recipe)


@cache
def _coded_settings(method: str) -> list[dict[str, Any]]:
    return [{"method": method, "rotate": False, "options": (("bits", bits),)} for bits in RATES]


@cache
def _step(settings: tuple[tuple[str, Any], ...]) -> Quantize:
    fields = dict(settings)
    return Quantize.model_validate(fields | {"options": dict(fields.get("options", ()))})


@cache
def _format(settings: tuple[tuple[str, Any], ...], rows: int, columns: int) -> Format:
    return _step(settings).layout(rows, columns).format


@cache
def _bytes(format: Format) -> int:
    return format.nbytes


@cache
def _guessed_loss(format: Format) -> float:
    grid: Any = next(format.leaves())[1]
    return format.size * 4.0 ** -getattr(grid, "bits", 4) * grid.group_size**0.3
