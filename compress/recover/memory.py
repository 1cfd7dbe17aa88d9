"""The memory that training a whole model takes, besides the packed model itself."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

# Its start, unit, change and gradient, and Adam's two moments.
BYTES_A_TRAINED_VALUE = 24
# The backward pass keeps a matrix's levels and scales, its decoded values and their BF16 copy.
BYTES_A_DECODED_WEIGHT = 16
# For each input and output of a projection.
BYTES_AN_ACTIVATION = 8
# For each pair of tokens, and each channel of the hidden states: BF16 scores of 64-wide heads.
BYTES_A_SCORE = 1 / 64
# The teacher's logits, the student's, their gradient, and the head's temporaries.
BYTES_A_LOGIT = 20


@dataclass(frozen=True)
class TrainingMemory:
    """In bytes."""

    plain: int
    checkpointed: int  # With gradient checkpointing, which keeps one block's tensors at a time.


def training_memory(
    shapes: Mapping[str, torch.Size],
    blocks: list[str],
    tokens: int,
    vocabulary: int,
    trained_values: int,
    packed_bytes: int,
    frozen: float = 0.0,
) -> TrainingMemory:
    """Estimates the peak of one step.

    Args:
        shapes: Those of the blocks' projections, by name.
        blocks: The blocks' names.
        tokens: How many one batch has.
        vocabulary: The width of the logits.
        trained_values: How many numbers are trained.
        packed_bytes: The size of the projections, which are held again in the checkpoint's layout.
        frozen: The fraction of the projections that a step does not train.
    """
    # What follows a frozen projection still keeps its outputs.
    by_weight = BYTES_A_DECODED_WEIGHT * (1 - frozen)
    by_activation = BYTES_AN_ACTIVATION * (1 - frozen / 2)
    by_block = [
        sum(
            round(by_weight * shape.numel() + by_activation * tokens * sum(shape))
            for name, shape in shapes.items()
            if name.startswith(f"{block}.")
        )
        for block in blocks
    ]
    held = BYTES_A_TRAINED_VALUE * trained_values + packed_bytes
    logits = BYTES_A_LOGIT * tokens * vocabulary
    hidden = min(columns for _, columns in shapes.values())
    block_inputs = 4 * len(blocks) * tokens * hidden
    scores = round(BYTES_A_SCORE * len(blocks) * tokens**2 * hidden)
    bf16_head = 2 * vocabulary * hidden
    # Decoding the largest matrix, and its gradient, take temporaries of that size again.
    temporaries = BYTES_A_DECODED_WEIGHT * max(shape.numel() for shape in shapes.values())
    return TrainingMemory(
        plain=held + sum(by_block) + scores + bf16_head + max(logits, temporaries),
        checkpointed=held + block_inputs + max(logits, max(by_block) + temporaries),
    )
