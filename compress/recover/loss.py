"""The KL of two sets of logits. Fresh copies of them would cost a third of a CPU's training."""

from typing import Any

import torch

SLAB_VALUES = {"cpu": 1 << 19, "cuda": 1 << 26}


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, original: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        ctx.gradient = torch.empty_like(logits) if ctx.needs_input_grad[1] else None
        total = logits.new_zeros((), dtype=torch.float32)
        height = max(1, SLAB_VALUES.get(logits.device.type, 1 << 24) // logits.shape[1])
        slabs = total.new_empty(3, min(height, len(logits)), logits.shape[1])
        for first in range(0, len(logits), height):
            rows = slice(first, first + height)
            log_p, log_q, p = slabs[:, : len(logits) - first]
            torch.log_softmax(p.copy_(original[rows]), -1, out=log_p)
            torch.log_softmax(p.copy_(logits[rows]), -1, out=log_q)
            torch.exp(log_p, out=p)
            total += log_p.sub_(log_q).mul_(p).sum()
            if ctx.gradient is not None:
                ctx.gradient[rows] = log_q.exp_().sub_(p)
        return total / len(logits)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        gradient, ctx.gradient = ctx.gradient, None
        return None, gradient.mul_(gradients[0] / len(gradient))


def divergence(original: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Returns the mean KL(original ‖ logits) per token."""
    kl: torch.Tensor = _Divergence.apply(original.flatten(0, -2), logits.flatten(0, -2))
    return kl
