"""Choosing a mask. Each method returns the mask, and the weights that it has fitted under it."""

from collections.abc import Callable

import torch

from compress.kernels.precision import fast_matmuls
from compress.prune.pattern import Pattern
from compress.solve import Problem

Pruned = tuple[torch.Tensor, torch.Tensor]

PART = 128
# A weak penalty lets the mask move, and a strong one settles it.
PENALTIES = (0.04, 0.07, 0.12, 0.2, 0.3, 0.45, 0.7, 1.0)
ROUNDS_EACH = 4
FROZEN_ROUNDS = 10  # At the end, these refit the weights under a fixed mask.


def magnitude(problem: Problem, pattern: Pattern) -> Pruned:
    """Keeps the largest weights, and refits nothing.

    Han et al., 2015: https://arxiv.org/abs/1506.02626
    """
    return pattern.mask(problem.weight.abs()), problem.weight


def wanda(problem: Problem, pattern: Pattern) -> Pruned:
    """Keeps the weights that are largest once multiplied by their activations' norms.

    Wanda (Sun et al., 2023): https://arxiv.org/abs/2306.11695
    """
    return pattern.mask(problem.weight.abs() * problem.importance().sqrt()), problem.weight


def sparsegpt(problem: Problem, pattern: Pattern) -> Pruned:
    """Prunes column by column, and lets later columns make up for each pruned weight.

    SparseGPT (Frantar and Alistarh, 2023): https://arxiv.org/abs/2301.00774
    """
    weight, columns = problem.weight.T.clone(), problem.weight.shape[1]
    backwards = torch.arange(columns - 1, -1, -1, device=weight.device)
    upper = problem.factor(backwards).flip(0, 1)
    inverse = torch.linalg.solve_triangular(upper, torch.eye(columns).to(upper), upper=True)
    scale = inverse.diagonal()[:, None]
    run = pattern.run
    mask = pattern.mask((weight / scale).abs().T).T.contiguous()
    step = PART - PART % (run or 1)
    for start in range(0, columns, step):
        stop = min(columns, start + step)
        errors = torch.zeros_like(weight[start:stop])
        for j in range(start, stop):
            if run and j % run == 0:
                mask[j : j + run] = pattern.mask(
                    (weight[j : j + run] / scale[j : j + run]).abs().T
                ).T
            errors[j - start] = weight[j] * ~mask[j] / scale[j]
            weight[j:stop].addr_(inverse[j, j:stop], errors[j - start], alpha=-1)
        weight[stop:].addmm_(inverse[start:stop, stop:].T, errors, alpha=-1)
    return mask.T.contiguous(), weight.T


def admm(problem: Problem, pattern: Pattern) -> Pruned:
    """Alternates a ridge regression with a projection onto the mask.

    Boža, 2024: https://arxiv.org/abs/2401.02938
    """
    if problem.hessian is None:
        return magnitude(problem, pattern)
    scale = problem.importance().sqrt()
    hessian, weight = problem.hessian / scale / scale[:, None], problem.weight * scale
    mask = pattern.mask(weight.abs())
    sparse = weight * mask
    dual = torch.zeros_like(weight)
    previous = PENALTIES[0]
    for penalty, rounds in [*((p, ROUNDS_EACH) for p in PENALTIES), (0.3, FROZEN_ROUNDS)]:
        shifted = Problem(weight, hessian + penalty * torch.eye(len(scale)).to(scale))
        pull = penalty * torch.cholesky_inverse(shifted.factor())
        dual = dual * (previous / penalty)
        previous = penalty
        for _ in range(rounds):
            with fast_matmuls():
                dual = torch.addmm(weight + dual, sparse - dual - weight, pull)
            if rounds == ROUNDS_EACH:
                mask = pattern.mask(dual.abs())
            sparse = dual * mask
            dual -= sparse
    return mask, sparse / scale


MASKS: dict[str, Callable[[Problem, Pattern], Pruned]] = {
    "admm": admm,
    "sparsegpt": sparsegpt,
    "wanda": wanda,
    "magnitude": magnitude,
}
