"""The passes of a run. Each takes the working model, and leaves it as empty as it found it."""

import gc
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from compress.checkpoint.caches import equal_samples, make_cache
from compress.checkpoint.loading import load_any
from compress.checkpoint.shards import write_shard
from compress.display import log, size
from compress.errors import CompressError
from compress.kv import CacheFactory, Spec
from compress.models.blockwise.activations import in_batches
from compress.models.blockwise.chain import Trace
from compress.models.blockwise.model import BlockwiseModel
from compress.models.source import hub
from compress.models.source.kinds import continues_text, has_recurrent_layers
from compress.models.source.shards import Shards
from compress.models.whole import WholeOriginal
from compress.pipeline.allocate.candidates import candidates_for
from compress.pipeline.allocate.ranks import rank_measure
from compress.pipeline.allocate.sensitivity import Measure, Sensitivity, analyse_sensitivity
from compress.pipeline.allocate.whole_model import analyse_whole
from compress.pipeline.data import CalibrationData
from compress.pipeline.distributed import Team
from compress.pipeline.job import Job
from compress.pipeline.layerwise.driver import Compressor
from compress.pipeline.layerwise.sinks import openings
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.plan import Plan
from compress.pipeline.publish import Draft, assemble
from compress.pipeline.shrink.apply import Shrinker
from compress.pipeline.shrink.plan import Shrinkage, ShrinkPlanner
from compress.pipeline.workspace import Workspace
from compress.recover.distil import Distillation, mean_kl
from compress.recover.encoders import EncoderDistillation
from compress.recover.student import Student
from compress.recover.teacher import Teacher

MOST_TRIES = 5
AIM = 0.92  # The fraction of --max-kl that the search aims at.
CLOSE_ENOUGH = 0.8  # A result above this fraction of it ends the search.


@dataclass(frozen=True)
class Passes:
    """What the passes of one run have in common."""

    job: Job
    data: CalibrationData
    workspace: Workspace
    team: Team

    def shrink(self, model: BlockwiseModel) -> Shrinkage:
        """Prunes whole units, blocks or experts. The result's source has the pruned weights."""
        index = self.job.original
        planner = ShrinkPlanner(index, self.job.recipe)
        sensitivity = None
        if planner.needs_sensitivity:
            sensitivity = self._analyse(model, index, planner.measure)
        shrinkage = planner.choose(sensitivity)
        batches = _with_openings(in_batches(self.data.train), index)
        workspace = self.workspace.part("pruned")
        with model.working_on(self.job.device):
            source = Shrinker(model, index, planner.steps, shrinkage, batches, workspace).run()
        return replace(shrinkage, source=source)

    def analyse(self, model: BlockwiseModel, index: ModelIndex) -> Sensitivity:
        """Measures what a target's candidates, or a decomposition's ranks, would lose."""
        recipe = self.job.recipe
        if recipe.target:
            return self._analyse(model, index, candidates_for(index, recipe).measure)
        return self._analyse(model, index, rank_measure(index, recipe))

    def _analyse(self, model: BlockwiseModel, index: ModelIndex, measure: Measure) -> Sensitivity:
        samples, device, folder = self.data.train, self.job.device, self.workspace.folder
        if not continues_text(index.source.model):
            return analyse_whole(index, samples, measure, device, self.team)
        return analyse_sensitivity(model, index, samples, measure, device, folder, self.team)

    def quantize(self, model: BlockwiseModel, plan: Plan, workspace: Workspace) -> Draft:
        """Solves every matrix of the plan, and writes the shards into `workspace`."""
        outline = repr((plan.recipe.to_yaml(), plan.weight_bytes)).encode()
        if len(set(self.team.exchange(outline))) > 1:
            raise CompressError("the processes have different plans: give all the same command")
        with model.working_on(plan.job.device):
            Compressor(model, plan, self.batches_for(plan), workspace, self.team).run()
        return self.draft(plan, workspace)

    def batches_for(self, plan: Plan) -> list[Any]:
        if not any(treatment.needs_data for treatment in plan.assignment.values()):
            return []
        batches = in_batches(self.data.train)
        self.team.check_can_share(len(batches))
        return _with_openings(batches, plan.index)

    def draft(self, plan: Plan, workspace: Workspace) -> Draft:
        """The shards of a plan that has been carried out."""
        state = workspace.state
        return Draft(
            plan.resolved(state.formats),
            workspace.staged,
            state.shards,
            state.layers,
            tokens=self.data.tokens,
            media=len(self.data.train) if plan.media else 0,
        )

    def recover(self, draft: Draft, folder: Path) -> Draft:
        """Distils the original into the draft, with working files in `folder`."""
        step, plan = self.job.recipe.recovery, draft.plan
        assert step
        origins = plan.shrinkage.blocks if plan.shrinkage else list(range(len(plan.index.stages)))
        specs = Shards.open(draft.folder / name for name in draft.shards).specs
        student = Student(self._load(draft), list(plan.index.projections), specs, step.qat)
        fresh, seen = in_batches(self.data.fresh), in_batches(self.data.train)
        if isinstance(self._original, Trace):
            teacher = Teacher(self._original, fresh, seen)
            tuned, recovery = Distillation(student, teacher, step, folder, origins).run()
        else:
            blocks = plan.index.structure.blocks
            training = EncoderDistillation(
                student, self._original, blocks, fresh, seen, step, folder
            )
            tuned, recovery = training.run()
        return replace(draft.rewritten(folder / "recovered", tuned, codes=False), recovery=recovery)

    def smallest_within(
        self,
        limit: float,
        plan_for: Callable[[float], Plan],
        make: Callable[[Plan, Workspace], Draft],
    ) -> Draft:
        """Finds the smallest draft whose held-out KL is within the limit.

        Args:
            limit: The most KL that is allowed.
            plan_for: Gives the smallest plan that is predicted to have a KL.
            make: Carries out a plan. What it measures corrects the next prediction.
        """
        aim = AIM * limit
        passing: list[Draft] = []
        least = torch.inf
        for attempt in range(MOST_TRIES):
            plan, workspace = plan_for(aim), self.workspace.part(f"try-{attempt}")
            draft = make(plan, workspace)
            kl = self._held_out_kl(self._load(draft))
            log.info("At %s, the held-out KL is %.3g.", size(plan.weight_bytes), kl)
            for scratch in (workspace.scratch, *map(workspace.inputs_folder, (0, 1))):
                shutil.rmtree(scratch, ignore_errors=True)
            least = min(least, kl)
            if kl <= limit:
                passing.append(replace(draft, held_out_kl=kl))
                is_smallest = (plan.predicted_kl or 0) < aim / 2
                if kl >= CLOSE_ENOUGH * limit or is_smallest:
                    break
            margin = AIM if passing else AIM ** (2**attempt)  # It widens after each miss.
            aim = (plan.predicted_kl or aim) * margin * limit / max(kl, 1e-12)
        if not passing:
            raise CompressError(f"the lowest KL that was reached is {least:.3g}: raise --max-kl")
        return min(passing, key=lambda draft: draft.plan.weight_bytes)

    def calibrate_cache(self, draft: Draft) -> Draft:
        """Writes the KV cache's calibration beside the weights."""
        model, spec = self._load(draft), str(draft.plan.recipe.kv)
        if self.data.train:
            factory = CacheFactory(model, Spec.parse(spec), equal_samples(self.data.train))
        else:
            factory = make_cache(model, spec, tokenizer=draft.source.tokenizer).factory
        checksum = write_shard(draft.folder / hub.KV_CALIBRATION, factory.calibration())
        return replace(draft, kv_calibration=checksum)

    def _held_out_kl(self, model: torch.nn.Module) -> float:
        original = self._original
        return (
            mean_kl(original, model) if isinstance(original, Trace) else original.mean_loss(model)
        )

    @cached_property
    def _original(self) -> Trace | WholeOriginal:
        """The original model with the held-out samples. A language model has run on them."""
        if not continues_text((source := self.job.original.source).model):
            return WholeOriginal.of(source, self.job.device, in_batches(self.data.held_out))
        model = BlockwiseModel(self.job.original.source).move_to(self.job.device)
        folder = self.workspace.folder / "teacher"
        trace = Trace(model, in_batches(self.data.held_out), folder, kept=2)
        for _ in trace.run_blocks():
            pass
        return trace

    def _load(self, draft: Draft) -> torch.nn.Module:
        gc.collect()
        assemble(draft)
        location, trusted = hub.Location(draft.folder), draft.source.trust_remote_code
        model: torch.nn.Module = load_any(location, torch.float32, self.job.device, trusted)
        return model


def _with_openings(batches: list[Any], index: ModelIndex) -> list[Any]:
    """Without experts, gradients find the sinks. A recurrence would pad each opening to a chunk."""
    has_experts = any(stage.experts for stages in index.stages.values() for stage in stages)
    is_recurrent = has_recurrent_layers(index.source.model)
    return batches + openings(batches) if has_experts and not is_recurrent else batches
