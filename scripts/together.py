"""Calibrating the rows of plain schemes in one pass, as `compress release` does its smaller sizes.

Each is solved on its own activations. They share the original's, its gradients, and the sizes of
the input channels.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from compress.checkpoint.source import open_source
from compress.models.device import choose_device
from compress.pipeline.data import read_samples
from compress.pipeline.plan.plan import Plan
from compress.publishing.checkpoints import first_plans, job_with_data, make_checkpoints
from compress.publishing.variants import Variant
from compress.recipe import RunOptions


def options_of(flags: list[str]) -> RunOptions | None:
    """The options of a run that only quantizes, or None for any other."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--calib")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--seq-len", type=int)
    parser.add_argument("--scheme")
    parser.add_argument("--method")
    parser.add_argument("--rotate", action="store_true")
    known, others = parser.parse_known_args(flags)
    return RunOptions(**vars(known)) if known.scheme and not others else None


def groups(model: str, runs: Mapping[str, RunOptions]) -> Iterator[dict[str, Plan]]:
    """The plans by their labels, with those together that take the same samples and gradients."""
    variants = [Variant(label, options) for label, options in runs.items()]
    alike: dict[object, dict[str, Plan]] = defaultdict(dict)
    for label, plan in first_plans(open_source(model), variants, choose_device(None)).items():
        weighed = frozenset(name for name, each in plan.assignment.items() if each.weighs_outputs)
        if plan.recipe.needs_data:
            alike[repr(plan.recipe.calibration), weighed][label] = plan
    yield from alike.values()


@torch.no_grad()
def make(plans: Mapping[str, Plan], calib: str, work: Path, folder: Path) -> None:
    """Writes each checkpoint under its label in `folder`, and resumes from `work`."""
    job = job_with_data(plans)
    samples = read_samples(calib, None, job.original.source, job.recipe)
    make_checkpoints(plans, calib, samples, work, borrowing_bits=math.inf)
    for label in plans:
        (work / label).rename(folder / label)
    work.rmdir()
