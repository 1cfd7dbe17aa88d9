"""The native step in the shape of a model's `forward`, for transformers' loops to call."""

from functools import update_wrapper
from typing import Any

import torch
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from compress.kernels.cpu.attention import TILED_FROM
from compress.kv import QuantizedKVCache
from compress.runtime import media
from compress.runtime.batch import Backend, Entry, Sequence
from compress.runtime.cpu import CpuBackend
from compress.runtime.dynamic_cache import columns_of, is_plain, read_cache, write_cache
from compress.runtime.engine import Engine
from compress.runtime.native import NativeBackend
from compress.runtime.quantized import QuantizedBackend, steps_natively

_UNDERSTOOD = {"input_ids", "attention_mask", "position_ids", "logits_to_keep", "use_cache"}
_UNDERSTOOD |= {"cache", "return_dict"}


class NativeForward:
    """Stands in for `forward` during one `generate`. What it can't do goes to the modules."""

    def __init__(self, backend: NativeBackend, engine: Engine) -> None:
        update_wrapper(self, backend.model.forward)
        self.backend, self._engine = backend, engine
        self._sequences: list[Sequence] = []  # Their buffers serve again at the next call.
        self._media_arguments = media.media_arguments(backend.model)

    def __call__(self, *args: Any, **arguments: Any) -> Any:
        model, ids = self.backend.model, arguments.get("input_ids")
        if reason := "its arguments have no names" if args else self.obstacle(arguments):
            if arguments.get("inputs_embeds") is None:  # Only a prompt comes as embeddings.
                self._engine.warn(reason)
            return model.forward(*args, **arguments)
        assert ids is not None
        cache = DynamicCache() if arguments.get("cache") is None else arguments["cache"]
        past, count = columns_of(cache), ids.shape[1]
        wanted = min(count, arguments.get("logits_to_keep") or count)
        real, positions = real_columns(arguments), arguments.get("position_ids")
        positions = torch.arange(past, past + count) if positions is None else positions.cpu()
        new = torch.ones(ids.shape, dtype=torch.bool) if real is None else real[:, past:]
        by_row = zip(text_positions(positions).expand_as(new), new, strict=True)
        runs = [row[kept].tolist() for row, kept in by_row]
        has_media = any(arguments.get(name) is not None for name in self._media_arguments)
        is_ragged = new[:, -wanted:].all() and (has_media or all(map(_counts_up, runs)))
        if not is_ragged or self._is_for_the_modules(cache, count, has_media):
            return model.forward(**arguments)

        embedded = None
        if has_media and isinstance(self.backend, CpuBackend):
            marks = any(attention.sees_whole_images for attention in self.backend.spec.attentions)
            embedded = media.embed(model, arguments, marks)
        sequences, batch = self.sequences_in(cache, real, [run[0] for run in runs]), []
        for row, (sequence, kept) in enumerate(zip(sequences, new, strict=True)):
            # transformers scales RoPE for the longest of a batch.
            sequence.rope_length = int(positions.max()) + 1
            tokens, given = ids.cpu()[row, kept].tolist(), embedded and embedded.part((row, kept))
            batch.append(Entry(sequence, tokens, wanted, embedded=given))
        logits = self._backend_for(cache).step(batch)
        if isinstance(cache, QuantizedKVCache):
            cache.skip(past, new.numpy())
        else:
            write_cache(cache, sequences, real)
        return CausalLMOutputWithPast(logits=logits.view(len(ids), wanted, -1), cache=cache)

    def obstacle(self, arguments: dict[str, Any]) -> str | None:
        """What these arguments of `forward` ask that the native step can't do, if anything."""
        given = {name for name, x in arguments.items() if x is not None and x is not False}
        mask, cache = arguments.get("attention_mask"), arguments.get("cache")
        if unknown := given - _UNDERSTOOD - self._media_arguments:
            return f"the native step does not take {min(unknown)}"
        if "use_cache" not in given or not arguments.get("return_dict", True):
            return "the native step needs use_cache and return_dict"
        if isinstance(cache, QuantizedKVCache):
            if not steps_natively(self.backend, cache.factory):
                return f"the native step can't read the KV cache {cache.spec} here"
        elif cache is not None and not is_plain(cache):
            return f"the native step can't read this {type(cache).__name__}"
        if not isinstance(arguments.get("logits_to_keep", 0), int):
            return "logits_to_keep is not a number"
        if mask is not None and not (isinstance(mask, torch.Tensor) and mask.ndim == 2):
            return "the attention mask is not of shape [sequences, tokens]"
        has_gaps = mask is not None and (mask[:, 1:].int() < mask[:, :-1].int()).any()
        if has_gaps and self.backend.slides:
            return "a sliding window would have to count padding that follows tokens"
        # Speculative decoding by early exit lowers the number of layers for a while.
        config = self.backend.model.config.get_text_config()
        if config.num_hidden_layers != len(self.backend.spec.blocks):
            return "only some of the layers are to run"
        return None

    def sequences_in(
        self, cache: Any, real: torch.Tensor | None, positions: list[int]
    ) -> list[Sequence]:
        """The cache's rows as sequences, whose next tokens have these positions."""
        if isinstance(cache, QuantizedKVCache):
            cache.expect(len(positions))
            sequences = [Sequence([], row.layers, row.layers[0].length) for row in cache.rows]
            positions = [
                p + row.position_shift for p, row in zip(positions, cache.rows, strict=True)
            ]
        else:
            if len(self._sequences) != len(positions):
                self._sequences = self.backend.new_sequences([[] for _ in positions])
            sequences = self._sequences
            read_cache(cache, sequences, real)
        for sequence, position in zip(sequences, positions, strict=True):
            sequence.position_shift = position - sequence.length
        return sequences

    def _backend_for(self, cache: Any) -> Backend:
        if isinstance(cache, QuantizedKVCache):
            return QuantizedBackend(self.backend.model, cache.factory, self.backend)
        return self.backend

    def _is_for_the_modules(self, cache: Any, tokens: int, has_media: bool) -> bool:
        """Prompts are, on a GPU and for a cache with hooks."""
        if isinstance(cache, QuantizedKVCache) and cache.factory.has_hooks:
            has_started = cache.rows and all(row.layers[0].length for row in cache.rows)
            return not has_started or tokens > TILED_FROM
        if has_media and tokens > 1 and not isinstance(self.backend, CpuBackend):
            return True
        return tokens > self.backend.longest_step


def real_columns(arguments: dict[str, Any]) -> torch.Tensor | None:
    mask = arguments.get("attention_mask")
    return None if mask is None or mask.all() else mask.cpu().bool()


def text_positions(positions: torch.Tensor) -> torch.Tensor:
    """[sequences, tokens]. Where positions have axes for images, text is the same on them all."""
    return positions[-1] if positions.ndim == 3 else positions


def _counts_up(positions: list[int]) -> bool:
    return bool(positions) and positions == list(range(positions[0], positions[-1] + 1))
