"""Writing the model with its pruned shapes, which the other steps then take as their source.

Until a block is written, its removed units are columns of zeros. Every projection is refitted by
least squares to what the original gave, which also makes up for blocks that are left out.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from compress.checkpoint.shards import shard_name
from compress.display import progress
from compress.errors import naming_overflow
from compress.formats import Dense, Tensors
from compress.models.blockwise.chain import ChainFeed
from compress.models.blockwise.model import BlockwiseModel
from compress.models.blockwise.resumable import ResumableInputs
from compress.models.modules.matrices import from_matrix
from compress.models.modules.mixture import Mixture, fused_tensors
from compress.models.source.model import Source
from compress.models.source.pruned import carried_tensors
from compress.models.source.shards import Shards
from compress.models.source.weights import FileWeights
from compress.models.trace.stages import Stage
from compress.models.trace.structure import matrix_of
from compress.pipeline.distributed import ALONE
from compress.pipeline.layerwise.fishers import Fishers
from compress.pipeline.layerwise.statistics import BlockCalibration
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.parts import ProjectionGroup
from compress.pipeline.plan.treatment import Treatment
from compress.pipeline.shrink.mlps import sampled_mlp
from compress.pipeline.shrink.plan import Shrinkage
from compress.pipeline.shrink.routing import Routing
from compress.pipeline.shrink.sites import Site
from compress.pipeline.workspace import Workspace
from compress.prune.experts import EXPERTS
from compress.prune.units import UNITS, refitted, unit_columns
from compress.recipe import Prune
from compress.solve import InputProcessing, Layout, Problem
from compress.solve.fisher import floored


class Shrinker:
    """Carries out structured pruning, a block at a time.

    Args:
        model: The original. It must be on its device, with nothing loaded.
        index: Its index.
        steps: The recipe's steps, by what they prune.
        shrinkage: How much stays.
        batches: The calibration data.
        workspace: Where finished blocks are kept.
    """

    def __init__(
        self,
        model: BlockwiseModel,
        index: ModelIndex,
        steps: dict[str, Prune],
        shrinkage: Shrinkage,
        batches: list[torch.Tensor],
        workspace: Workspace,
    ) -> None:
        self._model = model
        self._index = index
        self._steps = steps
        self._shrinkage = shrinkage
        self._workspace = workspace
        calibrated = [step for step in steps.values() if step.needs_data]
        inputs = ResumableInputs(workspace.inputs_folder, model.device)
        self._feed = ChainFeed(model, batches if calibrated else [], inputs)
        self._correction = max(
            (step.error_correction for step in calibrated if not step.nests), default=0
        )
        chooses_units = any(step.chooses_units for step in steps.values())
        sites = {
            block: {name: name for name in _unrouted(block, stages) if chooses_units}
            for block, stages in index.stages.items()
        }
        self._fishers = Fishers(index, sites, model.device, ALONE, workspace.scratch / "fishers")

    def run(self) -> Source:
        """Returns the pruned model, whose weights are in the workspace."""
        model, workspace, feed = self._model, self._workspace, self._feed
        blocks, pruned = model.structure.blocks, self._shrinkage.source
        done = workspace.parts_done
        if feed.batches and done < len(blocks):
            done = feed.resume(done)
            workspace.forget_after(done, ())
            self._fishers.measure(model, feed.batches, done)
            feed.start(done, embedding=lambda: None)
        with (
            progress("Pruning", len(blocks), min(done, len(blocks))) as advance,
            feed.inputs.saved_on_failure(lambda: workspace.parts_done),
        ):
            for index in range(done, len(blocks)):
                tensors = self._prune_block(index)
                feed.inputs.mark_ready(index + 1)
                workspace.finish_part(shard_name(index, len(blocks)), tensors, [], {})
                model.free(blocks[index])
                advance(1)
        if done <= len(blocks):
            rest = model.read(None) | carried_tensors(model.source, pruned)
            workspace.finish_part("rest.safetensors", rest, [], {})
        shards = Shards.open(workspace.staged / name for name in workspace.state.shards)
        return replace(pruned, weights=FileWeights(shards, pruned.model))

    def _prune_block(self, index: int) -> Tensors:
        """Returns the block's tensors under their new names, or none if it is removed."""
        model, name = self._model, self._model.structure.blocks[index]
        model.load(model.read(name))
        block, stages = model.module.get_submodule(name), self._index.stages[name]
        calibration = self._calibrate(index, block, stages) if self._feed.batches else None
        if index not in self._shrinkage.blocks:
            return {}

        sites = {site.consumer: site for site in self._shrinkage.units if site.block == index}
        routed = [stage for stage in stages if stage.experts]
        kept: dict[Site, torch.Tensor] = {}
        for stage in stages:
            if stage.experts is None:
                kept |= self._refit(name, stage, sites, calibration)
            elif calibration and self._shrinkage.experts and stage == routed[0]:
                mixture, method = Mixture(block, stage.experts), self._steps["experts"].method
                sample = Routing(mixture, stage, calibration, self._feed.batches)
                best = EXPERTS[method](sample.usage, self._shrinkage.experts, sample.error)
                mixture.keep(best.kept, best.mix)
        if calibration:
            calibration.run_compressed(self._feed.inputs[index + 1].compressed)
        for site, units in kept.items():
            _remove(model.module, site, units)

        new_name = model.structure.blocks[self._shrinkage.blocks.index(index)]
        tensors = fused_tensors(block)
        keys = [key.removeprefix(f"{name}.") for key in model.source_names(name)]
        return {
            f"{new_name}.{k}": tensors[k].to("cpu", model.dtype_of(f"{name}.{k}")) for k in keys
        }

    def _calibrate(self, index: int, block: nn.Module, stages: list[Stage]) -> BlockCalibration:
        """Runs the original block. If it is removed, the pruned model's inputs pass it by."""
        before, after = self._feed.inputs[index], self._feed.inputs[index + 1]
        calls = self._feed.calls(index)
        calibration = BlockCalibration(block, stages, calls, before, self._workspace.scratch)
        stays = index in self._shrinkage.blocks
        calibration.run_original(stages if stays else [], after.original)
        if not stays:
            for batch in range(len(calls)):
                after.compressed[batch] = before.compressed[batch]
        return calibration

    def _refit(
        self, block: str, stage: Stage, sites: dict[str, Site], calibration: BlockCalibration | None
    ) -> dict[Site, torch.Tensor]:
        kept = {}
        with naming_overflow(f"{block}.{stage.units[0][0]}"):
            for name, problem in self._problems(block, stage, calibration):
                weight, site = problem.weight, sites.get(name)
                if site and self._changes(site):
                    method = UNITS[self._steps[site.what].method]
                    arguments = site.size, self._shrinkage.units[site], self._producer_norms(site)
                    kept[site], weight = method.prune(problem, *arguments)
                    if method.refit_first and calibration and site.what == "width":
                        mlp = sampled_mlp(self._model.module, site, self._index, calibration)
                        second = map(problem.weighed, (problem.weight, weight))
                        self._set_producers(site, method.refit_first(mlp, *second))
                        ((_, problem),) = self._problems(block, stage, calibration)
                        weight = refitted(problem, kept[site], site.size)
                self._set_matrix(name, weight)
        return kept

    def _changes(self, site: Site) -> bool:
        return self._shrinkage.units[site] < site.count or self._steps[site.what].nests

    def _problems(
        self, block: str, stage: Stage, calibration: BlockCalibration | None
    ) -> Iterator[tuple[str, Problem]]:
        """Those of the stage's matrices that are not ignored, on their inputs as they are now."""
        names = [f"{block}.{name}" for name in stage.units[0]]
        matrices = {name: matrix_of(self._model.module.get_submodule(name)) for name in names}
        statistics, fishers = None, self._fishers.of(block)
        if calibration:
            layout = Layout(Dense.holding(matrices[names[0]]).format)
            group = ProjectionGroup(stage.units[0], Treatment(torch.float32), layout)
            statistics = calibration.gather(stage, {group: InputProcessing()})[group]
            for name in filter(fishers.__contains__, names):
                statistics.emphasise(fishers[name].sinks)
            statistics.finish()
        for name, matrix in matrices.items():
            if name in self._index.ignored:
                continue
            problem = (
                statistics.problem(matrix, self._correction) if statistics else Problem(matrix)
            )
            if fisher := fishers.get(name):
                rows = floored(fisher.rows / fisher.rows.mean())
                problem = problem.with_weight(problem.weight, rows, fisher)
            yield name, problem

    def _set_matrix(self, name: str, matrix: torch.Tensor) -> None:
        # Not in place: the old one may be the memory of the caller's own model.
        matrix = matrix.to(self._model.dtype_of(f"{name}.weight"))
        weight = from_matrix(self._model.module.get_submodule(name), matrix)
        self._model.load({f"{name}.weight": weight.contiguous()})

    def _set_producers(self, site: Site, stacked: torch.Tensor) -> None:
        names, rows = zip(*site.producers, strict=True)
        for name, matrix in zip(names, stacked.split(rows), strict=True):
            self._set_matrix(name, matrix)

    def _producer_norms(self, site: Site) -> torch.Tensor:
        norms = []
        for name, _ in site.producers:
            by_row = matrix_of(self._model.module.get_submodule(name)).square().sum(1)
            by_unit = (
                by_row.view(site.count, -1)
                if site.what == "heads"
                else by_row.view(-1, site.count).T
            )
            norms.append(by_unit.sum(1))
        return torch.stack(norms).sum(0)


def _unrouted(block: str, stages: list[Stage]) -> list[str]:
    return [f"{block}.{name}" for stage in stages if not stage.experts for name in stage.units[0]]


def _remove(model: nn.Module, site: Site, units: torch.Tensor) -> None:
    cuts = [(name, 0, site.rows(rows, units)) for name, rows in site.producers]
    for name, axis, kept in chain(cuts, [(site.consumer, 1, unit_columns(units, site.size))]):
        module: Any = model.get_submodule(name)
        weight = module.weight.index_select(1 - axis if isinstance(module, Conv1D) else axis, kept)
        module.weight = nn.Parameter(weight, requires_grad=False)
        if axis == 0 and module.bias is not None:
            module.bias = nn.Parameter(module.bias[kept], requires_grad=False)
