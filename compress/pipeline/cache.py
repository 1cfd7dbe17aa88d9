"""Fitting the recipe's KV cache to the finished model."""

import torch

from compress.checkpoint.caches import equal_windows, make_cache
from compress.checkpoint.loading import load_any
from compress.checkpoint.shards import write_shard
from compress.kv import Design, Spec
from compress.models import hub
from compress.models.source import Source
from compress.pipeline.plan import Plan
from compress.pipeline.workspace import Workspace


def calibrate_cache(
    source: Source, plan: Plan, workspace: Workspace, windows: list[torch.Tensor]
) -> str:
    """Writes the calibration beside the staged weights, and gives its checksum."""
    spec, folder = str(plan.recipe.kv), workspace.staged
    model = load_any(hub.Location(folder), None, plan.device, source.trust_remote_code)
    if windows:
        design = Design(model, Spec.parse(spec), equal_windows(windows))
    else:
        design = make_cache(model, spec, tokenizer=source.tokenizer).design
    return write_shard(folder / hub.KV_CALIBRATION, design.calibration())
