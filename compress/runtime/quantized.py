"""The backend for sequences whose KV caches are quantized."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.kernels.cpu.attention import TILED_FROM
from compress.kv import CacheFactory
from compress.kv.cache import Row
from compress.kv.forward import CHUNK_TOKENS
from compress.kv.state import PackedKV
from compress.runtime.batch import Backend, Batch, Entry, Sequence, split_step
from compress.runtime.cpu import CpuBackend


def steps_natively(backend: Backend | None, factory: CacheFactory) -> bool:
    """Whether this backend can read and write such a cache."""
    return (
        isinstance(backend, CpuBackend)
        and factory.has_cpu_kernel
        and factory.forward.decoder is backend.model.get_decoder()
    )


class QuantizedBackend(Backend):
    """Takes the native step where it can. A method with hooks needs the modules for prompts."""

    has_exact_prefixes = False  # A fresh prompt attends to its own tokens before they are packed.

    def __init__(self, model: PreTrainedModel, factory: CacheFactory, native: Any) -> None:
        super().__init__(model)
        self._factory = factory
        self._native: Any = native if steps_natively(native, factory) else None
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        # What was dropped for one prompt may be just what the next needs.
        self.reuses_prefixes = factory.keeps_every_token
        # The modules leave a recurrent layer no state for each guess.
        self.can_rewind = self._native is not None or not factory.has_recurrent_layers

    def new_sequences(self, prompts: list[list[int]]) -> list[Sequence]:
        return [Sequence(list(ids), self._factory.new_cache().new_states()) for ids in prompts]

    @torch.no_grad()
    def step(self, batch: Batch) -> torch.Tensor:
        if self._native is None:
            return torch.cat([self._through_modules(entry) for entry in batch])
        return split_step(batch, _is_decoding, self._native.step, self._read_prompt)

    def _read_prompt(self, entry: Entry) -> torch.Tensor:
        if self._factory.has_hooks:
            return self._through_modules(entry)
        if not entry.sequence.length:
            self._factory.start(entry.sequence.layers)
        return torch.cat([self._read_chunk(*chunk) for chunk in _chunks(entry)])

    def _read_chunk(self, entry: Entry, to_come: int) -> torch.Tensor:
        for state in entry.sequence.layers:
            if isinstance(state, PackedKV):
                state.to_come = to_come
        logits: torch.Tensor = self._native.step([entry])
        return logits

    def _through_modules(self, entry: Entry) -> torch.Tensor:
        sequence, tokens, wanted, *_ = entry
        cache = self._factory.new_cache()
        cache.rows.append(Row(sequence.layers))
        options = {"logits_to_keep": wanted} if self._keeps_logits else {}
        ids = torch.tensor([tokens], device=self.model.device)
        logits = self.model(input_ids=ids, use_cache=True, cache=cache, **options).logits
        sequence.layers = cache.rows[0].layers
        sequence.length += len(tokens)
        return logits[0, -wanted:].float()


def _chunks(entry: Entry) -> Iterator[tuple[Entry, int]]:
    """Those of the modules, each with the tokens after it. None may cut an image in two."""
    count = len(entry.tokens)
    size = count if entry.embedded and entry.embedded.is_image is not None else CHUNK_TOKENS
    for stop in reversed(range(count, 0, -size)):
        yield entry.part(max(0, stop - size), stop), count - stop


def _is_decoding(entry: Entry) -> bool:
    return entry.sequence.length > 0 and len(entry.tokens) <= TILED_FROM
