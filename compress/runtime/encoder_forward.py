"""The `forward` of an encoder, whose blocks run natively on a ragged batch."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from compress.arch import Unsupported
from compress.arch.encoders import (
    WITH_DECODERS,
    EncoderSpec,
    describe_decoder,
    describe_encoder,
    encoder_of,
)
from compress.errors import CompressError
from compress.formats import Format
from compress.kernels.base import has_kernels
from compress.kernels.cpu.extension import native
from compress.models.modules.packed import PackedModule
from compress.runtime.cross_forward import CrossForward
from compress.runtime.encoder import PADDING, QUERY, TOKEN, NativeEncoder
from compress.runtime.stack_forward import Arguments, StackForward, check_agrees, has_only_settings

# The tensors that only the embedding reads. Position ids can also mark packed sequences.
EMBEDDED = ("input_ids", "token_type_ids", "inputs_embeds", "bool_masked_pos")
MEDIA = ("pixel_values", "input_features", "input_values")
PROBE_TOKENS, PROBE_NUDGE = 9, 1e-3
READ_OTHER_TOKENS = (*WITH_DECODERS, "dinov2")  # Their classifiers do.


def accelerate_encoder(model: PreTrainedModel) -> None:
    """Gives a model's packed encoder, and any decoder after it, a `forward` that runs natively."""
    with suppress(Unsupported, AttributeError):
        _accelerate(encoder_of(model), describe_encoder(model.config), EncoderForward)
        _accelerate(model.base_model.decoder, describe_decoder(model.config), CrossForward)


def _accelerate(stack: PreTrainedModel, spec: EncoderSpec, forward: type[StackForward]) -> None:
    modules = stack.get_submodule(spec.blocks).modules()
    if "forward" not in vars(stack) and any(isinstance(each, PackedModule) for each in modules):
        stack.forward = forward(stack, spec)


def set_token_pruning(model: PreTrainedModel, ratio: float) -> None:
    """Makes a classifier drop tokens as they go through its blocks, `ratio` of them in the end."""
    if not isinstance(ratio, int | float) or not 0 <= ratio < 1:
        raise CompressError(f"--prune-tokens is {ratio!r}: give a fraction from 0 to under 1")
    is_classifier = type(model).__name__.endswith(("SequenceClassification", "ImageClassification"))
    if not is_classifier or model.config.model_type in READ_OTHER_TOKENS:
        raise CompressError(
            f"--prune-tokens is for classifiers and rerankers that read their first token, and "
            f"{type(model).__name__} is none: leave it out"
        )
    if reason := why_not_native_encoder(model):
        raise CompressError(f"--prune-tokens needs the native step, but {reason}")
    encoder_of(model).forward.pruned = ratio


def why_not_native_encoder(model: PreTrainedModel) -> str | None:
    """The reason why a loaded model's encoder runs eagerly, if it does."""
    forward = vars(encoder_of(model)).get("forward")
    if not isinstance(forward, EncoderForward):
        return why_not_covered_encoder(model.config, {}) or "no block is packed"
    found = forward.native()
    return found if isinstance(found, str) else None


def why_not_covered_encoder(config: PreTrainedConfig, formats: Mapping[str, Format]) -> str | None:
    """The same, as far as a checkpoint's config and formats tell."""
    try:
        describe_encoder(config)
    except Unsupported as reason:
        return str(reason)
    if native is None:
        return "the CPU kernels were not built"
    lacking = (
        f"{n} is {f.label}, which has no C++ kernel"
        for n, f in formats.items()
        if not has_kernels(f)
    )
    return next(lacking, None)


class EncoderForward(StackForward[NativeEncoder]):
    """The `forward` of a base model, or of the encoder of one with two stacks.

    Attributes:
        pruned: The fraction of the tokens that has left before the last block, or None.
    """

    pruned: float | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"pruned": self.pruned}

    def _serves(self, given: Arguments) -> bool:
        return has_only_settings(given, (*EMBEDDED, *MEDIA, "attention_mask"))

    def _run(self, blocks: NativeEncoder, given: Arguments) -> Any:
        roles = _roles(given, self._model.config)
        if roles is not None:
            given["attention_mask"] = None
        return self._forward_with(partial(self._all_blocks, blocks, roles), given)

    def _all_blocks(
        self,
        blocks: NativeEncoder,
        roles: torch.Tensor | None,
        hidden: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Takes a block's arguments, after its own two."""
        if (bias := blocks.position_bias(hidden.shape[1], hidden.shape[1])) is not None:
            args = args[0], bias, *args[2:]
        if (args[0] if args else kwargs.get("attention_mask")) is not None:  # The model's own.
            return _through_modules(blocks, hidden, *args, **kwargs)
        kept = [] if self.pruned is None else _schedule(self.pruned, len(blocks.modules))
        return blocks.run(
            hidden, roles, args[1][0] if blocks.spec.has_position_bias else None, kept
        )

    def _build(self) -> NativeEncoder:
        blocks = NativeEncoder(self._model, self._spec)
        like = blocks.modules[0].get_parameter(f"{self._spec.mlp.norm}.weight")
        draw = torch.Generator().manual_seed(0)
        values, noise = (torch.randn(1, PROBE_TOKENS, len(like), generator=draw) for _ in range(2))
        hidden, nudged = values.to(like), (values + PROBE_NUDGE * noise).to(like)
        bias = blocks.position_bias(PROBE_TOKENS, PROBE_TOKENS)
        others = (None,) if bias is None else (None, bias)
        expected = _through_modules(blocks, hidden, *others)
        # Where activations are quantized, one that rounds the other way changes all later ones.
        spread = torch.dist(_through_modules(blocks, nudged, *others), expected).item()
        check_agrees(blocks.run(hidden, bias=None if bias is None else bias[0]), expected, spread)
        return blocks


def _through_modules(
    blocks: NativeEncoder, hidden: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    for block in blocks.modules:
        output = block(hidden, *args, **kwargs)
        hidden = output[0] if blocks.spec.has_position_bias else output
    return hidden


def _schedule(pruned: float, blocks: int) -> list[float]:
    """The kept fraction falls evenly. After the last attention, only the first token is read."""
    return [1 - pruned * (index + 1) / (blocks - 1) for index in range(blocks - 1)] + [0.0]


def _roles(given: Mapping[str, Any], config: PreTrainedConfig) -> torch.Tensor | None:
    """What each position of a batch of texts is, if the call has an ordinary mask for them."""
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if not (isinstance(ids, torch.Tensor) and isinstance(mask, torch.Tensor)):
        return None
    if ids.ndim != 2 or mask.shape != ids.shape or not (ids.is_cpu and mask.is_cpu):
        return None
    # ColBERT masks the tokens that it adds to a query, and then reads their states.
    is_padding = ids.numpy() == getattr(config, "pad_token_id", None)
    masked = torch.from_numpy(np.where(is_padding, PADDING, QUERY).astype(np.uint8))
    return masked.masked_fill_(mask.bool(), TOKEN)
