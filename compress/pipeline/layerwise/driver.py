"""Carrying out a plan, one part at a time."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from compress.checkpoint.report import Layer
from compress.checkpoint.shards import shard_name
from compress.display import log, progress
from compress.errors import naming_overflow
from compress.formats import Grid, Tensors, Weight
from compress.models.blockwise.activations import Activations
from compress.models.blockwise.chain import ChainFeed
from compress.models.blockwise.feed import Feed
from compress.models.blockwise.model import BlockwiseModel
from compress.models.blockwise.prefix import PrefixFeed
from compress.models.blockwise.resumable import ResumableInputs
from compress.models.source.shards import Shards
from compress.models.trace.stages import Stage
from compress.models.trace.structure import matrix_of
from compress.pipeline.distributed import ALONE, Team
from compress.pipeline.layerwise.experts import correct_readers, share_tokens
from compress.pipeline.layerwise.fishers import Fishers
from compress.pipeline.layerwise.inputs import as_stored, needs_profile, prepare_inputs
from compress.pipeline.layerwise.sharing import Solved, pool, run_jobs
from compress.pipeline.layerwise.solve import Solver
from compress.pipeline.layerwise.statistics import BlockCalibration
from compress.pipeline.plan.parts import Part, ProjectionGroup
from compress.pipeline.plan.plan import Plan
from compress.pipeline.plan.treatment import Treatment
from compress.pipeline.workspace import Workspace
from compress.solve import InputProcessing, Layout, Profile, Statistics


class Compressor:
    """Writes a plan's shards into a workspace.

    What lies outside the blocks is the first shard, but is made last, as the head's inputs are.

    Args:
        model: It must be on the plan's device, with nothing loaded.
        plan: What to make.
        batches: The calibration data, which is empty for a run without any.
        workspace: Where finished parts are kept.
        team: The processes that share the work.
        inputs: Where the blocks' inputs are kept, if not in the workspace.
    """

    def __init__(
        self,
        model: BlockwiseModel,
        plan: Plan,
        batches: list[Any],
        workspace: Workspace,
        team: Team = ALONE,
        inputs: ResumableInputs | None = None,
    ) -> None:
        self._model = model
        self._plan = plan
        self._workspace = workspace
        self._team = team
        self._solver = Solver(plan.sensitivity.rows if plan.sensitivity else {}, team)
        self._inputs = inputs or ResumableInputs(
            workspace.inputs_folder, plan.job.device, team.size > 1
        )
        self._batches = batches
        self._fishers = Fishers.for_plan(plan, team, workspace.scratch / "fishers")
        self._feed: Feed | None = None
        index, mine = plan.index, batches[team.rank :: team.size]
        if batches and index.is_chain:
            self._feed = ChainFeed(model, mine, self._inputs)
        elif batches:
            self._feed = PrefixFeed(model, mine, self._inputs, index.linked, index.alike)
        self._keeps_blocks = bool(self._feed and self._feed.keeps_blocks)
        model.fuse_experts_without(plan.formats)

    def run(self) -> None:
        run_in_step([self])

    def resumable_parts(self) -> int:
        """The parts that all processes have finished, and after which they can go on."""
        counts = self._team.counts(self._workspace.parts_done)
        # A process can be one part ahead, and then still has the inputs of that part.
        done = min(counts) if max(counts) - min(counts) <= 1 else 0
        if self._feed and done < len(self._plan.parts):
            done = min(self._team.counts(self._feed.resume(done)))
        return done

    def parts(self, done: int) -> Generator[None, None, None]:
        """Makes the parts after the first `done`. It yields once it is ready, and after each."""
        outside, *blocks = self._plan.parts
        if done < self._workspace.parts_done:
            layers = {name for part in blocks[:done] for name in part.layouts}
            self._workspace.forget_after(done, layers)
        self._measure_outputs(done)
        if self._feed:
            self._feed.resume(done)
            self._feed.start(done, self._provisional_embedding)
        if self._keeps_blocks:
            for index in range(done):
                self._restore(index, blocks[index])
        yield
        with self._inputs.saved_on_failure(lambda: self._workspace.parts_done):
            for index in range(done, len(blocks)):
                self._compress_block(index, blocks[index])
                yield
            self._compress_outside(outside)
        yield

    @property
    def part_count(self) -> int:
        return len(self._plan.parts)

    def _measure_outputs(self, done: int) -> None:
        self._fishers.measure(self._model, self._batches, done)

    def _restore(self, index: int, part: Part) -> None:
        """Loads a block that an interrupted run had finished."""
        path = self._workspace.staged / shard_name(index + 1, len(self._plan.parts))
        shards = Shards.open([path])
        self._model.load(shards.read(part.plain))
        for name in part.layouts:
            format = self._workspace.state.formats[name]
            stored = shards.read(f"{name}.{key}" for key in format.specs())
            tensors = {key: stored[f"{name}.{key}"] for key in format.specs()}
            self._model.install(name, Weight(format, tensors))

    def _provisional_embedding(self) -> Weight | None:
        """A tied embedding is solved last, with the head. Until then it is rounded without data."""
        name = self._plan.index.structure.embedding or ""
        treatment, layout = self._plan.assignment.get(name), self._plan.parts[0].layouts.get(name)
        if not (treatment and treatment.quantize and layout and layout.stacks):
            return None
        if isinstance(layout.leaf, Grid):
            nearest = treatment.quantize.model_copy(update={"method": "rtn"})
            treatment = replace(treatment, quantize=nearest)
        matrix = self._model.matrix_in(self._model.read(None), name)
        return self._solve_end(name, matrix, treatment, layout).weight

    def _compress_block(self, index: int, part: Part) -> None:
        model, block = self._model, str(part.block)
        tensors = model.read(block)
        exact = self._exact(part, tensors)
        model.load(tensors)
        for name in part.layouts:  # The loaded copy is enough.
            tensors[f"{name}.weight"] = tensors[f"{name}.weight"].new_empty(0)
        self._solver = replace(self._solver, fishers=self._fishers.of(block))
        solved, changed = self._solve_block(index, part)
        self._write(index + 1, tensors | changed, solved | exact)
        if not self._keeps_blocks:
            model.free(block)

    def _solve_block(self, index: int, part: Part) -> tuple[dict[str, Solved], Tensors]:
        """Returns the block's solved matrices, and the plain tensors that changed with them."""
        if self._feed:
            return self._solve_calibrated(self._feed, index, part)
        processing, changed, _ = self._prepare_inputs(part, {})
        return self._solve(part, part.groups, processing, {}), changed

    def _solve_calibrated(
        self, feed: Feed, index: int, part: Part
    ) -> tuple[dict[str, Solved], Tensors]:
        """Solves the stages in turn, each on the inputs that the compressed ones before it give."""
        model, block = self._model, str(part.block)
        calibration = BlockCalibration(
            model.module.get_submodule(block),
            part.stages,
            feed.calls(index) if part.stages or not feed.keeps_blocks else [],
            feed.inputs[index],
            self._workspace.scratch,
            self._team,
        )
        profiles = self._profile(calibration, list(filter(needs_profile, part.groups)))
        processing, changed, folded = self._prepare_inputs(part, profiles)
        by_stage = {
            stage: [g for g in part.groups if any(g.names[0] in unit for unit in stage.units)]
            for stage in part.stages
        }
        if self._plan.corrects_errors:
            corrected = [
                stage
                for stage, groups in by_stage.items()
                if any(group.treatment.error_correction for group in groups)
            ]
            self._run_original(calibration, corrected, feed.inputs[index + 1].original, folded)

        solved: dict[str, Solved] = {}
        for stage, groups in by_stage.items():
            calibrated = {g: processing[g] for g in groups if g.treatment.needs_hessian}
            if stage.opens_experts and calibrated:
                inputs = calibration.gather_unrouted(stage)
                self._offer_unrouted(stage, inputs, folded)
                changed |= self._correct_mixture(block, stage, list(calibrated), inputs)
                statistics = calibration.gather(stage, calibrated)
                share_tokens(statistics.values(), inputs.tokens)
            else:
                statistics = calibration.gather(stage, calibrated)
            self._offer(statistics, folded)
            found = self._solve(part, groups, processing, statistics)
            for name, result in found.items():
                model.install(name, result.weight)
            solved |= found
        feed.advance(index, calibration.run_compressed)
        return solved, changed

    def _correct_mixture(
        self, block: str, stage: Stage, groups: list[ProjectionGroup], inputs: Statistics
    ) -> Tensors:
        """Corrects the experts' first matrices and their routers, and returns the routers."""
        strength = min(group.treatment.error_correction for group in groups)
        if not strength:
            return {}
        ignored = self._plan.index.ignored
        routers = [name for name in stage.routers or () if f"{block}.{name}" not in ignored]
        names = [f"{block}.{name}" for name in (*routers, *(group.names[0] for group in groups))]
        correct_readers(list(map(self._model.module.get_submodule, names)), inputs, strength)
        return as_stored(self._model, block, routers)

    def _profile(
        self, calibration: BlockCalibration, groups: list[ProjectionGroup]
    ) -> dict[ProjectionGroup, Profile]:
        return calibration.profile(groups)

    def _prepare_inputs(
        self, part: Part, profiles: Mapping[ProjectionGroup, Profile]
    ) -> tuple[dict[ProjectionGroup, InputProcessing], Tensors, Tensors]:
        block, fishers = str(part.block), self._solver.fishers
        prepared = prepare_inputs(self._model, block, part.groups, profiles, fishers)
        scales = {f"{block}.{name}": each for name, each in prepared[2].items()}
        scaled = {name: each.with_scaled_inputs(scales.get(name)) for name, each in fishers.items()}
        self._solver = replace(self._solver, fishers=scaled)
        return prepared

    def _run_original(
        self,
        calibration: BlockCalibration,
        corrected: list[Stage],
        outputs: Activations,
        folded: Tensors,
    ) -> None:
        calibration.run_original(corrected, outputs)

    def _offer(self, statistics: dict[ProjectionGroup, Statistics], folded: Tensors) -> None:
        """Sees a stage's statistics before they are damped. A lone run has no use for that."""

    def _offer_unrouted(self, stage: Stage, statistics: Statistics, folded: Tensors) -> None:
        """Likewise for the common input of a stage's experts."""

    def _solve(
        self,
        part: Part,
        groups: list[ProjectionGroup],
        processing: dict[ProjectionGroup, InputProcessing],
        statistics: dict[ProjectionGroup, Statistics],
    ) -> dict[str, Solved]:
        def solve(group: ProjectionGroup, team: Team) -> dict[str, Solved]:
            names = [f"{part.block}.{name}" for name in group.names]
            matrices = {name: matrix_of(self._model.module.get_submodule(name)) for name in names}
            return replace(self._solver, team=team).solve_group(
                matrices,
                self._plan.assignment,
                part.layouts,
                processing[group],
                statistics.pop(group, None),
            )

        for group, each in statistics.items():
            for name in group.names:
                if fisher := self._solver.fishers.get(f"{part.block}.{name}"):
                    each.emphasise(fisher.sinks)
        return run_jobs(self._team, [partial(solve, group) for group in groups])

    def _compress_outside(self, part: Part) -> None:
        model = self._model
        tensors = model.read(None)
        solved = self._exact(part, tensors)
        for name in [name for name in part.layouts if name not in solved]:
            treatment, layout = self._plan.assignment[name], part.layouts[name]
            statistics = None
            if treatment.needs_data and self._plan.index.is_head(name):
                with naming_overflow(name):
                    statistics = self._head_statistics(name, tensors)
                    if statistics:
                        is_tied = self._plan.index.structure.tied
                        statistics.finish(identity=self._plan.lookup_weight if is_tied else 0.0)
            matrix = model.matrix_in(tensors, name)
            solved[name] = self._solve_end(name, matrix, treatment, layout, statistics)
        weights = model.source.weights
        self._write(0, tensors | weights.read(weights.unused), solved)

    def _head_statistics(self, name: str, outside: Tensors) -> Statistics | None:
        if self._feed is None:
            return None
        self._model.load_outside(outside)
        statistics = Statistics(self._plan.formats[name].columns, self._model.device)
        with_error = bool(self._plan.assignment[name].error_correction)
        for x, error in self._feed.head_inputs(with_error):
            statistics.add(x, error)
        pool(self._team, statistics)
        return statistics

    def _solve_end(
        self,
        name: str,
        matrix: torch.Tensor,
        treatment: Treatment,
        layout: Layout,
        statistics: Statistics | None = None,
    ) -> Solved:
        device = self._model.device
        return self._solver.solve_end(name, matrix, treatment, layout, device, statistics)

    def _exact(self, part: Part, tensors: Tensors) -> dict[str, Solved]:
        """The weights that keep the source's own bits."""
        return {
            name: Solved(
                Weight(format, {"values": self._model.matrix_in(tensors, name)}),
                Layer(name=name, error=0),
            )
            for name, format in part.formats.items()
            if self._plan.assignment[name].is_exact
        }

    def _write(self, index: int, tensors: Tensors, solved: dict[str, Solved]) -> None:
        for name, result in solved.items():
            tensors[f"{name}.weight"] = tensors[f"{name}.weight"].new_empty(0)
            tensors |= {f"{name}.{key}": tensor for key, tensor in result.weight.tensors.items()}
        self._workspace.finish_part(
            shard_name(index, len(self._plan.parts)),
            tensors if self._team.leads or self._keeps_blocks else {},
            [result.layer for result in solved.values()],
            {name: result.weight.format for name, result in solved.items()},
        )
        self._team.exchange()  # Nobody overwrites inputs that a resumed run could need.


def run_in_step(compressors: Sequence[Compressor]) -> None:
    """Has each compressor of one model make a part, before the first goes on to the next."""
    count = compressors[0].part_count
    counts = [each.resumable_parts() for each in compressors]
    # One that is a part ahead still has the inputs of that part.
    done = min(counts) if max(counts) - min(counts) <= 1 else 0
    if done == count:
        return
    if done:
        log.info("Resuming after %d of %d blocks.", done, count - 1)
    with ExitStack() as stack:
        runs = [stack.enter_context(closing(each.parts(done))) for each in compressors]
        steps = zip(*runs, strict=True)
        next(steps)
        with progress("Compressing", count, done) as advance:
            for _ in steps:
                advance(1)
