"""The mixers that keep a state of fixed size, in a decoder's step on a GPU."""

from dataclasses import dataclass

import torch
from torch.nn.functional import rms_norm, silu, softplus
from triton import cdiv, next_power_of_2

from compress.kernels.triton import recurrence as kernels
from compress.kernels.triton.launch import launch
from compress.kernels.triton.parts import Norm, Projection, Step

STRIP = 16


class Convolution:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, taps: int) -> None:
        self._weight, self._taps, self.channels = weight, taps, len(weight) // taps
        self._bias = weight.new_zeros(self.channels) if bias is None else bias
        self.state_size = cdiv((taps - 1) * self.channels, STRIP) * STRIP

    def __call__(self, x: torch.Tensor, step: Step, layer: int, ends_in_silu: bool) -> torch.Tensor:
        """Returns FP32 [rows, channels]."""
        out = x.new_empty(x.shape, dtype=torch.float32)
        launch(
            kernels.convolve,
            (len(x), cdiv(self.channels, 256)),
            *(x, x.stride(0), self._weight, self._bias, out),
            *(step.table, step.table.stride(0), layer, self.channels),
            TAPS=self._taps,
            SILU=ends_in_silu,
            BLOCK=256,
        )
        return out


@dataclass(frozen=True)
class Recurrence:
    key_heads: int
    key_dim: int
    value_dim: int
    rates: torch.Tensor
    step_bias: torch.Tensor

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The widths of all keys and of all values, and the number of heads."""
        return self.key_heads * self.key_dim, len(self.rates) * self.value_dim, len(self.rates)

    def __call__(
        self,
        qkv: tuple[torch.Tensor, ...],
        time_steps: torch.Tensor,
        strengths: torch.Tensor,
        step: Step,
        place: tuple[int, int],
        is_delta: bool,
    ) -> torch.Tensor:
        """`qkv` are views of one tensor. `place` is the layer, and where its states have ours."""
        _, width, heads = self.sizes
        out, decays = qkv[0].new_empty((len(strengths), width)), (self.rates * time_steps).exp()
        launch(
            kernels.scan,
            (len(out), heads, cdiv(self.value_dim, STRIP)),
            *(*qkv, qkv[0].stride(0), decays, strengths.contiguous(), out),
            *(step.table, step.table.stride(0), *place, heads // self.key_heads),
            DELTA=is_delta,
            KEY_DIM=self.key_dim,
            VALUE_DIM=self.value_dim,
            ROWS=next_power_of_2(self.key_dim),
            STRIP=STRIP,
        )
        return out


@dataclass(frozen=True)
class ShortConv:
    inputs: Projection
    convolution: Convolution
    out: Projection

    def __call__(self, x: torch.Tensor, step: Step, layer: int) -> torch.Tensor:
        before, after, values = self.inputs(x).chunk(3, dim=1)
        return self.out((after * self.convolution(before * values, step, layer, False)).to(x.dtype))


@dataclass(frozen=True)
class GatedDeltaNet:
    inputs: Projection
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    out: Projection
    by_key_head: bool

    def __call__(self, x: torch.Tensor, step: Step, layer: int) -> torch.Tensor:
        keys, values, heads = self.recurrence.sizes
        projected = self._gathered(self.inputs(x)) if self.by_key_head else self.inputs(x)
        qkv, gates, strengths, times = projected.split([2 * keys + values, values, heads, heads], 1)
        mixed = self.recurrence(
            self.convolution(qkv, step, layer, True).split([keys, keys, values], dim=1),
            softplus(times + self.recurrence.step_bias),
            strengths.float().sigmoid(),
            step,
            (layer, self.convolution.state_size),
            is_delta=True,
        )
        return self.out((self.norm(mixed) * silu(gates.float())).to(x.dtype))

    def _gathered(self, projected: torch.Tensor) -> torch.Tensor:
        (keys, values, heads), count = self.recurrence.sizes, self.recurrence.key_heads
        groups, parts = ((keys, keys, values, values), (heads, heads)), []
        for sizes, group in zip(groups, projected.split(list(map(sum, groups)), 1), strict=True):
            parts += group.unflatten(1, (count, -1)).split([size // count for size in sizes], 2)
        return torch.cat([part.flatten(1) for part in parts], dim=1)


@dataclass(frozen=True)
class Mamba2:
    inputs: Projection
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    out: Projection
    skips: torch.Tensor
    step_limits: tuple[float, float]

    def __call__(self, x: torch.Tensor, step: Step, layer: int) -> torch.Tensor:
        keys, values, heads = self.recurrence.sizes
        gates, vkq, times = self.inputs(x).split([values, values + 2 * keys, heads], dim=1)
        v, k, q = self.convolution(vkq, step, layer, True).split([values, keys, keys], dim=1)
        times = softplus(times + self.recurrence.step_bias).clamp(*self.step_limits)
        place = layer, self.convolution.state_size
        mixed = self.recurrence((q, k, v), times, times, step, place, is_delta=False)
        mixed += (v.unflatten(1, (heads, -1)) * self.skips[:, None]).flatten(1)
        groups = (mixed * silu(gates.float())).unflatten(1, (self.recurrence.key_heads, -1))
        normalised = rms_norm(groups, groups.shape[2:], None, self.norm.eps).flatten(1)
        return self.out((normalised * self.norm.weight).to(x.dtype))
