"""What an encoder-decoder writes for its inputs, which then serves as its decoder's input."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.formats import Tensors
from compress.models.blockwise.activations import LABEL, in_batches
from compress.models.source.config import context_length

LONGEST_OUTPUT = 48  # Tokens.


@torch.no_grad()
def with_own_outputs(model: PreTrainedModel, samples: Sequence[Tensors]) -> list[Tensors]:
    """Gives each input of an encoder-decoder what the model writes for it, for its decoder."""
    done = []
    for batch in in_batches(samples):
        inputs = {name: tensor.to(model.device) for name, tensor in batch.items() if name != LABEL}
        for index, ids in enumerate(written_for(model, inputs)):
            done.append({name: t[index] for name, t in batch.items()} | {"decoder_input_ids": ids})
    return done


def written_for(
    model: PreTrainedModel, inputs: dict[str, Any], length: int = LONGEST_OUTPUT
) -> list[torch.Tensor]:
    """Decodes a batch greedily. Each output has its opening tokens, and not its end token."""
    if not model.can_generate():
        return list(inputs["input_ids"].cpu())
    longest = getattr(model.config, "max_target_positions", None) or context_length(model.config)
    written = model.generate(
        **inputs,
        max_length=min(length, longest or length),
        min_length=0,
        do_sample=False,
        num_beams=1,
        return_dict_in_generate=True,
    )
    stated = model.generation_config.eos_token_id
    end_tokens, outputs = torch.tensor(-1 if stated is None else stated), []
    for ids in written["sequences"].cpu():
        # What follows the end is padding. A decoder may also begin with that token.
        ends = torch.isin(ids[1:], end_tokens)
        outputs.append(ids[: 1 + int(ends.int().argmax())] if ends.any() else ids)
    return outputs
