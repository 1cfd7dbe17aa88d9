"""The native decoder, on tensors."""

import threading
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from compress.kernels.cpu.attention import native_place
from compress.kernels.cpu.extension import native
from compress.kv import PackedCache
from compress.runtime.describe import Description
from compress.runtime.memory import Memory
from compress.runtime.packed_memory import PackedMemory

# Tokens in one native call. It bounds the working memory, and the wait for Ctrl-C.
CHUNK_TOKENS = 192


class Engine(Description):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.dtype: torch.dtype = model.dtype
        self._vocabulary = model.lm_head.out_features
        self._softcap = getattr(model.config, "final_logit_softcapping", None)
        self._body = model.model
        self._rotary = model.model.rotary_emb
        self._rotary_lock = threading.Lock()  # Some kinds keep their frequencies between calls.

    def reads(self, cache: PackedCache) -> bool:
        """Whether a step can go on from this cache. A prompt goes into it through the modules."""
        design = cache.design
        return (
            design.reader.decoder is self._body
            and design.has_cpu_kernel
            and cache.timeline.slots > 0
        )

    def memory_of(self, cache: Any, sequences: int) -> Memory | PackedMemory:
        if isinstance(cache, PackedCache):
            return PackedMemory(cache)
        return Memory.of(cache, self, sequences, self.dtype)

    def rotations(self, positions: torch.Tensor) -> np.ndarray:
        """[tables, sequences, tokens, (cos, sin), half], by the model's own rotary module."""
        like = torch.empty(0, dtype=torch.float32, device="cpu")
        with self._rotary_lock:
            tables = [
                torch.stack(self._rotary(like, positions, *([kind] if kind else [])), dim=-2)
                for kind in self.layer_types
            ]
        return torch.stack(tables).chunk(2, dim=-1)[0].numpy()

    def step(
        self,
        ids: np.ndarray,
        rotations: np.ndarray,
        visible: np.ndarray | None,
        memory: Memory | PackedMemory,
        kept: int = 1,
    ) -> torch.Tensor:
        """Adds ids [sequences, tokens] to the memory, and gives the last `kept` ones' logits.

        Those attend one at a time, so checking a draft gives exactly what decoding it would.
        """
        sequences, tokens = ids.shape
        memory.reserve(tokens)
        size, first_kept = max(1, CHUNK_TOKENS // sequences), tokens - kept
        parts = []
        for start in range(0, tokens, size):
            stop = min(tokens, start + size)
            tiled = min(max(first_kept, start), stop) - start
            parts.append(np.empty((sequences, stop - start - tiled, self._vocabulary), np.float32))
            context = self.context(rotations[:, :, start:stop], visible, memory, tiled)
            self.decoder.step(context, np.ascontiguousarray(ids[:, start:stop]), parts[-1])
            memory.end(stop - start)
        return self.capped(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1))

    def context(
        self,
        rotations: np.ndarray,
        visible: np.ndarray | None,
        memory: Memory | PackedMemory,
        tiled: int,
    ) -> Any:
        place, layers = memory.begin(rotations.shape[2], visible)
        return native.Context(np.ascontiguousarray(rotations), native_place(place, tiled), layers)

    def capped(self, values: np.ndarray) -> torch.Tensor:
        logits = torch.from_numpy(values)
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits
