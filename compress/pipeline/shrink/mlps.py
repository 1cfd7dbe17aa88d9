"""An MLP of any family as plain tensors and a function, for methods that refit all of it."""

from contextlib import suppress
from functools import partial

import torch
from torch import nn

from compress.models.trace.block_call import StopForward, patched
from compress.models.trace.structure import matrix_of
from compress.pipeline.layerwise.statistics import BlockCalibration
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.shrink.sites import Site
from compress.prune.structprune import Mlp

MOST_TOKENS = 1 << 15


def sampled_mlp(
    model: nn.Module, site: Site, index: ModelIndex, calibration: BlockCalibration
) -> Mlp:
    """The MLP at a site, with its inputs in the model as it is pruned so far."""
    stage = index.stages[index.structure.blocks[site.block]][-2]
    inputs: list[torch.Tensor] = []

    def keep(x: torch.Tensor) -> None:
        if sum(len(each) for each in inputs) < MOST_TOKENS:
            inputs.append(x.flatten(0, -2))

    calibration.watch(stage, stage.units[0][0], keep)
    first = torch.cat([matrix_of(model.get_submodule(name)) for name, _ in site.producers])
    return Mlp(torch.cat(inputs), first, partial(_activate, model, site))


def _activate(model: nn.Module, site: Site, z: torch.Tensor) -> torch.Tensor:
    """Runs the module that holds the projections, with `z` in place of the first ones' products."""
    names, rows = zip(*site.producers, strict=True)
    found = []

    def produce(module: nn.Module, part: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return (part if module.bias is None else part + module.bias)[None]  # type: ignore[operator]

    def consume(units: torch.Tensor) -> None:
        found.append(units[0])
        raise StopForward

    producers = zip(map(model.get_submodule, names), z.split(rows, dim=1), strict=True)
    forwards = {module: partial(produce, module, part) for module, part in producers}
    owner = model.get_submodule(site.consumer.rpartition(".")[0])
    with patched(forwards | {model.get_submodule(site.consumer): consume}), suppress(StopForward):
        owner(z.new_zeros(1, len(z), site.hidden))
    return found[0]
