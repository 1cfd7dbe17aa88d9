"""A whole step of a transformer decoder on a GPU, for one token of each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

from compress.kernels.base import Kernel
from compress.kernels.triton import launch as launching
from compress.kernels.triton import step as kernels
from compress.kernels.triton.launch import launch
from compress.kernels.triton.leaves import Stacked

MOST_SPLITS = 32


class Norm(NamedTuple):
    weight: torch.Tensor  # FP32.
    eps: float


class Projection:
    def __init__(self, parts: Sequence[Kernel], bias: torch.Tensor | None) -> None:
        self._weights, self._bias = Stacked(parts), bias
        self.rows, self.columns = sum(part.format.rows for part in parts), parts[0].format.columns

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        y = self._weights.multiply(x).contiguous()
        return y if self._bias is None else y.add_(self._bias)


@dataclass(frozen=True)
class Block:
    qkv: Projection
    out: Projection
    gate_up: Projection
    down: Projection
    before_attention: Norm
    query_norm: Norm | None
    key_norm: Norm | None
    after_attention: Norm | None
    before_mlp: Norm
    after_mlp: Norm | None
    activation: str
    rotation: int  # Which of the step's tables it takes.
    window: int
    scale: float
    softcap: float


class Context(NamedTuple):
    embedded: torch.Tensor  # FP32 [sequences, width]. Some formats can't be looked up in a graph.
    rotations: torch.Tensor  # FP32 [tables, sequences, (cos, sin), half]
    visible: torch.Tensor  # Bytes [sequences, capacity]
    slot: torch.Tensor  # [1]
    caches: list[torch.Tensor]  # For each block.


@dataclass(frozen=True)
class Decoder:
    embedding: Kernel
    gain: float
    blocks: list[Block]
    norm: Norm
    head: Projection
    head_width: int

    @property
    def key_heads(self) -> list[int]:
        return [(b.qkv.rows - b.out.columns) // (2 * self.head_width) for b in self.blocks]

    def step(self, context: Context) -> torch.Tensor:
        """The logits. The residual stream is FP32, and products take the cache's dtype."""
        hidden, dtype = (
            context.embedded * self.gain,
            context.caches[0].dtype,
        )
        added, after = None, None
        for block, cache in zip(self.blocks, context.caches, strict=True):
            x = _add_and_normalise(hidden, added, after, block.before_attention, dtype)
            added = block.out(_attention(block, block.qkv(x), cache, context))
            x = _add_and_normalise(hidden, added, block.after_attention, block.before_mlp, dtype)
            added, after = block.down(_gated(block, block.gate_up(x))), block.after_mlp
        return self.head(_add_and_normalise(hidden, added, after, self.norm, dtype))


def _add_and_normalise(
    hidden: torch.Tensor,
    added: torch.Tensor | None,
    after: Norm | None,
    before: Norm,
    dtype: torch.dtype,
) -> torch.Tensor:
    out, block = torch.empty_like(hidden, dtype=dtype), next_power_of_2(hidden.shape[1])
    first = after or before
    launch(
        kernels.add_and_normalise,
        (len(hidden),),
        *(hidden, out if added is None else added, first.weight, before.weight, out),
        *(first.eps, before.eps),
        ADDS=added is not None,
        HAS_AFTER=after is not None,
        WIDTH=hidden.shape[1],
        BLOCK=block,
        num_warps=min(16, max(4, block // 512)),
    )
    return out


def _gated(block: Block, both: torch.Tensor) -> torch.Tensor:
    out = both.new_empty((len(both), width := block.down.columns))
    grid, is_gelu = (len(both), cdiv(width, 512)), block.activation == "gelu_tanh"
    launch(kernels.gate, grid, both, out, width, GELU=is_gelu, BLOCK=512)
    return out


def _attention(block: Block, qkv: torch.Tensor, cache: torch.Tensor, at: Context) -> torch.Tensor:
    _, sequences, key_heads, capacity, width = cache.shape
    heads, rotation = block.out.columns // width, at.rotations[block.rotation]
    sizes: dict[str, Any] = {"WIDTH": width, "BLOCK": max(16, next_power_of_2(width))}
    queries, out = qkv.new_empty((2, sequences, heads * width))
    query_norm, key_norm = (n or block.before_mlp for n in (block.query_norm, block.key_norm))
    launch(
        kernels.remember,
        (sequences, heads + 2 * key_heads),
        *(qkv, queries, cache, at.slot, rotation, query_norm.weight, key_norm.weight),
        *(query_norm.eps, heads, key_heads, capacity),
        NORMED=block.query_norm is not None,
        HALF=rotation.shape[-1],
        num_warps=1,
        **sizes,
    )
    tile = max(16, min(64, 16384 // (sizes["BLOCK"] * cache.itemsize)))
    idle = cdiv(2 * launching.gpu_of(qkv.device).processors, sequences * key_heads)
    splits = next_power_of_2(min(MOST_SPLITS, idle, cdiv(capacity, tile)))
    totals = qkv.new_empty((sequences * heads, splits), dtype=torch.float32)
    parts = totals.new_empty((*totals.shape, width))
    launch(
        kernels.attend,
        (sequences * key_heads, splits),
        *(queries, cache, at.slot, at.visible, parts, totals, key_heads, capacity),
        *(min(block.window, capacity), block.scale, block.softcap),
        SHARING=heads // key_heads,
        QUERIES=max(16, next_power_of_2(heads // key_heads)),
        KEYS=tile,
        num_stages=2,
        **sizes,
    )
    launch(kernels.merge, (sequences * heads,), parts, totals, out, SPLITS=splits, **sizes)
    return out
