"""A decoder's `forward`, with a way through for quantized KV caches. Other calls are unchanged."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import update_wrapper
from typing import Any

import numpy as np
import torch
from torch import nn

from compress.errors import CompressError
from compress.kv.attention import packed_attention
from compress.kv.cache import KeylessLayer, QuantizedKVCache

# A prompt attends exactly within a chunk, and to the packed form of earlier chunks.
CHUNK_TOKENS = 1024

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call of the decoder."""

    per_token: dict[str, torch.Tensor]  # Each is [sequences, tokens, ...].
    others: dict[str, Any]
    real: np.ndarray  # [sequences, tokens], false for padding.

    def columns(self, index: slice | np.ndarray) -> "Inputs":
        """Only some columns, given by a slice or for each sequence as [sequences, tokens]."""
        rows = slice(None) if isinstance(index, slice) else np.arange(len(index))[:, None]
        per_token = {name: x[rows, index] for name, x in self.per_token.items()}
        return replace(self, per_token=per_token, real=self.real[rows, index])

    def positions(self, past: int) -> torch.Tensor:
        """The positions that were given, or else those that follow `past` columns."""
        device, (sequences, count) = next(iter(self.per_token.values())).device, self.real.shape
        counted = torch.arange(past, past + count, device=device).expand(sequences, count)
        if (given := self.per_token.get("position_ids", counted)).ndim > 2:
            raise CompressError("this KV cache can't take the positions of images: use another")
        return given

    def as_arguments(self) -> dict[str, torch.Tensor]:
        """The tensors for each token, where positions with several axes have those first again."""
        positions = self.per_token.get("position_ids")
        if positions is None or positions.ndim == 2:
            return self.per_token
        return self.per_token | {"position_ids": positions.movedim(-1, 0)}


class QuantizedForward:
    def __init__(self, decoder: Any, replaced: Callable[..., Any] | None = None) -> None:
        """`replaced` is a `forward` that the decoder had been given before."""
        self.decoder, self.replaced = decoder, replaced
        self.factories: dict[Any, Any] = {}  # Those that were made for it without given text.
        self._forward = replaced or type(decoder).forward.__get__(decoder)
        update_wrapper(self, self._forward, updated=())
        # The choice of attention is in the config, which all threads share.
        self._lock = threading.RLock()

    @staticmethod
    def of(decoder: nn.Module) -> "QuantizedForward":
        """The decoder's, which it is given at the first call."""
        forward = vars(decoder).get("forward")
        if not isinstance(forward, QuantizedForward):
            forward = decoder.forward = QuantizedForward(decoder, forward)
        return forward

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return QuantizedForward, (self.decoder, self.replaced)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        caches = [x for x in (*args, *kwargs.values()) if isinstance(x, QuantizedKVCache)]
        with self._lock:
            if not caches:
                return self._forward(*args, **kwargs)
            cache = caches[0]
            if cache.factory.forward is not self:
                raise CompressError(
                    "the cache is from another model: call make_cache with this one"
                )
            names = inspect.signature(self._forward).parameters if args else ()
            inputs = _read_inputs(dict(zip(names, args, strict=False)) | kwargs, cache)
            cache.expect(len(inputs.real))
            with packed_attention(self.decoder.config):
                for method in cache.spec.methods.values():
                    inputs = method.rewrite(inputs, cache)
                outputs = [self.run(chunk, cache, to_come) for chunk, to_come in chunks(inputs)]
        return _joined(outputs)

    def run(self, inputs: Inputs, cache: QuantizedKVCache, to_come: list[int]) -> Any:
        """One pass of the decoder, over a chunk that `to_come` tokens of each sequence follow."""
        columns, past = cache.columns, cache.get_seq_length()
        others = {
            name: cache if isinstance(value, QuantizedKVCache) else value
            for name, value in inputs.others.items()
        }
        if "attention_mask" in others:  # Some families count their positions by it.
            mask = torch.from_numpy(np.hstack([cache.stored(), inputs.real]))
            others["attention_mask"] = mask.to(others["attention_mask"])
        with ExitStack() as hooks:
            for method in cache.spec.methods.values():
                hooks.enter_context(method.during(inputs, cache))
            for layer in cache.layers:
                if isinstance(layer, KeylessLayer):
                    hooks.enter_context(layer.during_pass(inputs.real.sum(1).tolist()))
            columns.real, columns.to_come = inputs.real, [n + cache.expected for n in to_come]
            try:
                return self._forward(**inputs.as_arguments(), **others)
            finally:
                columns.real = None
                cache.skip(past, inputs.real)


def chunks(inputs: Inputs) -> Iterator[tuple[Inputs, list[int]]]:
    """Each chunk, and the tokens after it. They are cut from the end, where a batch is aligned."""
    for stop in reversed(range(inputs.real.shape[1], 0, -CHUNK_TOKENS)):
        chunk = inputs.columns(slice(max(0, stop - CHUNK_TOKENS), stop))
        yield chunk, inputs.real[:, stop:].sum(1).tolist()


def _read_inputs(arguments: dict[str, Any], cache: QuantizedKVCache) -> Inputs:
    given = {name: x for name, x in arguments.items() if x is not None and name != "cache_position"}
    tokens, mask = given.get("input_ids", given.get("inputs_embeds")), given.get("attention_mask")
    if tokens is None or not tokens.numel():
        raise CompressError("there are no tokens to run")
    sequences, count = tokens.shape[:2]
    if given.get("output_attentions"):
        raise CompressError("attention over a quantized KV cache has no weights to output")
    shape = (sequences, cache.get_seq_length() + count)
    if mask is not None and getattr(mask, "shape", None) != shape:
        raise CompressError(
            f"a quantized KV cache needs an attention mask of shape {list(shape)}, or none"
        )
    per_token = {name: given.pop(name) for name in _PER_TOKEN if name in given}
    if (positions := per_token.get("position_ids")) is not None:
        axes = (positions[-3:] if positions.ndim == 3 else positions[None]).expand(
            -1, sequences, count
        )
        per_token["position_ids"] = axes[0] if (axes == axes[0]).all() else axes.movedim(0, -1)
    if mask is None:
        return Inputs(per_token, given, np.ones((sequences, count), bool))
    return Inputs(per_token, given, mask[:, -count:].cpu().numpy() != 0)


def _joined(outputs: list[Any]) -> Any:
    """Hidden states are joined along the tokens. All else is the last chunk's."""
    last = outputs[-1]
    if len(outputs) == 1:
        return last
    if isinstance(last, torch.Tensor) and last.ndim == 3:
        return torch.cat(outputs, dim=1)
    if isinstance(last, dict):
        return type(last)(**{name: _joined([output[name] for output in outputs]) for name in last})
    if type(last) is tuple:
        return tuple(_joined(list(parts)) for parts in zip(*outputs, strict=True))
    return last
