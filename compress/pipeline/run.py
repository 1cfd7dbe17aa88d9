"""A run, from top to bottom.

options → source → index → plan → data → [shrink] → [sensitivity] → quantize → [recover]
→ [entropy coding] → [KV cache] → publish
"""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.checkpoint.originals import remember_original
from compress.checkpoint.output import Output, existing_ancestor
from compress.checkpoint.report import Report
from compress.checkpoint.source import open_source
from compress.display import size
from compress.errors import CompressError
from compress.eval.overlap import remember_calibration
from compress.models.blockwise.activations import tensors_of
from compress.models.blockwise.model import BlockwiseModel
from compress.models.device import choose_device, naming_lack_of_memory
from compress.models.source.kinds import continues_text, has_two_stacks
from compress.models.source.sentence import is_sentence_model, saved_apart
from compress.pipeline.allocate.target import TargetSearch
from compress.pipeline.data import CalibrationData, read_samples
from compress.pipeline.distributed import Team, TeamError, joined
from compress.pipeline.job import Job, is_config_only, open_job
from compress.pipeline.passes import Passes
from compress.pipeline.plan.make import check_before_download, first_plan, make_plan, reindex
from compress.pipeline.plan.needs import check_memory_to_write
from compress.pipeline.plan.plan import Plan
from compress.pipeline.publish import VERSION, Draft, assemble
from compress.pipeline.result import Result
from compress.pipeline.workspace import Workspace
from compress.pipeline.writer import write_text
from compress.recipe import RunOptions, make_recipe
from compress.text.written_outputs import with_own_outputs

MORE_MEMORY = (
    "finished blocks are kept, so free some and run the same command again; "
    "or start afresh with a lower --seq-len, or --device cpu"
)


def execute(
    model: str | os.PathLike[str] | PreTrainedModel,
    output: str | os.PathLike[str],
    options: RunOptions,
) -> Result:
    """Does what `compress.run` describes."""
    if is_sentence_model(model):
        with saved_apart(model) as folder:
            return execute(folder, output, options)
    started = time.monotonic()
    recipe = make_recipe(options)
    with (
        joined() as team,
        naming_lack_of_memory(MORE_MEMORY),
        torch.random.fork_rng(),
        torch.no_grad(),
    ):
        torch.manual_seed(recipe.seed)
        if team.size > 1 and (recipe.recovery or (recipe.target and recipe.target.max_kl)):
            raise CompressError("--effort best and --max-kl run in one process: start only one")
        result = _run(model, output, options, team)
    return replace(result, seconds=time.monotonic() - started) if result.report else result


def _run(model: Any, output: str | os.PathLike[str], options: RunOptions, team: Team) -> Result:
    device = choose_device(options.device)
    destination = Output(output, options.work_dir)
    if not team.leads:  # It writes no output, and needs only a working folder of its own.
        destination = Output(f"{destination.path}.{team.rank}", options.work_dir)
    local = Path(model).expanduser() if isinstance(model, str | os.PathLike) else None
    destination.check(local, options.overwrite)

    # All that can be checked without the weights is, before they are downloaded.
    source = open_source(
        model,
        base=options.base,
        tokenizer=options.tokenizer,
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
        download=False,
    )
    working = BlockwiseModel(source)
    job = open_job(working, options, device)
    if options.dry_run and is_config_only(source):
        return Result(first_plan(job, working))
    given = read_samples(options.calib, options.calib_column, source, job.recipe)
    if options.dry_run and not (job.recipe.target and job.recipe.needs_sensitivity):
        return Result(first_plan(job, working))
    if job.writes_text:
        check_memory_to_write(job.original, job.recipe, device)
    if not source.weights.present:
        check_before_download(job, working)
        working = working.reading(source.with_weights())
        job = open_job(working, options, device)
    plan = first_plan(job, working)

    with destination.claimed():
        destination.check(local, options.overwrite)
        if not destination.work.exists():
            result_bytes = plan.weight_bytes if team.leads else 0
            destination.check_space(result_bytes, plan.needs.scratch // team.size)
        data = calibration_data(job, working, given, team)
        with _workspace(destination, run_identity(job, data, team), options.dry_run) as workspace:
            passes = Passes(job, data, workspace, team)
            working, plan = final_plan(passes, working, plan)
            if options.dry_run:
                curve = TargetSearch(plan.index, job.recipe, plan.sensitivity).curve()
                return Result(replace(plan, curve=curve))
            draft = _compress(passes, working, plan)
            if not team.leads:
                team.exchange()
                workspace.discard()
                return Result(draft.plan)
            draft = _finish(passes, draft)
            manifest, report = assemble(draft)
            _check_size(job, draft.plan, report)
        destination.publish()
        team.exchange()

    if source.location and source.location.name is None and not source.adapter:
        remember_original(manifest, source.location.folder)
    if continues_text(source.model):
        remember_calibration(manifest, options.calib, given)
    return Result(draft.plan, destination.path, report)


def calibration_data(
    job: Job, model: BlockwiseModel, given: list[Any], team: Team
) -> CalibrationData:
    """The samples that the user gave, or else those that the model writes."""
    samples = given
    if job.writes_text:
        samples = write_text(model, job.original, job.recipe, job.device, team)
    data = CalibrationData.split(samples, job.recipe)
    if given and has_two_stacks(model.source.model):
        written = partial(with_own_outputs, model.source.whole(job.device))
        data = CalibrationData(written(data.train), written(data.held_out), written(data.fresh))
    return data


def final_plan(passes: Passes, model: BlockwiseModel, plan: Plan) -> tuple[BlockwiseModel, Plan]:
    """Settles what the first plan had to guess, because it depends on the data."""
    job, index = passes.job, passes.job.original
    shrinkage = sensitivity = None
    if job.recipe.structured_pruning:
        shrinkage = passes.shrink(model)
        model, index = reindex(job, model, shrinkage)
    if job.recipe.needs_sensitivity:
        sensitivity = passes.analyse(model, index)
    if shrinkage or sensitivity:
        plan = make_plan(job, index, shrinkage, sensitivity)
    return model, plan


def _compress(passes: Passes, model: BlockwiseModel, plan: Plan) -> Draft:
    """Quantizes and recovers: once, or for `--max-kl` as often as its search needs."""

    def make(plan: Plan, workspace: Workspace) -> Draft:
        draft = passes.quantize(model, plan, workspace)
        return passes.recover(draft, workspace.folder) if plan.recipe.recovery else draft

    target = passes.job.recipe.target
    if target and target.max_kl:
        plan_for = partial(make_plan, passes.job, plan.index, plan.shrinkage, plan.sensitivity)
        return passes.smallest_within(target.max_kl, plan_for, make)
    is_rewritten = plan.recipe.entropy or plan.recipe.recovery
    return make(plan, passes.workspace.part("solved") if is_rewritten else passes.workspace)


def _finish(passes: Passes, draft: Draft) -> Draft:
    """Stages the shards, entropy-coded if that was asked for, and calibrates the KV cache."""
    recipe, staged = draft.plan.recipe, passes.workspace.staged
    if draft.folder != staged:
        draft = draft.rewritten(staged, {}, codes=recipe.entropy)
    return passes.calibrate_cache(draft) if recipe.calibrates_cache else draft


def _check_size(job: Job, plan: Plan, report: Report) -> None:
    """The entropy coder's tables are the only part of the size that the plan can't bound."""
    total = report.weight_bytes + plan.index.caches.calibration_bytes
    if (target := job.recipe.target) and target.size and total > target.size:
        raise CompressError(f"the coder's tables make it {size(total)}: raise --target-size")


@contextmanager
def _workspace(destination: Output, identity: str, dry_run: bool) -> Iterator[Workspace]:
    if dry_run:  # Its sensitivity analysis is cached, and nothing else is kept.
        with TemporaryDirectory(dir=existing_ancestor(destination.work)) as scratch:
            yield Workspace(Path(scratch, "work"), Path(scratch, "work", "output"), identity)
        return
    workspace = Workspace(destination.work, destination.staged, identity)
    try:
        yield workspace
    except TeamError:
        raise
    except CompressError:  # The same command would only fail again.
        workspace.discard()
        raise


def run_identity(job: Job, data: CalibrationData, team: Team) -> str:
    """A digest of all that decides the result. Only a run with the same one may resume."""
    source = job.original.source
    software = VERSION, torch.__version__, job.device.type, team
    model = source.weights.fingerprint(), source.config.to_json_string()
    digest = hashlib.sha256(repr((software, model, job.recipe.to_yaml())).encode())
    for tensor in (tensor for sample in data.samples for tensor in tensors_of(sample).values()):
        digest.update(repr(tensor.shape).encode() + tensor.numpy().tobytes())
    return digest.hexdigest()
