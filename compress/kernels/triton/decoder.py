"""A whole step of a decoder on a GPU. Nothing in it waits for the device, so it can be captured.

The classes mirror those of arch/spec.py, and take the same arguments as their C++ namesakes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import next_power_of_2

from compress.kernels.base import Kernel
from compress.kernels.triton import step as kernels
from compress.kernels.triton.attention_mixers import LatentAttention, SelfAttention
from compress.kernels.triton.launch import launch
from compress.kernels.triton.mlps import DenseMlp, Experts, Router, SideBySide, activated
from compress.kernels.triton.parts import Norm, Projection, Rope, Step
from compress.kernels.triton.recurrent_mixers import (
    Convolution,
    GatedDeltaNet,
    Mamba2,
    Recurrence,
    ShortConv,
)

__all__ = ["Block", "Convolution", "Decoder", "DenseMlp", "Experts", "GatedDeltaNet"]
__all__ += ["LatentAttention", "LayerInput", "Mamba2", "Norm", "Projection", "Recurrence", "Rope"]
__all__ += ["Router", "SelfAttention", "ShortConv", "SideBySide", "Step"]


@dataclass(frozen=True)
class LayerInput:
    gate: Projection
    down: Projection
    norm: Norm
    activation: str

    def __call__(self, x: torch.Tensor, step: Step, layer: int) -> torch.Tensor:
        size = self.gate.rows
        both = torch.cat([self.gate(x), step.layer_inputs[:, layer * size :][:, :size]], dim=1)
        return self.down(activated(both, size, self.activation, x.dtype))


@dataclass(frozen=True)
class Block:
    mixer: Callable[[torch.Tensor, Step, int], torch.Tensor] | None
    mlp: Callable[[torch.Tensor], torch.Tensor] | None
    before_mixer: Norm | None
    after_mixer: Norm | None
    before_mlp: Norm | None
    after_mlp: Norm | None
    residual_gain: float
    layer_input: LayerInput | None = None
    output_scale: float = 1.0


class _Branch(NamedTuple):
    """What is still to be added to the residual stream. The next norm's kernel does that too."""

    output: torch.Tensor
    norm: Norm | None
    gain: float
    output_scale: float = 1.0  # It multiplies the sum.


@dataclass(frozen=True)
class Decoder:
    embedding: Kernel
    embedding_gain: float
    blocks: list[Block]
    norm: Norm
    head: Projection

    def step(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """The head's inputs and the logits, for every row. The residual stream is FP32."""
        hidden = step.embedded * self.embedding_gain
        branch: _Branch | None = None
        for layer, block in enumerate(self.blocks):
            if block.mixer:
                x = _add_and_normalise(hidden, branch, block.before_mixer, step.dtype)
                mixed = block.mixer(x, step, layer)
                branch = _Branch(mixed, block.after_mixer, block.residual_gain)
            if block.mlp:
                x = _add_and_normalise(hidden, branch, block.before_mlp, step.dtype)
                branch = _Branch(block.mlp(x), block.after_mlp, block.residual_gain)
            if block.layer_input:
                x = _add_and_normalise(hidden, branch, None, step.dtype)
                branch = _Branch(block.layer_input(x, step, layer), block.layer_input.norm, 1.0)
            branch = branch and branch._replace(output_scale=block.output_scale)
        x = _add_and_normalise(hidden, branch, self.norm, step.dtype)
        return x, self.head(x)


def _add_and_normalise(
    hidden: torch.Tensor, branch: _Branch | None, before: Norm | None, dtype: torch.dtype
) -> torch.Tensor:
    out, block = torch.empty_like(hidden, dtype=dtype), next_power_of_2(hidden.shape[1])
    added, after, gain, scale = branch or (out, None, 1.0, 1.0)
    first, second = (norm or Norm(hidden, 0.0) for norm in (after, before))
    launch(
        kernels.add_and_normalise,
        (len(hidden),),
        *(hidden, added, first.weight, second.weight, out, first.eps, second.eps),
        *(float(gain), float(scale)),
        ADDS=branch is not None,
        HAS_AFTER=after is not None,
        HAS_BEFORE=before is not None,
        WIDTH=hidden.shape[1],
        BLOCK=block,
        num_warps=min(16, max(4, block // 512)),
    )
    return out
