"""The mixers that attend, in a decoder's step on a GPU."""

from dataclasses import dataclass
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from compress.kernels.attention import NO_WINDOW
from compress.kernels.base import Kernel
from compress.kernels.triton import launch as launching
from compress.kernels.triton import step as kernels
from compress.kernels.triton.launch import launch
from compress.kernels.triton.parts import Norm, Projection, Rope, Step

MOST_SPLITS = 32
LEAST_TILE = 16  # Of a matmul on tensor cores.
WIDE = 256  # Wider heads leave shared memory for one tile of queries, and for no pipelining.


@dataclass(frozen=True, kw_only=True)
class _Heads:
    """Stores one layer's keys and values, and attends to them."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope = Rope(0, 0)  # noqa: RUF009
    window: int = NO_WINDOW
    softcap: float = 0.0
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    sinks: torch.Tensor | None = None
    is_latent: bool = False  # Only keys are then stored, and they are the values too.

    @property
    def _sizes(self) -> dict[str, Any]:
        return {"WIDTH": self.head_dim, "BLOCK": max(LEAST_TILE, next_power_of_2(self.head_dim))}

    def store(self, qkv: torch.Tensor, step: Step, layer: int) -> torch.Tensor:
        """Returns the queries, normalised and rotated. `qkv` may have nothing else."""
        queries = qkv.new_empty((len(qkv), self.heads * self.head_dim))
        kv_heads = self.kv_heads if qkv.shape[1] > queries.shape[1] else 0
        query_norm = self.query_norm or Norm(step.embedded, 0.0)
        key_norm = self.key_norm or query_norm
        angles = step.rotations[:, self.rope.offset :] if self.rope.pairs else step.embedded
        launch(
            kernels.store,
            (len(qkv), self.heads + kv_heads * (1 if self.is_latent else 2)),
            *(qkv, queries, step.table, step.table.stride(0), layer, angles, angles.stride(0)),
            *(query_norm.weight, key_norm.weight, query_norm.eps, self.heads, kv_heads),
            NORMED=self.query_norm is not None,
            NORMS_ALL_HEADS=self.query_norm is not None and len(query_norm.weight) > self.head_dim,
            HALF=self.rope.pairs,
            num_warps=1,
            **self._sizes,
        )
        return queries

    def _tiles(self, gpu: launching.Gpu, itemsize: int) -> tuple[int, dict[str, int]]:
        """The heads that a program attends for, and its tiles' sizes."""
        together = sharing = self.heads // self.kv_heads
        if self.head_dim > WIDE:
            if itemsize > 2 or not gpu.has_tensor_cores:  # No tile of FP32 fits in shared memory.
                return 1, {"QUERIES": 1, "KEYS": 4}
            together = max(n for n in range(1, LEAST_TILE + 1) if sharing % n == 0)
        return together, {
            "QUERIES": max(LEAST_TILE, next_power_of_2(together)),
            "KEYS": max(LEAST_TILE, min(64, 16384 // (self._sizes["BLOCK"] * itemsize))),
        }

    def attend(self, queries: torch.Tensor, step: Step, layer: int) -> torch.Tensor:
        rows, sizes, sharing = len(queries), self._sizes, self.heads // self.kv_heads
        gpu = launching.gpu_of(queries.device)
        together, tiles = self._tiles(gpu, queries.itemsize)
        programs = rows * self.heads // together
        idle = cdiv(2 * gpu.processors, programs)
        splits = next_power_of_2(min(MOST_SPLITS, idle))
        totals = queries.new_empty((rows * self.heads, splits), dtype=torch.float32)
        parts, out = totals.new_empty((*totals.shape, self.head_dim)), torch.empty_like(queries)
        launch(
            kernels.attend,
            (programs, splits),
            *(queries, step.table, step.table.stride(0), layer, parts, totals, self.kv_heads),
            *(min(self.window, 1 << 30), self.scale, self.softcap),
            SHARING=together,
            SPREAD=sharing // together,
            LATENT=self.is_latent,
            num_stages=1 if self.head_dim > WIDE else 2,
            **tiles,
            **sizes,
        )
        launch(
            kernels.merge,
            (rows * self.heads,),
            *(parts, totals, totals if self.sinks is None else self.sinks, self.heads, out),
            HAS_SINKS=self.sinks is not None,
            SPLITS=splits,
            **sizes,
        )
        return out


@dataclass(frozen=True, kw_only=True)
class SelfAttention(_Heads):
    qkv: Projection
    out: Projection
    value_norm: Norm | None = None
    has_output_gate: bool = False
    keys_are_values: bool = False
    shares: int | None = None
    sees_whole_images: bool = False  # Images come through the modules.

    def __call__(self, x: torch.Tensor, step: Step, layer: int) -> torch.Tensor:
        qkv, gates = self.qkv(x), None
        if self.has_output_gate or self.value_norm or self.keys_are_values:
            qkv, gates = self._arranged(qkv)
        queries = self.store(qkv, step, layer)
        mixed = self.attend(queries, step, layer if self.shares is None else self.shares)
        return self.out(mixed if gates is None else mixed * gates.sigmoid())

    def _arranged(self, projected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        size, keys = self.out.columns * (1 + self.has_output_gate), self.kv_heads * self.head_dim
        queries, gates, rest = projected[:, :size], None, projected[:, size:]
        if self.has_output_gate:
            sides = queries.unflatten(1, (self.heads, 2, -1)).unbind(2)
            queries, gates = (side.flatten(1) for side in sides)
        values = self.value_norm(rest[:, -keys:]) if self.value_norm else rest[:, -keys:]
        return torch.cat([queries, rest[:, :keys], values.to(rest.dtype)], dim=1), gates


class LatentAttention:
    """Queries are moved into the latent's space and results out of it, so no key is rebuilt."""

    def __init__(
        self,
        inputs: Projection,
        query_norm: Norm | None,
        query_up: Projection | None,
        latent_norm: Norm,
        to_latent: list[Kernel],
        from_latent: list[Kernel],
        out: Projection,
        rope: Rope,
        interleaved_rope: bool,
        scale: float,
    ) -> None:
        self._inputs, self._query_up, self._out = inputs, query_up, out
        self._query_norm, self._latent_norm = query_norm, latent_norm
        self._rope, self._interleaved_rope = rope, interleaved_rope
        self._to_latent, self._from_latent = (
            torch.stack([head.stored().tensors["values"] for head in side])
            for side in (to_latent, from_latent)
        )
        width = len(latent_norm.weight) + 2 * rope.pairs
        heads = len(to_latent)
        self._heads = _Heads(heads=heads, kv_heads=1, head_dim=width, scale=scale, is_latent=True)

    def __call__(self, x: torch.Tensor, step: Step, layer: int) -> torch.Tensor:
        heads, size, rotated = self._heads, len(self._latent_norm.weight), 2 * self._rope.pairs
        projected = self._inputs(x)
        q, latent, key = projected.split([self._inputs.rows - heads.head_dim, size, rotated], dim=1)
        if self._query_norm and self._query_up:
            q = self._query_up(self._query_norm(q).to(x.dtype))
        q = q.unflatten(1, (heads.heads, -1))
        moved = torch.einsum("rhk,hlk->rhl", q[..., :-rotated], self._to_latent)
        latents = self._latent_norm(latent).to(x.dtype)[:, None].expand(-1, 2, -1)
        turning = torch.cat([q[..., -rotated:], key[:, None].expand(-1, 2, -1)], dim=1)
        qkv = torch.cat([torch.cat([moved, latents], dim=1), self._rotated(turning, step)], dim=2)
        results = heads.attend(heads.store(qkv.flatten(1), step, layer), step, layer)
        results = results.unflatten(1, (heads.heads, -1))[..., :size]
        mixed = torch.einsum("rhl,hvl->rhv", results, self._from_latent)
        return self._out(mixed.flatten(1).contiguous())

    def _rotated(self, x: torch.Tensor, step: Step) -> torch.Tensor:
        offset, pairs = self._rope
        cos, sin = step.rotations[:, None, offset : offset + 2 * pairs].chunk(2, dim=2)
        a, b = (x[..., ::2], x[..., 1::2]) if self._interleaved_rope else x.chunk(2, dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2).to(x.dtype)
