"""Plain keys and values, and the states of a whole sequence that has no quantized cache."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, Self

import torch

from compress.arch.memory import KVShape
from compress.arch.spec import DecoderSpec, LatentAttention, Mixer
from compress.kernels.cpu.attention import cache_type
from compress.kernels.cpu.extension import HUGE_PAGE, Arena, native
from compress.kv.base import LayerState
from compress.kv.recurrent import state_without_keys
from compress.kv.state import CROP_MARGIN

USUAL_GROWTH = 128  # Tokens. A smaller cache doubles, and a much larger one grows by an eighth.
TILE = 64  # Tokens are dropped in whole tiles, so that attention rounds as if none had been.


class DenseKV(LayerState):
    """Keys and values in one buffer with room to grow. A sliding layer keeps only its window."""

    def __init__(self, mixer: Mixer, empty: torch.Tensor, allocate: Any) -> None:
        super().__init__()
        self.buffer = empty  # [(keys, values) or latents, KV heads, capacity, head_dim]
        self.first = 0  # The tokens before the buffer's, which have been dropped.
        self.window: int | None = getattr(mixer, "window", None)
        self.slides = self.window is not None  # Without it, a layer keeps what it no longer sees.
        self._mixer, self._allocate = mixer, allocate
        self._marks: dict[int, tuple[int, torch.Tensor]] = {}
        self._native: Any = None

    @property
    def native(self) -> Any:
        if self._native is None:
            as_bytes, type = self.buffer.view(torch.uint8).numpy(), cache_type(self.buffer.dtype)
            self._native = native.LayerCache(as_bytes, type, packed_tokens=self.first)
        return self._native

    @property
    def capacity(self) -> int:
        return self.buffer.shape[2]

    @property
    def rows(self) -> torch.Tensor:
        """The part of the buffer that is in use."""
        return self.buffer[:, :, : self.length - self.first]

    def sides(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Views of rows as the keys and values that transformers would store."""
        if isinstance(self._mixer, LatentAttention):
            return tuple(rows[0].split([self._mixer.latent_dim, self._mixer.rope_dim], dim=-1))
        return rows.unbind()

    def expect(self, tokens: int) -> None:
        if not self.slides:
            self.reserve(tokens)

    def reserve(self, tokens: int, guesses: int = 0) -> None:
        if self.length - self.first + tokens > self.capacity:
            self._move(self.first, self.buffer, tokens)

    def mark(self, kept: Collection[int]) -> None:
        """Holds on to the buffer, in which tokens up to here don't change."""
        self._marks = {at: mark for at, mark in self._marks.items() if at in kept}
        if self.slides:
            self._marks[self.length] = self.first, self.buffer

    def can_return_to(self, length: int) -> bool:
        return not length or length in self._marks or self._holds(length)

    def drop(self, tokens: int) -> None:
        self.length -= tokens
        if not self._holds(self.length):
            self.first, self.buffer = self._marks[self.length] if self.length else (0, self.buffer)
            self._native = None
        self._marks = {at: mark for at, mark in self._marks.items() if at <= self.length}

    def copy_from(self, other: Self, tokens: int) -> None:
        self.length = tokens
        source = (other.first, other.buffer) if other._holds(tokens) else other._marks[tokens]
        self._move(*source, 0)

    def tensors(self) -> Iterator[torch.Tensor]:
        yield from (self.buffer, *(buffer for _, buffer in self._marks.values()))

    def append(self, keys: torch.Tensor, values: torch.Tensor, skipped: int = 0) -> None:
        """Copies in [KV heads, tokens, width], which follow `skipped` tokens that are not kept."""
        if skipped:
            self.first = self.length = self.length + skipped
            self.buffer, self._native = self.buffer[:, :, :0], None
        self.reserve(tokens := keys.shape[1])
        self.advance(tokens)
        new = self.rows[:, :, self.length - self.first - tokens :]
        for side, given in zip(self.sides(new), (keys, values), strict=True):
            side.copy_(given)

    def _holds(self, length: int) -> bool:
        """Whether the buffer has all that a token after this many would see."""
        return self.first <= max(0, length + 1 - (self.window or length + 1))

    def _move(self, first: int, buffer: torch.Tensor, tokens: int) -> None:
        """Copies what is still needed of a buffer into a new one, with room for more tokens."""
        self.first = first
        if self.slides and self.window:
            self.first = max(first, (self.length - self.window - CROP_MARGIN) // TILE * TILE)
        kept = self.length - self.first
        needed = kept + tokens
        capacity = needed + max(min(needed, USUAL_GROWTH), needed // 8)
        # Outside inference mode too, since a sequence that began in it may go on without.
        with torch.inference_mode(False):
            self.buffer = self._allocate(buffer, (*buffer.shape[:2], capacity, buffer.shape[3]))
        self.buffer[:, :, :kept] = buffer[:, :, self.first - first : self.length - first]
        self._native = None


def dense_states(spec: DecoderSpec, dtype: torch.dtype, device: torch.device) -> list[LayerState]:
    """Empty states for one sequence."""
    counts = Counter(map(KVShape.of, spec.mixers))
    allocators = {shape: partial(_zeros, Arena(0), count) for shape, count in counts.items()}

    def state(mixer: Mixer | None) -> LayerState:
        if mixer is None or (shape := KVShape.of(mixer)) is None:
            return state_without_keys(mixer, dtype, device)
        size = (shape.sides, shape.kv_heads, 0, shape.head_dim)
        return DenseKV(mixer, torch.empty(size, dtype=dtype, device=device), allocators[shape])

    return [state(mixer) for mixer in spec.mixers]


def _zeros(arena: Arena, layers: int, like: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Layers of one shape grow together, so on a CPU they share a region of huge pages."""
    nbytes = math.prod(shape) * like.itemsize
    if not like.is_cpu or layers * nbytes < HUGE_PAGE:
        return like.new_zeros(shape)
    return arena.allocate(nbytes, copies=layers).view(like.dtype).view(shape)
