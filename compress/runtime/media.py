"""Runs a vision-language model as far as its language model, and catches what that is given."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

_NO_MEDIA = {"input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "labels"}
_NO_MEDIA |= {"use_cache", "logits_to_keep", "kwargs", "lm_kwargs", "return_dict"}
_IMAGE_TYPES = (1, 2)  # What processors mark the tokens of images and videos with.


class Embedded(NamedTuple):
    """Tokens as a language model's blocks take them. Each tensor's first axis is the tokens."""

    hidden: torch.Tensor
    positions: torch.Tensor | None = None  # [tokens, axes], if they don't just count up.
    layer_embeddings: torch.Tensor | None = None
    additions: torch.Tensor | None = None  # To the hidden states, after each of the first blocks.
    is_image: torch.Tensor | None = None  # Given only where an image's tokens see each other.

    def part(self, index: Any) -> "Embedded":
        return Embedded(*(None if x is None else x[index] for x in self))  # type: ignore[arg-type]


def media_arguments(model: PreTrainedModel) -> set[str]:
    """The arguments of `forward` that are for the towers around a language model."""
    if model.config is model.config.get_text_config():
        return set()
    names = set(inspect.signature(type(model).forward).parameters) - {"self"} - _NO_MEDIA
    return {name for name in names if not name.startswith("output_")} | {"mm_encoder_outputs"}


def embed(model: PreTrainedModel, arguments: dict[str, Any], marks_images: bool) -> Embedded:
    """What these arguments of `forward` come to, with a first axis for the sequences."""
    try:
        _catching(model, model.get_decoder()).forward(**arguments)
    except _Caught as caught:
        given = caught.args[0]
    hidden, positions = given["inputs_embeds"].float(), given.get("position_ids")
    sequences, tokens, _ = hidden.shape
    if positions is not None:  # A first of four axes counts the tokens, for the masks.
        axes = positions[-3:] if positions.ndim == 3 else positions[None]
        positions = axes.expand(-1, sequences, tokens).movedim(0, -1)
    additions = None
    if features := given.get("deepstack_visual_embeds"):
        additions = hidden.new_zeros((sequences, tokens, len(features) * hidden.shape[2]))
        additions[given["visual_pos_masks"]] = torch.cat(list(features), dim=-1).float()
    types = arguments.get("token_type_ids")
    types = arguments.get("mm_token_type_ids") if types is None else types
    is_image = None
    if marks_images and types is not None:
        is_image = torch.isin(types[:, -tokens:], torch.tensor(_IMAGE_TYPES))
    return Embedded(hidden, positions, given.get("per_layer_inputs"), additions, is_image)


class _Caught(Exception):
    pass


def _catching(module: nn.Module, decoder: nn.Module) -> nn.Module:
    """A shallow copy whose decoder raises its arguments, so that other threads see no change."""

    def catch(**arguments: Any) -> None:
        raise _Caught(arguments)

    twin = copy.copy(module)
    vars(twin).pop("forward", None)
    if module is decoder:
        twin.forward = catch
        return twin
    twin._modules = dict(module._modules)
    for name, child in module.named_children():
        if any(each is decoder for each in child.modules()):
            twin._modules[name] = _catching(child, decoder)
    return twin
