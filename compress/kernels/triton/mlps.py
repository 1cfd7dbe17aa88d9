"""The kinds of MLP in a decoder's step on a GPU."""

from dataclasses import dataclass
from typing import Any

import torch
from triton import cdiv

from compress.kernels.triton import step as kernels
from compress.kernels.triton.launch import launch
from compress.kernels.triton.leaves import TritonGrouped, are_alike
from compress.kernels.triton.parts import Norm, Projection

Activation = str | tuple[float, float]  # A name, or a clamped gate's alpha and limit.


@dataclass(frozen=True)
class DenseMlp:
    inputs: Projection
    down: Projection
    activation: Activation

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(activated(self.inputs(x), self.down.columns, self.activation, x.dtype))


@dataclass(frozen=True)
class Router:
    logits: Projection
    sigmoid: bool
    top_k: int
    normalise: bool
    scale: float
    bias: torch.Tensor | None
    groups: int
    top_groups: int
    expert_scales: torch.Tensor | None

    def __call__(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The chosen experts and their weights, as [rows, top_k]."""
        logits = self.logits(x).float()
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        ranks = scores if self.bias is None else scores + self.bias
        if self.groups > 1:
            grouped = ranks.unflatten(1, (self.groups, -1))
            best = grouped.topk(2).values.sum(-1).topk(self.top_groups).indices
            excluded = torch.full_like(grouped[..., 0], -torch.inf).scatter_(1, best, 0.0)
            ranks = (grouped + excluded[..., None]).flatten(1)
        chosen = ranks.topk(self.top_k).indices
        weights = scores.gather(1, chosen)
        if self.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[chosen]
        return chosen, weights * self.scale


class Experts:
    def __init__(
        self,
        router: Router,
        experts: list[DenseMlp],
        shared: DenseMlp | None,
        shared_gate: Projection | None,
        latent: tuple[Projection, Projection] | None,
    ) -> None:
        self._router, self._shared, self._shared_gate = router, shared, shared_gate
        self._latent, self._first = latent, experts[0]
        self._inputs = _Grouped([expert.inputs for expert in experts])
        self._down = _Grouped([expert.down for expert in experts])

    def __call__(self, x: torch.Tensor, routed: torch.Tensor | None = None) -> torch.Tensor:
        """The router reads `routed`, if that is given."""
        choices = self._router(x if routed is None else routed)
        if self._latent is None:
            y = self._mix(x, *choices)
        else:
            narrow, widen = self._latent
            y = widen(self._mix(narrow(x), *choices).to(x.dtype))
        if self._shared is None:
            return y
        if self._shared_gate is None:
            return y + self._shared(x)
        return y + self._shared(x) * self._shared_gate(x).sigmoid()

    def _mix(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        experts, order = chosen.flatten().sort(stable=True)
        projected = self._inputs(x[order // chosen.shape[1]], experts)
        inner = activated(projected, self._first.down.columns, self._first.activation, x.dtype)
        outputs = self._down(inner, experts)
        by_token = torch.empty_like(outputs).index_copy_(0, order, outputs)
        return (by_token.view(*chosen.shape, -1) * weights[..., None]).sum(1)


@dataclass(frozen=True)
class SideBySide:
    dense: DenseMlp
    experts: Experts
    before_dense: Norm
    after_dense: Norm
    before_router: Norm
    before_experts: Norm
    after_experts: Norm

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        norms = (self.before_dense, self.before_experts, self.before_router)
        dense, mixed, routed = (norm(x).to(x.dtype) for norm in norms)
        return self.after_dense(self.dense(dense)) + self.after_experts(self.experts(mixed, routed))


def activated(
    projected: torch.Tensor, width: int, activation: Activation, dtype: torch.dtype
) -> torch.Tensor:
    """[rows, width], from that many inputs or from as many gates and then inputs."""
    out = projected.new_empty((len(projected), width), dtype=dtype)
    name, clamp = (activation, (0.0, 0.0)) if isinstance(activation, str) else ("clamp", activation)
    launch(
        kernels.gate,
        (len(out), cdiv(width, 512)),
        *(projected, out, width, *map(float, clamp)),
        ACTIVATION=name,
        SIDES=projected.shape[1] // width,
        BLOCK=512,
    )
    return out


class _Grouped:
    def __init__(self, projections: list[Projection]) -> None:
        experts: list[Any] = [projection.parts[0] for projection in projections]
        if not are_alike(experts):
            raise ValueError("its experts are not all in one format that a single launch can take")
        biases = [projection.bias for projection in projections if projection.bias is not None]
        self._weights = TritonGrouped(experts)
        self._biases = torch.stack(biases) if biases else None

    def __call__(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        y = self._weights.multiply(x, experts)
        return y if self._biases is None else y + self._biases[experts]
