"""The checkpoints of a release's variants, which are calibrated together."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from compress.eval.overlap import remember_calibration
from compress.models.blockwise.model import BlockwiseModel
from compress.models.source.model import Source
from compress.pipeline.distributed import ALONE
from compress.pipeline.job import Job, open_job
from compress.pipeline.layerwise.lockstep import BORROWING_BITS, Task, crews
from compress.pipeline.passes import Passes
from compress.pipeline.plan.make import first_plan
from compress.pipeline.plan.plan import Plan
from compress.pipeline.publish import assemble
from compress.pipeline.run import calibration_data, final_plan, run_identity
from compress.pipeline.workspace import Workspace
from compress.publishing.variants import Variant
from compress.text.documents import TextSource
from compress.util.store import digest


def first_plans(
    source: Source, variants: Sequence[Variant], device: torch.device
) -> dict[str, Plan]:
    """Plans each variant, by its label. It raises for one that the export could not hold."""
    model = BlockwiseModel(source)
    return {v.label: first_plan(open_job(model, v.options, device), model) for v in variants}


def make_checkpoints(
    plans: Mapping[str, Plan],
    calib: TextSource | None,
    samples: list[Any],
    folder: Path,
    borrowing_bits: float = BORROWING_BITS,
) -> None:
    """Writes each plan's checkpoint into the subfolder that has its label, unless it is there.

    Args:
        plans: First plans for one model, with the same calibration settings.
        calib: Where the samples are from.
        samples: The user's calibration samples. Without any, the model writes some.
        folder: It also holds the unfinished work, from which the same call resumes.
        borrowing_bits: Plans with this many bits a weight take another's Hessians.
    """
    plans = {label: plan for label, plan in plans.items() if not (folder / label).exists()}
    if not plans:
        return
    job = job_with_data(plans)
    model = BlockwiseModel(job.original.source)
    data = calibration_data(job, model, samples, ALONE)
    # Another set of plans has another leader, so nothing of theirs could be taken up.
    identity = digest([run_identity(plan.job, data, ALONE) for plan in plans.values()])
    unfinished = folder / "unfinished"
    passes, tasks = {}, {}
    for label, plan in plans.items():
        workspace = Workspace(unfinished / label, unfinished / label / "output", identity)
        passes[label] = Passes(plan.job, data, workspace, ALONE)
        _, final = final_plan(passes[label], model, plan)
        tasks[label] = Task(final, passes[label].batches_for(final), workspace)
    for crew in crews(list(tasks.values()), borrowing_bits):
        crew.run()
    for label, task in tasks.items():
        manifest, _ = assemble(passes[label].draft(task.plan, task.workspace))
        remember_calibration(manifest, calib, samples)
    for label, task in tasks.items():
        task.workspace.staged.rename(folder / label)
    shutil.rmtree(unfinished)


def job_with_data(plans: Mapping[str, Plan]) -> Job:
    """One of the jobs that need calibration data, or any if none does."""
    return max((plan.job for plan in plans.values()), key=lambda job: job.recipe.needs_data)
