"""Planning the pruning that changes shapes: what can go, how much of it, and the new config."""

import copy
import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from compress.display import log
from compress.errors import CompressError, first_line
from compress.models.modules.mixture import COUNTS
from compress.models.modules.nesting import NESTING, NestedMlp, Nesting
from compress.models.modules.resize import SHAPES
from compress.models.source.model import Source
from compress.models.source.pruned import pruned_source
from compress.models.source.skeleton import build_skeleton
from compress.models.trace.block_call import FAILURES
from compress.models.trace.structure import find_structure, matrix_of, projections
from compress.pipeline.allocate.sensitivity import Measure, Sensitivity
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.shrink.sites import Site, find_sites
from compress.prune.units import UNITS
from compress.recipe import Prune, Recipe
from compress.solve import Problem
from compress.solve.allocate import allocate

WIDTH_KEYS = ("intermediate_size", "n_inner", "ffn_dim")
NESTED_SIZES = 8  # Besides the whole. Loading goes from one to the next, an MLP at a time.


@dataclass(frozen=True)
class Shrinkage:
    """What structured pruning keeps.

    Attributes:
        blocks: The indices of the blocks that stay.
        units: How many units stay at each site. Where they are nested, all do.
        experts: How many experts stay in each block, if they are pruned.
        source: The pruned model, which has no weights until the pruning is carried out.
        ignored: The matrices that the recipe leaves alone, under their new names.
        notes: What the user should know.
    """

    blocks: list[int]
    units: dict[Site, int]
    experts: int | None
    source: Source
    ignored: tuple[str, ...]
    notes: list[str]


class ShrinkPlanner:
    """Chooses how many blocks, units and experts a recipe's structured pruning removes."""

    def __init__(self, index: ModelIndex, recipe: Recipe) -> None:
        self._index = index
        self._config = index.source.config
        self._blocks = index.structure.blocks
        self.steps = {step.what: step for step in recipe.structured_pruning}
        self._sites: dict[str, list[Site]] = {
            what: find_sites(index, what) for what in ("width", "heads") if what in self.steps
        }

    @property
    def needs_sensitivity(self) -> bool:
        steps = [step for what, step in self.steps.items() if what != "experts"]
        return any(step.needs_data and (step.what == "depth" or not step.uniform) for step in steps)

    @property
    def measure(self) -> Measure:
        """What the sensitivity analysis records for `choose`."""
        by_consumer = {site.consumer: site for sites in self._sites.values() for site in sites}

        def figures(name: str, problem: Problem) -> list[float]:
            if (site := by_consumer.get(name)) is None:
                return []
            return UNITS[self.steps[site.what].method].measure(problem, site.size, site.step)

        methods = [(step.what, step.method) for step in self.steps.values()]
        return Measure(figures, ("units", methods, list(by_consumer)), weighs_outputs=True)

    def choose(self, sensitivity: Sensitivity | None) -> Shrinkage:
        """Without a sensitivity analysis, every site loses about as much."""
        notes: list[str] = []
        blocks = self._kept_blocks(sensitivity, notes)
        units: dict[Site, int] = {}
        nested: dict[Site, list[int]] = {}
        for what, sites in self._sites.items():
            step, staying = self.steps[what], [site for site in sites if site.block in blocks]
            if step.nests:
                nested = self._nested_widths(step, staying, sensitivity)
                units |= {site: site.count for site in staying}
            else:
                units |= self._kept_units(step, step.fraction, staying, sensitivity, notes)
        experts = self._kept_experts(notes) if "experts" in self.steps else None
        source = self._reshaped(blocks, units, nested, experts)
        return Shrinkage(blocks, units, experts, source, self._ignored_after(blocks), notes)

    def _ignored_after(self, kept: list[int]) -> tuple[str, ...]:
        index, blocks = self._index, self._blocks
        renamed = {f"{blocks[old]}.": f"{blocks[new]}." for new, old in enumerate(kept)}
        ends = index.structure.embedding, index.structure.head
        names = [end for end in ends if end and end in index.ignored]
        for name in sorted(index.ignored & index.projections.keys()):
            names += [
                new + name[len(old) :] for old, new in renamed.items() if name.startswith(old)
            ]
        return tuple(names)

    def _kept_blocks(self, sensitivity: Sensitivity | None, notes: list[str]) -> list[int]:
        total, step = len(self._blocks), self.steps.get("depth")
        if step is None:
            return list(range(total))
        free = [i for i, block in enumerate(self._blocks) if block not in self._index.ignored]
        count = _rounded(step.fraction, total, min(len(free), total - 1), "blocks", notes)
        if sensitivity and step.needs_data:
            losses = sensitivity.blocks
        else:  # Late blocks change least, apart from the last (Gromov et al., 2024).
            losses = [*range(0, 1 - total, -1), 0]
        gone = sorted(free, key=losses.__getitem__)[:count]
        return sorted(set(range(total)) - set(gone))

    def _nested_widths(
        self, step: Prune, sites: list[Site], sensitivity: Sensitivity | None
    ) -> dict[Site, list[int]]:
        """Each site's width at evenly spaced sizes, from the whole to the step's fraction."""
        fractions = [step.fraction * (size + 1) / NESTED_SIZES for size in range(NESTED_SIZES)]
        sizes = [self._kept_units(step, each, sites, sensitivity, []) for each in fractions]
        return {site: [site.count, *(size[site] for size in sizes)] for site in sites}

    def _kept_units(
        self,
        step: Prune,
        fraction: float,
        sites: list[Site],
        sensitivity: Sensitivity | None,
        notes: list[str],
    ) -> dict[Site, int]:
        what = step.what
        # The fraction is of the blocks' weights for the width, and of the heads for the heads.
        if what == "width":
            total = self._index.projection_size
            costs = {site: site.step * site.numbers for site in sites}
        else:
            total = sum(site.count for site in self._sites[what])
            costs = {site: site.step for site in sites}
        limits = {site: (site.count - 1) // site.step for site in sites}
        most = sum(costs[site] * limits[site] for site in sites) / total
        if fraction > most + 1e-9:
            raise CompressError(
                f"{step.spec} can't be met: give a fraction above 0, "
                f"up to {math.floor(100 * most) / 100}"
            )
        mean = fraction * total / sum(costs.values())
        figures = (
            {site: sensitivity.figures[site.consumer] for site in sites} if sensitivity else {}
        )
        apportion = UNITS[step.method].apportion
        if step.uniform or not step.needs_data:
            taken = {site: min(limits[site], max(1, round(mean))) for site in sites}
        elif apportion and figures:
            amounts = apportion([figures[site] for site in sites], mean)
            # Rounding the running total keeps the sum.
            totals = [0, *(math.ceil(total - 1e-9) for total in accumulate(amounts))]
            taken = {
                s: min(limits[s], b - a) for s, (a, b) in zip(sites, pairwise(totals), strict=True)
            }
        else:
            losses = figures or {site: [k**2 for k in range(limits[site] + 1)] for site in sites}
            options = {
                s: [(-k * costs[s], loss) for k, loss in enumerate(losses[s])] for s in sites
            }
            taken = allocate(options, -fraction * total + 1e-6)
        reached = sum(costs[site] * count for site, count in taken.items()) / total
        if abs(reached - fraction) > 0.002:
            notes.append(f"{step.spec} is rounded to {reached:.3f}, which the shapes can give.")
        return {site: site.count - count * site.step for site, count in taken.items()}

    def _kept_experts(self, notes: list[str]) -> int:
        stages = [s for stages in self._index.stages.values() for s in stages if s.experts]
        if not stages:
            raise CompressError("the model has no mixture of experts: prune its width or depth")
        if (getattr(self._config, "n_group", None) or 1) > 1:
            raise CompressError(
                "its router chooses among groups of experts, which pruning would break"
            )
        total, used = len(stages[0].units), getattr(self._config, "num_experts_per_tok", 1)
        count = _rounded(self.steps["experts"].fraction, total, total, "experts", notes)
        if total - count < used:
            raise CompressError(
                f"a token uses {used} of the {total} experts, and {total - count} would be left: "
                f"give a fraction up to {math.floor(100 * (total - used) / total) / 100}"
            )
        return total - count

    def _reshaped(
        self,
        blocks: list[int],
        units: dict[Site, int],
        nested: dict[Site, list[int]],
        experts: int | None,
    ) -> Source:
        """Writes the new shapes into the config or, if it can't express them, beside it."""
        source, config, total = self._index.source, self._config, len(self._blocks)
        needed: dict[str, Any] = {}
        if len(blocks) < total:
            lists = {k: v for k, v in vars(config).items() if "layer" in k and isinstance(v, list)}
            needed = {key: [v[i] for i in blocks] for key, v in lists.items() if len(v) == total}
            needed["num_hidden_layers"] = len(blocks)
        if experts:
            needed |= {key: experts for key in COUNTS if hasattr(config, key)}
        names = {self._blocks[old]: self._blocks[new] for new, old in enumerate(blocks)}

        def renamed(site: Site, name: str) -> str:
            return names[self._blocks[site.block]] + name.removeprefix(self._blocks[site.block])

        shapes = {
            renamed(site, name): shape
            for site, count in units.items()
            for name, shape in site.shapes(count).items()
        }
        mlps = [
            NestedMlp(
                producers=[renamed(site, name) for name, _ in site.producers],
                consumer=renamed(site, site.consumer),
                widths=widths,
            )
            for site, widths in nested.items()
        ]
        if mlps or Nesting.of(config):  # An earlier nesting would no longer be true.
            needed[NESTING] = Nesting(mlps=mlps).model_dump() if mlps else None
        for changes in (needed | _as_config(config, units), needed | {SHAPES: shapes}):
            changes = {config.attribute_map.get(key, key): value for key, value in changes.items()}
            try:
                new = type(config).from_dict(copy.deepcopy(config.to_dict() | changes))
                skeleton = build_skeleton(new, source.trust_remote_code, source.model_class)
            except (*FAILURES, StrictDataclassError) as error:  # Each family has its own checks.
                log.debug("The config refuses %s: %s.", sorted(changes), first_line(error))
                continue
            if self._is_as_planned(skeleton, names, shapes):
                return pruned_source(source, new, skeleton, changes)
        raise CompressError(
            f"a {config.model_type} config can't describe the pruned model: prune otherwise"
        )

    def _is_as_planned(
        self, skeleton: Any, names: dict[str, str], shapes: dict[str, list[int]]
    ) -> bool:
        if find_structure(skeleton).blocks != list(names.values()):
            return False
        before = {name: spec.shape for name, spec in self._index.projections.items()}
        return all(
            list(matrix_of(module).shape)
            == shapes.get(f"{new}.{name}", list(before[f"{old}.{name}"]))
            for old, new in names.items()
            for name, module in projections(skeleton.get_submodule(new))
            if f"{old}.{name}" in before
        )


def _as_config(config: Any, units: dict[Site, int]) -> dict[str, Any]:
    """The config's entries for these units, if every block were like the first."""
    changes: dict[str, Any] = {}
    for site, count in reversed(units.items()):
        if site.what == "width":
            changes |= {key: count for key in WIDTH_KEYS if hasattr(config, key)}
        else:
            sharing = config.num_attention_heads // site.count
            heads = {"num_attention_heads": count * sharing, "num_key_value_heads": count}
            changes |= heads | {"head_dim": site.size // sharing}
    return changes


def _rounded(fraction: float, total: int, most: int, what: str, notes: list[str]) -> int:
    count = max(1, round(fraction * total))
    if count > most:
        raise CompressError(f"at most {most} of the {total} {what} can go: give a smaller fraction")
    if abs(count - fraction * total) > 1e-6:
        notes.append(f"A fraction of {fraction:g} is rounded to {count} of the {total} {what}.")
    return count
