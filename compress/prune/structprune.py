"""StructPrune (Song et al., 2025): a softmax shares out the pruning, and whole MLPs are refitted.

With free variables z and a for an MLP's inner values, the refit lowers
α‖z − W₁x‖² + γ‖a − φ(z)‖² + ‖y − W₂a‖², one variable at a time. The paper solves for z under a
ReLU. Here φ is linearised, which serves gated MLPs too, and a line search lengthens W₁'s step.

Paper: https://arxiv.org/abs/2510.03246
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from scipy.special import softmax

from compress.kernels.precision import fast_matmuls

TEMPERATURES = np.geomspace(0.05, 20, 32)  # In units of the median importance.
ROUNDS = 2  # More gain nothing on held-out tokens.
STEPS = (1.0, 2.0, 4.0, 8.0, 16.0)
CHUNK_TOKENS = 2048


def softmax_allocation(losses: list[list[float]], mean: float) -> list[float]:
    """How many steps each layer gives up, of which `losses` has the cost of none, one and so on.

    A layer's importance is what it loses at the mean. The temperature is the one that loses least.
    """
    most = np.array([len(curve) - 1 for curve in losses])

    def lost(amounts: np.ndarray) -> np.ndarray:
        pairs = zip(amounts, losses, strict=True)
        return np.array([np.interp(amount, range(len(curve)), curve) for amount, curve in pairs])

    importances = lost(np.full(len(losses), mean))
    importances /= np.median(importances) + 1e-30
    trials = (_shares(-importances / each, mean * len(losses), most) for each in TEMPERATURES)
    return list(min(trials, key=lambda amounts: lost(amounts).sum()).tolist())


def _shares(scores: np.ndarray, total: float, most: np.ndarray) -> np.ndarray:
    """Splits the total by the scores' softmax. What a layer can't take goes to the others."""
    shares, free = most.astype(float), np.ones(len(most), bool)
    while free.any():
        shares[free] = (total - most[~free].sum()) * softmax(scores[free])
        if (shares <= most).all():
            break
        free &= shares <= most
        shares = np.minimum(shares, most)
    return shares


@dataclass(frozen=True)
class Mlp:
    """The part of an MLP before its last matrix, with some of its inputs."""

    inputs: torch.Tensor  # x, as [tokens, hidden]
    first: torch.Tensor  # W₁: the rows of the gate and up projections, one after the other
    activate: Callable[[torch.Tensor], torch.Tensor]  # φ, from W₁x to [tokens, units]


@fast_matmuls()
def refit_first(mlp: Mlp, whole: torch.Tensor, pruned: torch.Tensor) -> torch.Tensor:
    """Returns a W₁ with which the units that are left come nearer to the output of all.

    Args:
        mlp: The MLP before pruning.
        whole: Its W₂ [hidden, units].
        pruned: The refitted W₂, which has zeros for the units that are gone.
    """
    first, second, kept = mlp.first, pruned.clone(), pruned.any(0)
    # The last chunk is held out, and judges each step.
    *chunks, (x_held, y_held) = [
        (x, mlp.activate(x @ first.T) @ whole.T)
        for x in mlp.inputs.chunk(max(4, len(mlp.inputs) // CHUNK_TOKENS))
    ]
    inputs_factor = torch.linalg.cholesky(_damped(_moments((x, x) for x, _ in chunks)))

    def loss(trial: torch.Tensor) -> float:
        return float((y_held - mlp.activate(x_held @ trial.T) @ second.T).square().sum())

    for _ in range(ROUNDS):
        moments = _moments((x, _free_values(mlp, x @ first.T, y, second)) for x, y in chunks)
        change = torch.cholesky_solve(moments, inputs_factor).T
        first = min((first + step * change for step in (0.0, *STEPS)), key=loss)
        pairs = [(mlp.activate(x @ first.T)[:, kept], y) for x, y in chunks]
        hessian = _damped(_moments((a, a) for a, _ in pairs))
        lacking = _moments((a, y - a @ second[:, kept].T) for a, y in pairs)
        second[:, kept] += torch.linalg.solve(hessian, lacking).T
    return first


def _free_values(mlp: Mlp, z: torch.Tensor, y: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Solves for a and then for z, and returns how far z has moved from W₁x."""
    with torch.enable_grad():
        a = mlp.activate(z.requires_grad_())
        # A unit depends on its own rows alone, so this is the whole Jacobian.
        slopes = torch.autograd.grad(a.sum(), z)[0].view(len(z), -1, a.shape[1])
    gram = second @ second.T
    gamma = gram.diagonal().mean() * torch.eye(len(gram), device=z.device)
    wanted = (y - a.detach() @ second.T) @ torch.linalg.solve(gram + gamma, second)
    steepness = slopes.square().sum(1)
    alpha = steepness.mean(0) + 1e-20
    return (slopes * (wanted / (alpha + steepness))[:, None]).flatten(1)


def _moments(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    return reduce(torch.Tensor.add_, (a.T @ b for a, b in pairs))


def _damped(hessian: torch.Tensor) -> torch.Tensor:
    diagonal = hessian.diagonal()
    return hessian + (0.01 * (diagonal + diagonal.median()) + 1e-20).diag()
