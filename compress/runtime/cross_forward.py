"""The `forward` of an encoder-decoder's decoder.

The modules read the opening tokens, and make the keys and values of the encoder's states. Each
token after those is one native step, on the same cache.
"""

import copy
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache

from compress.runtime.encoder import NativeCrossDecoder, halves_of
from compress.runtime.stack_forward import Arguments, StackForward, check_agrees, has_only_settings

TENSORS = ("input_ids", "position_ids", "attention_mask", "cache")
ENCODED = ("encoder_hidden_states", "encoder_attention_mask")
PROBE_TOKENS = 5


class CrossForward(StackForward[NativeCrossDecoder]):
    def _serves(self, given: Arguments) -> bool:
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        return (
            has_only_settings(given, TENSORS + ENCODED)
            and given.get("use_cache") is True
            and given.get("encoder_hidden_states") is not None
            and isinstance(ids, torch.Tensor)
            and ids.is_cpu
            and ids.shape[1:] == (1,)
            and (mask is None or (mask.ndim == 2 and bool(mask.all())))
            and self._is_filled(given.get("cache"), len(ids))
            and _lengths(given) is not None
        )

    def _is_filled(self, cache: object, sequences: int) -> bool:
        """Whether it is an ordinary cache, through which all blocks have been."""
        if not isinstance(cache, EncoderDecoderCache):
            return False
        count = len(self._model.get_submodule(self._spec.blocks)._modules)
        layers = [layer for half in halves_of(cache) for layer in half.layers[:count]]
        return (
            all(type(half) is DynamicCache for half in halves_of(cache))
            and len(layers) == 2 * count
            and all(cache.is_updated.get(index) for index in range(count))
            and all(type(layer) is DynamicLayer and layer.get_seq_length() for layer in layers)
            and all(x.keys.is_contiguous() and x.values.is_contiguous() for x in layers)
            and {(len(x.keys), x.keys.dtype, x.keys.requires_grad) for x in layers}
            == {(sequences, self._model.dtype, False)}
        )

    def _run(self, blocks: NativeCrossDecoder, given: Arguments) -> Any:
        lengths = _lengths(given) or []
        return self._forward_with(
            lambda hidden, *_, **__: blocks.step(hidden, given["cache"], lengths),
            given | {"encoder_attention_mask": None}
            if "encoder_attention_mask" in given
            else given,
        )

    def _build(self) -> NativeCrossDecoder:
        model, draw = self._model, torch.Generator().manual_seed(0)
        blocks = NativeCrossDecoder(model, self._spec)
        ids = torch.randint(model.config.vocab_size, (1, 3), generator=draw)
        states = torch.randn(1, PROBE_TOKENS, model.config.d_model, generator=draw)
        given = {"encoder_hidden_states": states.to(model.dtype), "use_cache": True}
        cache = type(model).forward(model, input_ids=ids[:, :-1], **given).cache
        given["input_ids"] = ids[:, -1:]
        found = self._run(blocks, given | {"cache": copy.deepcopy(cache)})
        check_agrees(found[0], type(model).forward(model, **given, cache=cache)[0])
        return blocks


def _lengths(given: Arguments) -> list[int] | None:
    """The encoder's positions that each sequence attends to, if any padding is on the right."""
    shape, mask = given["encoder_hidden_states"].shape[:2], given.get("encoder_attention_mask")
    if mask is None:
        return [shape[1]] * len(given["input_ids"])
    if mask.shape != shape:
        return None
    lengths = mask.bool().sum(1)
    is_plain = lengths.all() and mask.bool().equal(torch.arange(shape[1]) < lengths[:, None])
    return lengths.tolist() if is_plain else None
