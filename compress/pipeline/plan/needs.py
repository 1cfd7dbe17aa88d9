"""Estimates of the memory and the disk that a run needs."""

import math
from dataclasses import dataclass

import torch

from compress.arch.memory import kv_bytes
from compress.errors import CompressError
from compress.models.blockwise.activations import BATCH_TOKENS, room_in_memory
from compress.models.source.kinds import continues_text
from compress.pipeline.plan.index import ModelIndex
from compress.recipe import Recipe
from compress.text import written
from compress.util.memory import free_memory

PROCESS = 550_000_000  # Python, torch and transformers.
FP32 = 4
WRITER_BYTES = 0.7  # For each parameter of the 4-bit copy that writes the calibration text.
FEWEST_GRADIENT_TOKENS = 4096
GRADIENT_TOKENS_A_CHANNEL = {"cpu": 4, "cuda": 8}  # Of the residual stream.


@dataclass(frozen=True)
class Needs:
    """In bytes: the peak of memory on the device, and the disk beside the output."""

    memory: int
    scratch: int


def estimate_needs(index: ModelIndex, recipe: Recipe, device: torch.device, writes: bool) -> Needs:
    """`writes` says whether the model writes its own calibration text."""

    def values(part: str | None) -> int:
        return sum(math.prod(spec.shape) for spec in index.tensors[part].values())

    block = max(index.structure.blocks, key=values, default=None)
    source_width = max(dtype.itemsize for dtype in index.source.weights.dtypes.values())
    outside = values(None) * (source_width + 2)  # As read, packed, and in a kernel's layout.
    samples, seq_len = recipe.calibration.samples, recipe.calibration.seq_len
    if not (recipe.needs_data and samples and seq_len):
        return Needs(PROCESS + max(outside, values(block) * (source_width + FP32)), 0)

    names = [name for name in index.projections if name.startswith(f"{block}.")]
    shapes = [index.shape(name) for name in names or index.projections]
    hidden = min(columns for _, columns in shapes)
    columns = max(columns for _, columns in shapes)
    experts = max((len(stage.units) for stage in index.stages[str(block)]), default=1)
    # A Hessian for each expert, the cross moment and the factor; then copies of the weight.
    solving = FP32 * ((experts + 2) * columns**2 + 6 * max(map(math.prod, shapes)))
    activations = 6 * FP32 * max(map(max, shapes)) * max(BATCH_TOKENS, seq_len)
    memory = PROCESS + max(outside, values(block) * FP32 + solving + activations)

    states = FP32 * samples * seq_len * (12 * hidden + columns)
    is_weighed = any(step.weigh_outputs for step in recipe.quantizers)
    is_weighed |= recipe.needs_sensitivity
    is_weighed |= any(step.chooses_units for step in recipe.structured_pruning)
    if is_weighed and index.is_chain and continues_text(index.source.model):
        # The backward pass keeps every block's inputs.
        tokens = min(samples * seq_len, gradient_tokens(index, device))
        states = max(states, FP32 * tokens * hidden * (len(index.stages) + 1))
    saved = FP32 * samples * seq_len * 4 * hidden  # For resuming, wherever the rest is kept.
    scratch = max(saved, states - room_in_memory(device))
    if (recipe.needs_sensitivity or recipe.held_out) and not continues_text(index.source.model):
        memory += FP32 * index.parameters  # The original runs in one piece.
    if writes:
        memory = max(memory, PROCESS + _memory_to_write(index, samples, seq_len, device))
    return Needs(memory, scratch)


def gradient_tokens(index: ModelIndex, device: torch.device) -> int:
    """How many tokens the backward pass that weighs the outputs takes, if there are as many."""
    return max(FEWEST_GRADIENT_TOKENS, GRADIENT_TOKENS_A_CHANNEL[device.type] * index.width)


def check_memory_to_write(index: ModelIndex, recipe: Recipe, device: torch.device) -> None:
    """Refuses to let a model write its calibration text if its 4-bit copy won't fit."""
    samples, seq_len = recipe.calibration.samples or 1, recipe.calibration.seq_len or 1
    needed, free = _memory_to_write(index, samples, seq_len, device), free_memory(device)
    if needed > free:
        raise CompressError(
            f"the model needs {needed / 1e9:.1f} GB on {device} to write its own calibration "
            f"text, and {free / 1e9:.1f} GB are free: pass --calib"
        )


def _memory_to_write(index: ModelIndex, samples: int, seq_len: int, device: torch.device) -> int:
    """A GPU's batch is sized to the memory that is left, so it needs room for only one sample."""
    model = index.source.model
    batch = 1 if device.type == "cuda" else written.batch_size(model, seq_len, FP32, device)
    cache = kv_bytes(model, min(samples, batch) * seq_len, FP32)
    return int(WRITER_BYTES * index.parameters) + cache
