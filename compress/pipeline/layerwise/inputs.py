"""Settling what happens to each input of a block, before the block is calibrated."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from compress.errors import naming_overflow
from compress.formats import Tensors
from compress.models.blockwise.model import BlockwiseModel
from compress.models.trace.feeders import scale_matrix
from compress.models.trace.structure import matrix_of
from compress.pipeline.plan.parts import ProjectionGroup
from compress.solve import InputProcessing, Profile
from compress.solve.fisher import OutputFisher

WHOLE_MATRICES = 8  # Of more that share their scales, some rows stand for the rest.


def needs_profile(group: ProjectionGroup) -> bool:
    static = group.layout.inputs and group.layout.inputs.static
    return group.treatment.needs_data and bool(group.scaled or group.layout.permuted or static)


def prepare_inputs(
    model: BlockwiseModel,
    block: str,
    groups: list[ProjectionGroup],
    profiles: Mapping[ProjectionGroup, Profile],
    fishers: Mapping[str, OutputFisher],
) -> tuple[dict[ProjectionGroup, InputProcessing], Tensors, Tensors]:
    """Folds scales into their feeders.

    Returns:
        Each group's processing, the changed tensors, and the scales that the projections' inputs
        now have, by the projections' names within the block.
    """
    module = model.module.get_submodule(block)
    processing = {}
    changed: Tensors = {}
    folded: Tensors = {}

    def dtype_of(name: str) -> torch.dtype:
        return model.dtype_of(f"{block}.{name}")

    # A group comes before the one that it feeds, and so chooses before its rows are scaled.
    for group in groups:
        layout = group.layout
        is_folded = group.names[0] in folded  # By another group with the same input.
        if is_folded or not (group.scaled or layout.has_transform or group in profiles):
            processing[group] = InputProcessing(inputs=layout.inputs)
            continue
        sharing = [g for g in groups if g is group or (group.feeder and g.feeder is group.feeder)]
        names = [name for each in sharing for name in each.names]
        members = [module.get_submodule(name) for name in names]
        stride = max(1, len(members) // WHOLE_MATRICES)
        weight = torch.cat([matrix_of(member)[::stride] for member in members])
        profile = profiles.get(group, Profile(weight.shape[1], weight.device))
        for name in (f"{block}.{name}" for name in names):
            if profile.statistics and name in fishers:
                profile.statistics.emphasise(fishers[name].sinks)
        with naming_overflow(f"{block}.{group.names[0]}"):
            channels = profile.channels(weight)
        channels = replace(channels, rows=_row_costs(block, sharing, fishers))
        layout = layout.with_rows(len(weight))
        scales = group.treatment.scales(channels, layout, group.scaled)
        if group.feeder:
            scales = group.feeder.fold(module, scales, dtype_of)
            folded |= dict.fromkeys(names, scales)
            for reader in (*members, *map(module.get_submodule, group.feeder.routers)):
                scale_matrix(reader, 1 / scales)
            changed |= as_stored(model, block, group.feeder.routers)
            vectors = module.get_submodule(group.feeder.name).named_parameters(group.feeder.name)
            changed |= {f"{block}.{n}": p.to(dtype_of(n)) for n, p in vectors if p.ndim == 1}
        order = None
        if layout.permuted:
            order, layout = group.treatment.arrange(channels.scaled(scales), layout)
        processing[group] = InputProcessing.of(layout, channels, scales, order)
    return processing, changed, folded


def as_stored(model: BlockwiseModel, block: str, modules: Iterable[str]) -> Tensors:
    """Rounds the changed weights of plain modules to their dtype, and returns them by name."""
    names = [f"{block}.{module}.weight" for module in modules]
    tensors = {name: model.module.get_parameter(name).to(model.dtype_of(name)) for name in names}
    model.load(tensors)
    return tensors


def _row_costs(
    block: str,
    groups: list[ProjectionGroup],
    fishers: Mapping[str, OutputFisher],
) -> torch.Tensor | None:
    """What rounding each row of these groups costs, for weights of one size."""
    costs = []
    for group in groups:
        bits = 8 * group.layout.leaf.nbytes / group.layout.leaf.size
        for name in group.names:
            if (fisher := fishers.get(f"{block}.{name}")) is None:
                return None
            costs.append(fisher.rows * 4**-bits)
    return torch.cat(costs)
