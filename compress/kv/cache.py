"""The quantized KV cache, as transformers sees it.

transformers thinks of a batch as a rectangle of columns. Here each sequence has states of its own,
which store no padding, and the cache only remembers which columns each of them left out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from compress.errors import CompressError
from compress.kernels.attention import Scoring
from compress.kv.base import LayerState
from compress.kv.recurrent import RecurrentState
from compress.kv.spec import Spec
from compress.kv.state import LayerPlan, PackedKV

if TYPE_CHECKING:
    from compress.kv.factory import CacheFactory


@dataclass
class Row:
    """One sequence of the batch."""

    layers: list[Any]  # A LayerState for each block.
    gaps: list[int] = field(default_factory=list)  # The columns that it did not store.
    position_shift: int = 0  # Added to its positions, once a filter has shortened its prompt.

    def copy(self) -> "Row":
        return Row([state.copy() for state in self.layers], list(self.gaps), self.position_shift)


@dataclass
class Columns:
    """What all layers of a cache share."""

    rows: list[Row] = field(default_factory=list)
    # During a forward pass: which of its columns hold tokens, and how many tokens come later.
    real: np.ndarray | None = None
    to_come: list[int] = field(default_factory=list)

    def count(self) -> int:
        return self.rows[0].layers[0].length + len(self.rows[0].gaps) if self.rows else 0


class Arrival(NamedTuple):
    """What the model's attention gets in place of keys or values, and hands on to ours."""

    layer: "CacheLayer"
    new: torch.Tensor  # [sequences, KV heads, tokens, width]


class CacheLayer(CacheLayerMixin):
    supports_early_init = False
    is_croppable = True

    def __init__(self, index: int, plan: LayerPlan, columns: Columns) -> None:
        super().__init__()
        self.index, self.plan, self._columns = index, plan, columns
        self.is_sliding = plan.window is not None

    @property
    def states(self) -> list[PackedKV]:
        return [row.layers[self.index] for row in self._columns.rows]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self._columns.real is None:
            raise CompressError("the cache is from another model: call make_cache with this one")
        self.is_initialized = True
        return Arrival(self, keys), Arrival(self, values)

    def attend(
        self, module: nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        """The tensors and the result are [sequences, tokens, heads, width]. Padding gets zeros."""
        assert self._columns.real is not None
        out = q.new_zeros(q.shape)
        for row, (state, real) in enumerate(zip(self.states, self._columns.real, strict=True)):
            if real.any():
                at = row, slice(None) if real.all() else torch.from_numpy(real).to(q.device)
                to_come = self._columns.to_come[row]
                out[at] = state.attend(module, q[at], k[at], v[at], scoring, to_come).to(q.dtype)
        return out

    def lazy_initialization(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Does nothing, since a state starts with its first queries."""

    def get_seq_length(self) -> int:
        return self._columns.count()

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        count = query_length if isinstance(query_length, int) else len(query_length)
        return self.get_seq_length() + count, 0

    def get_max_length(self) -> int:
        return -1


class KeylessLayer(LinearAttentionLayer):
    """A block without attention. It holds a recurrent block's states only during a pass."""

    is_croppable = False

    def __init__(self, index: int, columns: Columns) -> None:
        super().__init__()
        self.index, self._columns = index, columns

    def get_seq_length(self) -> int:
        return self._columns.count()

    @contextmanager
    def during_pass(self, counts: list[int]) -> Iterator[None]:
        """`counts` has the number of each sequence's new tokens."""
        states = [row.layers[self.index] for row in self._columns.rows]
        is_recurrent = isinstance(states[0], RecurrentState)
        if is_recurrent and (columns := self._columns.count()):
            RecurrentState.show(states, self, columns)
        try:
            yield
            for row, (state, count) in enumerate(zip(states, counts, strict=True)):
                if is_recurrent:
                    state.read(self, row, state.length + count)
                else:
                    state.advance(count)
        finally:
            super().__init__()


class QuantizedKVCache(Cache):
    def __init__(self, factory: "CacheFactory", spec: Spec, plans: list[LayerPlan]) -> None:
        """`plans` are for the blocks that attend."""
        self.factory, self.spec = factory, spec
        self.columns = Columns()
        self.expected = 0  # The prompt's tokens that later calls will bring.
        in_turn = iter(plans)
        layers = [
            KeylessLayer(index, self.columns)
            if index in factory.keyless
            else CacheLayer(index, next(in_turn), self.columns)
            for index in range(len(plans) + len(factory.keyless))
        ]
        super().__init__(layers=layers)

    def __repr__(self) -> str:
        length = self.get_seq_length()
        return f"QuantizedKVCache({self.spec}, {length} tokens, {self.nbytes} bytes)"

    @property
    def rows(self) -> list[Row]:
        return self.columns.rows

    @property
    def attention_layers(self) -> list[CacheLayer]:
        return [layer for layer in self.layers if isinstance(layer, CacheLayer)]

    @property
    def nbytes(self) -> int:
        """All that it holds, with scales, tables and spare room. What is shared counts once."""
        states = (state for row in self.rows for state in row.layers)
        storages = (tensor.untyped_storage() for state in states for tensor in state.tensors())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def new_states(self) -> list[LayerState]:
        """Empty states for one sequence."""
        keyless = self.factory.keyless
        return [
            keyless[layer.index]() if layer.index in keyless else layer.plan.state(layer.plan)
            for layer in self.layers
        ]

    def expect(self, sequences: int) -> None:
        """Gives an empty cache its rows, and refuses a batch that a used one can't go on with."""
        if not self.columns.count():
            self.rows[:] = [Row(self.new_states()) for _ in range(sequences)]
        if sequences != len(self.rows):
            raise CompressError("the cache is from another batch size: make another")
        if any(len({state.length for state in row.layers}) > 1 for row in self.rows):
            raise CompressError("a pass over the cache was interrupted: reset it, or make another")

    @contextmanager
    def expecting(self, tokens: int) -> Iterator[None]:
        """What runs meanwhile is only the start of a prompt, so policies still wait for its end."""
        self.expected = tokens
        try:
            yield
        finally:
            self.expected = 0

    def skip(self, past: int, real: np.ndarray) -> None:
        """Notes the padding among the columns that a pass has added after `past`."""
        for row, marks in zip(self.rows, real, strict=True):
            row.gaps += (past + np.flatnonzero(~marks)).tolist()

    def stored(self) -> np.ndarray:
        """[sequences, columns]: whether each holds a token."""
        mask = np.ones((len(self.rows), self.columns.count()), bool)
        for index, row in enumerate(self.rows):
            mask[index, row.gaps] = False
        return mask

    def reset(self) -> None:
        self.rows.clear()

    def crop(self, tokens: int) -> None:
        """Removes the last -tokens columns. A positive number is the length to keep."""
        tokens, length = int(tokens), self.columns.count()
        kept = min(tokens, length) if tokens > 0 else length + tokens
        if kept <= 0:
            self.reset()
        dropped = self.stored()[:, kept:].sum(1).tolist()
        for row, count in zip(self.rows, dropped, strict=True):
            if not all(state.can_return_to(state.length - count) for state in row.layers):
                raise CompressError(
                    "a sliding layer has dropped the tokens that this crop needs, "
                    "or a recurrent one can't take them back"
                )
        for row, count in zip(self.rows, dropped, strict=True):
            row.gaps = [column for column in row.gaps if column < kept]
            for state in row.layers:
                state.drop(count)

    def batch_select_indices(self, indices: Any) -> None:
        if self.rows:
            chosen = torch.arange(len(self.rows))[torch.as_tensor(indices).cpu()].tolist()
            self.rows[:] = [self.rows[index].copy() for index in chosen]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.rows)).repeat_interleave(repeats))
