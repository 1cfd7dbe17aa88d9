"""Carries sequences into and out of a `DynamicCache`, which users and transformers' loops hold.

The keys of a single sequence without padding are shown as views of its own buffers, which costs
nothing. A batch is copied, with zeros for its padding. `real` [sequences, columns] is false there,
or else None.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import (
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
)

from compress.errors import CompressError
from compress.kv.base import LayerState
from compress.kv.recurrent import RecurrentState
from compress.runtime.batch import Sequence
from compress.runtime.state import DenseKV

_PLAIN = (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer, DummyLayer)
# The state that a layer shows, and the tensor that it was given then.
_shown: WeakKeyDictionary[Any, tuple[Any, torch.Tensor]] = WeakKeyDictionary()


def is_plain(cache: Any) -> bool:
    """Whether this is transformers' default cache, with as many tokens in every layer."""
    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and all(type(layer) in _PLAIN for layer in cache.layers)
        and not any(getattr(layer, "recurrent_states_history", None) for layer in cache.layers)
        and len(_lengths(cache)) <= 1
    )


def columns_of(cache: Any) -> int:
    """Unlike `get_seq_length`, it takes a first layer that stores nothing."""
    return max(_lengths(cache), default=0)


def read_cache(cache: DynamicCache, sequences: list[Sequence], real: torch.Tensor | None) -> None:
    """Makes the sequences hold what the cache holds, and keep as much of it as that would."""
    columns = columns_of(cache)
    real = None if real is None else real[:, :columns]
    for row, sequence in enumerate(sequences):
        sequence.length = columns if real is None else int(real[row].sum())
        for index, state in enumerate(sequence.layers):
            layer = cache.layers[index] if index < len(cache.layers) else DummyLayer()
            if columns:
                _check_fits(layer, state, len(sequences))
            if columns and real is None and (shown := _still_shown(layer, state, columns)):
                state = sequence.layers[index] = shown
                state.drop(state.length - columns)  # It may have been cropped.
            else:
                state.drop(state.length)
            if isinstance(state, DenseKV):
                is_sliding = type(layer) is DynamicSlidingWindowLayer
                state.slides = is_sliding and not layer.record_past
            _extend(state, layer, row, sequence.length, None if real is None else real[row])


def read_new_tokens(cache: DynamicCache, sequence: Sequence, tokens: int) -> None:
    """Gives a sequence the tokens that the modules have added to the cache that shows it."""
    for state, layer in zip(sequence.layers, cache.layers, strict=True):
        _extend(state, layer, 0, state.length + tokens, None)
    sequence.length += tokens


def write_cache(cache: DynamicCache, sequences: list[Sequence], real: torch.Tensor | None) -> None:
    """Gives the cache new layers, which show these sequences. Columns past `real` are tokens."""
    columns = sequences[0].layers[0].length
    if real is not None:
        real = pad(real, (0, columns - int(real[0].sum())), value=True)
        columns = real.shape[1]
    by_layer = zip(*(sequence.layers for sequence in sequences), strict=True)
    cache.layers = [_layer_showing(list(states), columns, real) for states in by_layer]


def _layer_showing(states: list[Any], columns: int, real: torch.Tensor | None) -> Any:
    first, is_alone = states[0], real is None and len(states) == 1
    if isinstance(first, RecurrentState):
        layer = LinearAttentionLayer()
        if columns:
            RecurrentState.show(states, layer, columns)
        if columns and is_alone:
            _shown[layer] = first, layer.conv_states[0]
        return layer
    if not isinstance(first, DenseKV):
        return DummyLayer()
    layer, count = DynamicLayer(), columns
    if first.slides and first.window:
        layer, count = DynamicSlidingWindowLayer(first.window), min(columns, first.window - 1)
        layer.cumulative_length = columns
    if not columns:
        return layer
    is_view = is_alone and count <= first.length - first.first
    rows = _last(first.rows, count)[:, None] if is_view else _padded(states, count, real)
    keys, values = first.sides(rows)
    layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    if is_view:
        _shown[layer] = first, keys
    return layer


def _padded(states: list[DenseKV], count: int, real: torch.Tensor | None) -> torch.Tensor:
    """The last `count` columns, as [sides, sequences, KV heads, columns, head_dim]."""
    sides, kv_heads, _, head_dim = states[0].buffer.shape
    padded = states[0].buffer.new_zeros((sides, len(states), kv_heads, count, head_dim))
    for row, state in enumerate(states):
        columns = torch.arange(count, device="cpu")
        if real is not None:
            columns = columns[real[row, real.shape[1] - count :]]
        rows = _last(state.rows, len(columns))
        columns = columns[len(columns) - rows.shape[2] :].to(padded.device)
        padded[:, row].index_copy_(2, columns, rows)
    return padded


def _extend(
    state: LayerState, layer: Any, row: int, length: int, real: torch.Tensor | None
) -> None:
    """Brings a state up to the `length` tokens of one row of a layer."""
    if not (missing := length - state.length):
        return
    if isinstance(state, RecurrentState):
        state.read(layer, row, length)
    elif isinstance(state, DenseKV):
        kept: Any = slice(None)
        if real is not None:
            kept = real[len(real) - layer.keys.shape[2] :].nonzero()[:, 0]
        keys, values = (_last(side[row][:, kept], missing) for side in (layer.keys, layer.values))
        state.append(keys, values, skipped=missing - keys.shape[1])
    else:
        state.advance(missing)


def _last(rows: torch.Tensor, count: int) -> torch.Tensor:
    return rows[..., max(0, rows.shape[-2] - count) :, :]


def _lengths(cache: Any) -> set[int]:
    return {int(layer.get_seq_length()) for layer in cache.layers if type(layer) is not DummyLayer}


def _check_fits(layer: Any, state: LayerState, sequences: int) -> None:
    found: tuple[int, ...] = ()
    wanted: tuple[int, ...] = ()
    if isinstance(state, RecurrentState):
        wanted = (sequences, state.mixer.convolution.channels)
    elif isinstance(state, DenseKV):
        heads, _, width = state.sides(state.rows)[0].shape
        wanted = (sequences, heads, width)
    if isinstance(layer, LinearAttentionLayer):
        found = tuple(layer.conv_states[0].shape[:2])
    elif isinstance(layer, DynamicLayer):
        found = (*layer.keys.shape[:2], layer.keys.shape[3])
    if found != wanted:
        raise CompressError("the cache is from another model or batch size: start a new one")


def _still_shown(layer: Any, like: LayerState, columns: int) -> LayerState | None:
    """The state that the layer was made to show, if nothing but a crop has changed either since."""
    state, given = _shown.get(layer, (None, None))
    if isinstance(state, RecurrentState):
        return state if layer.conv_states[0] is given and state.length == columns else None
    if not (isinstance(state, DenseKV) and isinstance(like, DenseKV)) or given is None:
        return None
    is_same = (layer.keys.data_ptr(), layer.keys.stride()) == (given.data_ptr(), given.stride())
    is_current = given.untyped_storage().data_ptr() == state.buffer.untyped_storage().data_ptr()
    fits = state.buffer.dtype == like.buffer.dtype and columns <= state.length
    return state if is_same and is_current and fits and state.can_return_to(columns) else None
