"""Laying out an assignment: each matrix's format, and the shard that holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from compress.errors import CompressError
from compress.formats import Format, TensorSpec
from compress.models.trace.feeders import Feeder
from compress.models.trace.stages import Stage, Unit
from compress.pipeline.plan.assign import Assignment
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.treatment import Treatment
from compress.recipe.quantize import FITTED
from compress.solve import Layout


@dataclass(frozen=True, eq=False)
class ProjectionGroup:
    """Projections with one input and one treatment. They share a Hessian and their processing.

    Attributes:
        names: Their names within the block.
        treatment: That of the first.
        layout: That of the first.
        scaled: Whether the input channels get scales: in the transform, or else in the feeder.
        feeder: The module that takes the scales, if one does.
    """

    names: tuple[str, ...]
    treatment: Treatment
    layout: Layout
    scaled: bool = False
    feeder: Feeder | None = None

    @property
    def site(self) -> str:
        """The module whose inputs its channel scales are fitted to."""
        return self.feeder.mixture.site if self.feeder and self.feeder.mixture else self.names[0]

    @property
    def fits_to_moments(self) -> bool:
        """Whether its scales follow the inputs' correlations. An MLP's wide inputs have few."""
        step, leaf = self.treatment.quantize, self.layout.leaf
        is_fitted = bool(step and self.scaled and step.channel_scaling == FITTED)
        return is_fitted and not (self.layout.is_down and leaf.columns > leaf.rows)


@dataclass(frozen=True)
class Part:
    """One shard of the output.

    Attributes:
        block: The block that it holds, or None for all that lies outside the blocks.
        layouts: Those of its compressed matrices, by module.
        formats: Their formats.
        plain: Its tensors that belong to no format.
        stages: The block's projections, in the order of their calibration.
        groups: The block's compressed projections.
    """

    block: str | None
    layouts: dict[str, Layout]
    formats: dict[str, Format]
    plain: dict[str, TensorSpec]
    stages: list[Stage]
    groups: list[ProjectionGroup]

    def resolved(self, formats: Mapping[str, Format]) -> "Part":
        """Returns the part with the formats that the solvers have chosen within its bounds."""
        layouts = {name: replace(layout, is_bound=False) for name, layout in self.layouts.items()}
        return replace(self, layouts=layouts, formats={name: formats[name] for name in layouts})

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """Every tensor in the shard."""
        return self.plain | {
            f"{name}.{key}": spec
            for name, format in self.formats.items()
            for key, spec in format.specs().items()
        }


def lay_out(index: ModelIndex, assignment: Assignment) -> list[Part]:
    """Returns the part outside the blocks, and then one for each block."""
    ends = {
        end: _end_layout(index, end, assignment[end]) for end in index.ends if end in assignment
    }
    plain = _emptied(index.tensors[None], ends) | index.source.weights.unused
    blocks = [_block_part(index, block, assignment) for block in index.structure.blocks]
    return [Part(None, ends, _formats(ends), plain, [], []), *blocks]


def _end_layout(index: ModelIndex, end: str, treatment: Treatment) -> Layout:
    layout = treatment.layout(*index.shape(end))
    if layout.permuted or layout.inputs:
        raise CompressError(f"{end} can't quantize its activations: give it a weight-only scheme")
    return layout


def _block_part(index: ModelIndex, block: str, assignment: Assignment) -> Part:
    groups = _groups(index, block, assignment)
    layouts = {}
    for group in groups:
        for name in (f"{block}.{name}" for name in group.names):
            alone = assignment[name].layout(*index.shape(name))
            layouts[name] = replace(alone, scaled=group.layout.scaled, inputs=group.layout.inputs)
    for stage in index.stages[block]:
        for name in (f"{block}.{name}" for unit in stage.units for name in unit):
            if name in assignment and assignment[name].is_exact:
                layouts[name] = assignment[name].layout(*index.shape(name))

    # Experts of which nothing is compressed stay fused.
    tensors, stages = dict(index.tensors[block]), index.stages[block]
    for experts in {stage.experts for stage in stages if stage.experts}:
        prefix = f"{block}.{experts}."
        if not any(name.startswith(prefix) for name in layouts):
            tensors = {name: spec for name, spec in tensors.items() if not name.startswith(prefix)}
            tensors |= index.fused[f"{block}.{experts}"]
            stages = [stage for stage in stages if stage.experts != experts]
    return Part(block, layouts, _formats(layouts), _emptied(tensors, layouts), stages, groups)


def _groups(index: ModelIndex, block: str, assignment: Assignment) -> list[ProjectionGroup]:
    stages = index.stages[block]
    units = [unit for stage in stages for unit in stage.units]
    names = [name for unit in units for name in unit]
    treatments = {
        name: treatment
        for name in names
        if (treatment := assignment.get(f"{block}.{name}")) and not treatment.is_exact
    }
    # A projection that stays in 16 bits could not take the scales exactly.
    fixed = set(names) - treatments.keys()
    routed = [stage for stage in stages if stage.experts]
    downs = {unit for stage in (*stages[-1:], *routed[-1:]) for unit in stage.units}

    feeders = index.feeders[block]
    plain: dict[Unit, list[ProjectionGroup]] = {unit: [] for unit in units}
    readers: dict[Feeder, list[ProjectionGroup]] = {}
    for unit in units:
        alike: dict[object, list[str]] = {}
        for name in filter(treatments.__contains__, unit):
            alike.setdefault(treatments[name].key, []).append(name)
        for members in map(tuple, alike.values()):
            treatment = treatments[members[0]]
            layout = treatment.layout(*index.shape(f"{block}.{members[0]}"), is_down=unit in downs)
            plain[unit].append(ProjectionGroup(members, treatment, layout))
        if unit in feeders:
            readers.setdefault(feeders[unit], []).extend(plain[unit])

    def can_fold(feeder: Feeder) -> bool:
        changed = feeder.name, *feeder.routers
        return (
            feeder.name not in fixed
            and index.ignored.isdisjoint(f"{block}.{name}" for name in changed)
            and (len(readers[feeder]) == 1 or all(map(_can_share_scales, readers[feeder])))
        )

    blocked = {feeder for unit, feeder in feeders.items() if fixed.intersection(unit)}
    usable = set(filter(can_fold, readers)) - blocked
    folding = {unit: feeder for unit, feeder in feeders.items() if feeder in usable}
    return [
        _group(each.names, each.treatment, each.layout, folding.get(unit))
        for unit, groups in plain.items()
        for each in groups
    ]


def _can_share_scales(group: ProjectionGroup) -> bool:
    """Whether it can take scales that are fitted for all projections of its input together."""
    step = group.treatment.quantize
    is_fitted = bool(step and step.channel_scaling == FITTED and group.treatment.scales_channels)
    return is_fitted and not (group.layout.has_transform or group.layout.inputs)


def _group(
    names: tuple[str, ...], treatment: Treatment, layout: Layout, feeder: Feeder | None
) -> ProjectionGroup:
    if not treatment.scales_channels or layout.has_transform:
        return ProjectionGroup(names, treatment, layout, treatment.scales_channels)
    if feeder is not None:
        return ProjectionGroup(names, treatment, layout, True, feeder)
    # For weights alone, scales gain too little to be worth a step at run time, unless asked for.
    wanted = bool(layout.inputs or (treatment.quantize and treatment.quantize.solver.scale))
    stored = wanted and treatment.stores_scales
    return ProjectionGroup(names, treatment, replace(layout, scaled=stored), stored)


def _formats(layouts: Mapping[str, Layout]) -> dict[str, Format]:
    return {name: layout.format for name, layout in layouts.items()}


def _emptied(
    tensors: Mapping[str, TensorSpec], packed: Mapping[str, Layout]
) -> dict[str, TensorSpec]:
    """A packed module's `weight` is stored as an empty placeholder."""
    weights = {f"{name}.weight" for name in packed}
    return {
        n: TensorSpec((0,), spec.dtype) if n in weights else spec for n, spec in tensors.items()
    }
