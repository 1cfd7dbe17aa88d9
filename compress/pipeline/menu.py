"""The options that a target chooses from for each matrix, and what each costs in KL."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from compress.entropy.ecq import FEWEST_BITS, MOST_BITS, rate_at_unit_loss
from compress.formats import Grid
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
        for index in range(len(WIDTHS)):
            grid = self.step(name, index).layout(*sample.shape).leaf
            assert isinstance(grid, Grid)
            errors = (nearest(Problem(sample), grid).decode() - sample).square() @ columns
            losses.append(0.5 * float(parts.sum() * (errors / energies).mean()))
        return losses

    def options(self, name: str, figures: list[float] | None) -> list[Option]:
        """Without figures, the losses are those of any matrix, and good only for comparing."""
        shape = self._outline.shapes[name]
        costs = [_bytes(self._step_key(name, index), *shape) for index in range(len(WIDTHS))]
        guessed = [
            shape.numel() * 4.0**-bits * (group if group > 0 else shape[1]) ** 0.3
            for bits, group in WIDTHS
        ]
        whole = shape.numel() * self._outline.dtypes[name].itemsize
        return [*zip(costs, figures or guessed, strict=True), (whole, 0.0)]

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


@cache
def _coded_settings(method: str) -> list[dict[str, Any]]:
    return [{"method": method, "rotate": False, "options": (("bits", bits),)} for bits in RATES]


@cache
def _step(settings: tuple[tuple[str, Any], ...]) -> Quantize:
    fields = dict(settings)
    return Quantize.model_validate(fields | {"options": dict(fields.get("options", ()))})


@cache
def _bytes(settings: tuple[tuple[str, Any], ...], rows: int, columns: int) -> int:
    return _step(settings).layout(rows, columns).format.nbytes
