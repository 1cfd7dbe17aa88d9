"""The angles of RoPE for a batch, from the model's own rotary module."""

import copy
import threading

import torch
from transformers import PreTrainedModel

from compress.arch import DecoderSpec
from compress.arch.rope import steady_length
from compress.runtime.batch import Batch, Entry

LEAST_POSITIONS = 1024


class RotaryTable:
    """Keeps the angles of the positions so far, where they don't depend on a text's length."""

    def __init__(self, model: PreTrainedModel, spec: DecoderSpec) -> None:
        self._device = model.device
        self._ropes = spec.ropes
        # Some kinds keep their frequencies between calls, so the model's own is left alone.
        shared = {id(model.config): model.config}
        self._modules = [copy.deepcopy(model.get_submodule(r.module), shared) for r in spec.ropes]
        self._lock = threading.Lock()
        context = model.config.get_text_config().max_position_embeddings
        self._longest = min(steady_length(model.config), context)
        tables = self._tables(torch.zeros((1, 1), dtype=torch.long))
        pairs = [table.shape[1] // 2 for table in tables]
        # Where each table's cosines begin, and how many there are. Its sines follow them.
        self.places = {r: (2 * sum(pairs[:i]), pairs[i]) for i, r in enumerate(spec.ropes)}
        self._table = self._compute([0])

    def __call__(self, batch: Batch) -> torch.Tensor:
        """FP32 [tokens, all tables' cosines and sines]."""
        parts = [self._for_entry(entry) for entry in batch]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _for_entry(self, entry: Entry) -> torch.Tensor:
        if entry.embedded and entry.embedded.positions is not None:
            return self._compute(entry.embedded.positions)
        start = entry.sequence.position
        stop = start + len(entry.tokens)
        text_length = max(stop, entry.sequence.rope_length)
        if start < 0 or text_length > self._longest:
            return self._compute([*range(start, stop), text_length - 1])[:-1]
        table = self._table
        if stop > len(table):
            size = int(min(self._longest, max(2 * stop, LEAST_POSITIONS)))
            table = self._table = self._compute(list(range(size)))
        return table[start:stop]

    def _compute(self, positions: list[int] | torch.Tensor) -> torch.Tensor:
        given = torch.as_tensor(positions).view(len(positions), -1)
        nothing = torch.empty((len(given), 0), dtype=torch.float32, device=self._device)
        return torch.cat([nothing, *self._tables(given)], dim=1)

    def _tables(self, positions: torch.Tensor) -> list[torch.Tensor]:
        """Positions are [tokens, axes]. Those of an image have three: time, height and width."""
        given = positions.T.to(self._device)
        given = given[:, None] if len(given) > 1 else given
        like, tables = given.new_empty(0, dtype=torch.float32), []
        with self._lock:
            for rope, module in zip(self._ropes, self._modules, strict=True):
                layer_type = [rope.layer_type] if rope.layer_type else []
                module(like, 0 * given[..., :1], *layer_type)  # Dynamic RoPE forgets longer texts.
                sides = [side[0] for side in module(like, given, *layer_type)]
                pairs = sides[0].shape[1] // (2 if rope.repeats else 1)
                tables.append(torch.cat([side[:, :pairs] for side in sides], dim=1))
        return tables
