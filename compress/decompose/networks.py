"""Tucker, tensor-train and tensor-ring decompositions, fitted to the weighted objective.

They start from SVDs of the unfoldings. Then each core is solved in turn with the others fixed. The
matrix is a sum Σₖ Aₖ X Bₖ over the copies of core X, so that is a linear problem, which conjugate
gradients solve. Their preconditioner leaves out the terms between copies, and is often exact.
"""

from dataclasses import dataclass, replace
from itertools import product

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
    """Cores are stored from the input on, and those still to come make up for each one's error."""
    cores = fitted(problem, factors, rounds, start)
    parts = []
    for index in (FIRST, MIDDLE, LAST):
        posed = _Around(problem, factors, cores, index).problem(cores[index])
        is_train = index == MIDDLE and factors.rank
        parts.append(low_rank(posed, factors.rank, solve) if is_train else solve(posed))
        cores[index] = parts[-1].decode()
    formats = {name: part.format for name, part in zip(Network.prefixes, parts, strict=True)}
    rows, columns = problem.weight.shape
    return Network(rows=rows, columns=columns, bond=factors.q, **formats).holding({}, *parts)


def fitted(problem: Problem, factors: Factors, rounds: int, start: Cores | None = None) -> Cores:
    cores = list(start or _start(problem, factors))
    for _, index in product(range(rounds), (MIDDLE, LAST, FIRST)):
        cores[index] = _improved(problem, factors, cores, index)
    return cores


def _improved(problem: Problem, factors: Factors, cores: Cores, index: int) -> torch.Tensor:
    posed = _Around(problem, factors, cores, index).problem(cores[index])
    if index != MIDDLE or not factors.rank:
        return posed.weight
    root = posed.row_importance().sqrt()[:, None]
    left, right = best_factors(replace(posed, weight=root * posed.weight), factors.rank)
    return left / root @ right


def loss_of(problem: Problem, factors: Factors) -> float:
    """With only the middle core fitted, which is quick and a little too high."""
    first, middle, last = cores = _start(problem, factors)
    middle = _improved(problem, factors, cores, MIDDLE)
    f, columns = factors, problem.weight.shape[1]
    inner = torch.einsum(
        "arbs,qsj->aqrbj", middle.reshape(f.a, f.r, f.b, f.s), first.reshape(f.q, f.s, -1)
    )
    error = problem.weight - (last @ inner.reshape(f.a, -1, columns)).flatten(0, 1)
    return 0.5 * float(problem.row_importance() @ (error @ problem.factor()).square().sum(1))


def _start(problem: Problem, f: Factors) -> Cores:
    """The leading directions of each long mode. A ring's other slices start small."""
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


@dataclass
class _Around:
    """What one core sees of the problem."""

    whole: Problem
    factors: Factors
    cores: Cores
    index: int

    def problem(self, core: torch.Tensor) -> Problem:
        """Its weight is the best core, and its H the second moment of what the core is given."""
        after, before = (side.double() for side in self._sides())
        whole, copies = self.whole, len(after)
        weighted = after * whole.row_importance()[:, None] / whole.row_importance().mean()
        whitened = before if whole.hessian is None else before @ whole.hessian.double()
        outer = torch.einsum("kmr,lms->klrs", weighted, after)
        inner = torch.einsum("krn,lsn->klrs", before, whitened)
        target = (weighted.mT @ whole.weight.double() @ whitened.mT).sum(0)
        rows, columns = (with_ridge(x.diagonal().sum(-1)) for x in (outer, inner))
        inverses = torch.linalg.inv(rows) * copies, torch.linalg.inv(columns)

        def normal(x: torch.Tensor) -> torch.Tensor:
            return (outer @ x @ inner.mT).sum((0, 1))

        x = core.double()
        residual, direction, energy = target - normal(x), torch.zeros_like(x), torch.inf
        for _ in range(STEPS if copies > 1 else 1):
            guess = inverses[0] @ residual @ inverses[1]
            energy, last = float((guess * residual).sum()), energy
            direction = guess + energy / last * direction
            # Where the other cores are singular, this keeps the step from wandering.
            change = (
                normal(direction) + DRAG * rows.diagonal()[:, None] * direction * columns.diagonal()
            )
            if not (curvature := float((direction * change).sum())) > 0:
                break
            x, residual = x + energy / curvature * direction, residual - energy / curvature * change
        return Problem(x.float(), columns.float(), whole.notes, rows.diagonal().float())

    def _sides(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A [copies, rows, the core's rows] and B [copies, the core's columns, columns]."""
        f, (rows, columns) = self.factors, self.whole.weight.shape
        first, last = (
            self.cores[FIRST].reshape(f.q, f.s, -1),
            self.cores[LAST].unflatten(1, (f.q, f.r)),
        )
        middle = self.cores[MIDDLE].reshape(f.a, f.r, f.b, f.s)
        if self.index == FIRST:
            after = torch.einsum("iqr,arbs->baiqs", last, middle).reshape(f.b, rows, -1)
            return after, torch.eye(columns).to(after).view(f.b, -1, columns)
        if self.index == LAST:
            before = torch.einsum("arbs,qsj->aqrbj", middle, first).reshape(f.a, -1, columns)
            return torch.eye(rows).to(before).view(f.a, -1, rows).mT, before
        after = torch.stack([torch.block_diag(*[own] * f.a) for own in last.unbind(1)])
        return after, torch.stack([torch.block_diag(*[own] * f.b) for own in first])
