"""Tucker, tensor-train and tensor-ring decompositions, fitted to the weighted objective.

They start from SVDs of the unfoldings. Then each core is solved in turn with the others fixed. The
matrix is a sum Σₖ Aₖ X Bₖ over the copies of core X, so that is a linear problem, which conjugate
gradients solve. Their preconditioner leaves out the terms between copies, and is often exact.

Tensor trains in networks: https://arxiv.org/abs/1509.06569
Tensor rings: https://arxiv.org/abs/1606.05535
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from compress.decompose.factors import Factors, SolveFactor
from compress.decompose.svd import low_rank, with_ridge
from compress.formats import Network, Weight
from compress.solve import Problem
from compress.solve.corrections import best_factors

ROUNDS, STEPS = 2, 6
DRAG = 1e-6
FIRST, MIDDLE, LAST = range(3)

Cores = list[torch.Tensor]


def network(
    problem: Problem,
    factors: Factors,
    solve: SolveFactor,
    rounds: int = ROUNDS,
    start: Cores | None = None,
) -> Weight:
    """Fits a tensor network, and gives each core its stored format through `solve`.

    The cores are stored from the input on, and the later ones make up for each one's error.
    """
    cores = fitted(problem, factors, rounds, start)
    fit = _Fit(problem, factors)
    parts = []
    for index in (FIRST, MIDDLE, LAST):
        posed = fit.problem(cores, index)
        is_train = index == MIDDLE and factors.rank
        parts.append(low_rank(posed, factors.rank, solve) if is_train else solve(posed))
        cores[index] = parts[-1].decode()
    formats = {name: part.format for name, part in zip(Network.prefixes, parts, strict=True)}
    rows, columns = problem.weight.shape
    return Network(rows=rows, columns=columns, bond=factors.q, **formats).holding({}, *parts)


def fitted(problem: Problem, factors: Factors, rounds: int, start: Cores | None = None) -> Cores:
    cores, fit = list(start or _start(problem, factors)), _Fit(problem, factors)
    for _, index in product(range(rounds), (MIDDLE, LAST, FIRST)):
        cores[index] = _improved(fit, cores, index)
    return cores


def _improved(fit: "_Fit", cores: Cores, index: int) -> torch.Tensor:
    posed, factors = fit.problem(cores, index), fit.factors
    if index != MIDDLE or not factors.rank:
        return posed.weight
    root = posed.row_importance().sqrt()[:, None]
    left, right = best_factors(replace(posed, weight=root * posed.weight), factors.rank)
    return left / root @ right


def loss_of(problem: Problem, factors: Factors) -> float:
    """Estimates the loss by fitting only the middle core, which is quick and a little too high."""
    first, middle, last = cores = _start(problem, factors)
    middle = _improved(_Fit(problem, factors), cores, MIDDLE)
    f, columns = factors, problem.weight.shape[1]
    inner = torch.einsum(
        "arbs,qsj->aqrbj", middle.reshape(f.a, f.r, f.b, f.s), first.reshape(f.q, f.s, -1)
    )
    error = problem.weight - (last @ inner.reshape(f.a, -1, columns)).flatten(0, 1)
    return 0.5 * float((problem.weighed(error) @ problem.factor()).square().sum())


def _start(problem: Problem, f: Factors) -> Cores:
    """Initial cores from each long mode's leading directions. A ring's other slices start small."""
    whitened = problem.weight if problem.hessian is None else problem.weight @ problem.factor()
    by_row = whitened.unflatten(0, (f.a, -1)).transpose(0, 1).flatten(1)
    last = _leading(by_row, f.r)
    inner = (last.T @ problem.weight.unflatten(0, (f.a, -1))).flatten(0, 1)
    sizes = problem.importance().view(f.b, -1).mean(0).sqrt()
    first = _leading((inner.reshape(f.a * f.r * f.b, -1) * sizes).T, f.s).T
    middle = ((inner.reshape(f.a * f.r * f.b, -1) * sizes) @ first.T).view(f.a * f.r, f.b * f.s)
    first = first / sizes
    if f.q > 1:
        noise = torch.randn(
            (f.q - 1) * f.s, first.shape[1], generator=torch.Generator().manual_seed(0)
        )
        first = torch.cat([first, noise.to(first) / sizes / first.shape[1] ** 0.5])
        last = torch.cat([last, last.new_zeros(len(last), (f.q - 1) * f.r)], dim=1)
    return [first, middle, last]


def _leading(matrix: torch.Tensor, count: int) -> torch.Tensor:
    return torch.linalg.eigh(matrix.double() @ matrix.T.double()).eigenvectors[:, -count:].float()


class _Terms(NamedTuple):
    """The normal equations Σₜ outerₜ X innerₜᵀ = target, where each outerₜ is block-diagonal."""

    outer: torch.Tensor  # [terms, blocks, rows of a block, the same]
    inner: torch.Tensor  # [terms, columns, columns]
    target: torch.Tensor
    same_copy: slice  # The terms within one copy.


class _Fit:
    """Poses the least-squares problem of one core, with the others fixed."""

    def __init__(self, problem: Problem, factors: Factors) -> None:
        self._notes = problem.notes
        self.factors = f = factors
        weight, importance = problem.weight.double(), problem.row_importance().double()
        hessian = problem.importance().diag() if problem.hessian is None else problem.hessian
        self._hessian = hessian.double()
        self._row_weights = importance / importance.mean()
        pull = weight if problem.hessian is None else weight @ self._hessian
        self._pull = (self._row_weights[:, None] * pull).view(f.a, len(weight) // f.a, f.b, -1)

    def problem(self, cores: Cores, index: int) -> Problem:
        """A problem whose weight is the best core, and whose Hessian is that of its inputs."""
        outer, inner, target, same_copy = self._terms(cores, index)
        copies, blocks = len(outer[same_copy]), outer.shape[1]
        rows, columns = outer[same_copy].sum(0), with_ridge(inner[same_copy].sum(0))
        sizes = rows.diagonal(dim1=1, dim2=2)
        sizes.copy_(with_ridge(sizes.flatten().diag()).diagonal().view_as(sizes))
        if index == FIRST:  # A middle of low rank ignores some of its rows, which must stay put.
            sizes += DRAG * sizes.max()
        inverse = torch.linalg.inv(rows) * copies
        factors, pivots = torch.linalg.lu_factor(columns)

        def from_left(matrices: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
            return (matrices @ x.reshape(blocks, -1, x.shape[1])).flatten(-3, -2)

        def normal(x: torch.Tensor) -> torch.Tensor:
            return (from_left(outer, x) @ inner.mT).sum(0)

        x = cores[index].double()
        drag = DRAG * sizes.reshape(-1, 1) * columns.diagonal()
        residual = target - normal(x)
        direction = torch.zeros_like(x)
        energy = torch.inf
        for _ in range(STEPS if copies > 1 else 1):
            guess = torch.linalg.lu_solve(factors, pivots, from_left(inverse, residual), left=False)
            energy, last = float((guess * residual).sum()), energy
            direction = guess + energy / last * direction
            # Where the other cores are singular, this keeps the step from wandering.
            change = normal(direction) + drag * direction
            if not (curvature := float((direction * change).sum())) > 0:
                break
            x, residual = x + energy / curvature * direction, residual - energy / curvature * change
        return Problem(x.float(), columns.float(), self._notes, sizes.flatten().float())

    def _terms(self, cores: Cores, index: int) -> _Terms:
        f = self.factors
        pull = self._pull
        row_weights = self._row_weights.view(f.a, -1)
        first = cores[FIRST].double().reshape(f.q, f.s, -1)
        middle = cores[MIDDLE].double().reshape(f.a, f.r, f.b, f.s)
        last = cores[LAST].double().unflatten(1, (f.q, f.r))
        hessian = self._hessian.view(f.b, first.shape[2], f.b, -1)
        if index == LAST:  # Its copies make different rows, so there are no terms between them.
            before = torch.einsum("arbs,qsj->aqrbj", middle, first).flatten(3).flatten(1, 2)
            target = (pull.flatten(2) @ before.mT).sum(0)
            inner = before @ self._hessian @ before.mT
            return _Terms(row_weights[..., None, None], inner, target, slice(None))
        if index == FIRST:
            after = torch.einsum("iqr,arbs->aibqs", last, middle).flatten(3)
            outer = torch.einsum("aikx,aily->klxy", row_weights[..., None, None] * after, after)[
                :, :, None
            ]
            inner, target = hessian.transpose(1, 2), torch.einsum("aibx,aibj->xj", after, pull)
        else:
            outer = torch.einsum("aikr,ils->klars", row_weights[..., None, None] * last, last)
            half = torch.einsum("ksi,bicj->kbscj", first, hessian)
            inner = torch.einsum("kbscj,ltj->klbsct", half, first).flatten(4).flatten(2, 3)
            target = torch.einsum(
                "aqrbj,qsj->arbs", torch.einsum("iqr,aibj->aqrbj", last, pull), first
            )
        same_copy = slice(None, None, len(outer) + 1)
        outer, inner = (side.flatten(0, 1).contiguous() for side in (outer, inner))
        return _Terms(outer, inner, target.reshape(cores[index].shape), same_copy)
