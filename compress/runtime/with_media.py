"""The backend for a request whose prompt has images."""

from typing import Any

import torch

from compress.runtime.batch import Backend, Batch, Entry, Sequence, split_step
from compress.runtime.dynamic_cache import read_cache
from compress.runtime.eager import EagerBackend, prepare
from compress.runtime.engine import Engine
from compress.runtime.forward import NativeForward, text_positions
from compress.runtime.native import NativeBackend


def backend_with_media(engine: Engine, usual: Backend, media: dict[str, Any]) -> Backend:
    """`media` are what a processor gives beside a prompt's ids, such as `pixel_values`."""
    if isinstance(usual, NativeBackend):
        return _MediaBackend(usual, engine, media)
    return EagerBackend(usual.model, **media)


class _MediaBackend(Backend):
    """Reads a prompt whole, as `generate` would, and then takes the native step."""

    reuses_prefixes = False

    def __init__(self, native: NativeBackend, engine: Engine, media: dict[str, Any]) -> None:
        super().__init__(native.model)
        self._native, self._engine, self._media = native, engine, media

    def new_sequences(self, prompts: list[list[int]]) -> list[Sequence]:
        return self._native.new_sequences(prompts)

    @torch.no_grad()
    def step(self, batch: Batch) -> torch.Tensor:
        return split_step(batch, lambda e: e.sequence.length > 0, self._native.step, self._read)

    def _read(self, entry: Entry) -> torch.Tensor:
        model, sequence = self.model, entry.sequence
        ids = torch.tensor([entry.tokens], device=model.device)
        arguments = prepare(model, ids, **self._media).arguments
        arguments["logits_to_keep"] = entry.logits
        inputs = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **arguments)
        output = NativeForward(self._native, self._engine)(**inputs, return_dict=True)
        read_cache(output.cache, [sequence], None)
        last = int(text_positions(arguments["position_ids"])[0, -1])
        sequence.position_shift = last + 1 - sequence.length
        logits: torch.Tensor = output.logits[0, -entry.logits :]
        return logits.float()
