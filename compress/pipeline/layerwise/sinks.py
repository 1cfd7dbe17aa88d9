"""What calibration does about attention sinks.

A text's first token becomes one, with a state hundreds of times the usual size. If rounding keeps
that from happening, every later token suffers. Yet its size must not decide how the others fare.
"""

from typing import Any

import torch

LARGEST = 3.0  # Over the median of a batch.
OPENING_LENGTH, MOST_OPENINGS = 4, 512
FIRST_TOKEN_WEIGHT = 8.0


def openings(batches: list[Any]) -> list[torch.Tensor]:
    """A batch of very short texts, cut from a quarter of the samples' tokens at most.

    The few first tokens of the samples say little about the others that a text may start with. If
    all samples start alike, as after a BOS token, there is no batch.
    """
    if not (batches and all(map(torch.is_tensor, batches))):
        return []
    if len(torch.cat([batch[:, 0] for batch in batches]).unique()) == 1:
        return []
    ids = torch.cat([batch.flatten() for batch in batches])
    if len(ids) < OPENING_LENGTH:
        return []
    texts = ids.unfold(0, OPENING_LENGTH, OPENING_LENGTH)
    return [texts[:: max(4, len(texts) // MOST_OPENINGS)][:MOST_OPENINGS].contiguous()]


def emphasis_of(hidden: torch.Tensor) -> torch.Tensor:
    """A factor [tokens, 1] for the inputs of each token of a batch [samples, length, width]."""
    factors = hidden.new_ones(hidden.shape[:-1])
    factors[..., 0] = FIRST_TOKEN_WEIGHT**0.5
    return factors.view(-1, 1)


def restraint_of(rows: torch.Tensor) -> torch.Tensor:
    """A factor [tokens, 1] that brings the huge ones of these rows down to the others' size."""
    sizes = rows.norm(dim=1, keepdim=True)
    return (LARGEST * sizes.median() / sizes).nan_to_num(1).clamp(max=1)
