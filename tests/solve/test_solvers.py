import pytest
import torch
from weights import random_matrix, rounded

from compress.formats import Integer, NormalFloat
from compress.formats.k_quants import IQ4XS, Q2K, Q6K
from compress.solve import METHODS, Layout, Problem, Statistics
from compress.solve.search import nearest
from compress.solve.sweep import sweep

SHAPE = {"rows": 70, "columns": 256}


def correlated_inputs(tokens, columns, seed=0):
    mixing = random_matrix(columns, columns, seed=7) * torch.logspace(0, -2, columns)[:, None]
    return random_matrix(tokens, columns, seed) @ mixing


def posed(matrix, x, original=None, drift=None, correction=1.0):
    statistics = Statistics(x.shape[1], x.device)
    if drift is None:
        statistics.add(x, None if original is None else original - x)
    else:
        statistics.add(x, output_error=(original - x) @ matrix.T + drift)
    statistics.finish()
    return statistics.problem(matrix, correction)


def test_the_sweep_equals_gptq_as_the_paper_states_it():
    matrix = random_matrix(8, 48)
    grid = Integer(rows=8, columns=48, group_size=48, bits=4)
    problem = posed(matrix, correlated_inputs(500, 48))
    order = problem.importance().argsort(descending=True)
    upper = torch.linalg.cholesky(problem.hessian[order][:, order].double().inverse(), upper=True)
    params, w = grid.fit(matrix.T, 1.0, grid.frame(matrix)), matrix[:, order].double()
    for j in range(48):
        q = grid.levels(grid.encode(w[:, j], params), params)
        w[:, j:] -= ((w[:, j] - q) / upper[j, j])[:, None] * upper[j, j:]
    found = sweep(problem, grid, scale_search=False).decode()
    assert torch.allclose(found[:, order], w.float(), atol=1e-5)


@pytest.mark.parametrize("solve", [sweep, nearest])
@pytest.mark.parametrize(
    "grid",
    [
        Integer(**SHAPE, group_size=96, bits=3, symmetric=False),
        Integer(**SHAPE, group_size=256, bits=4),
        NormalFloat(**SHAPE, group_size=64),
        *(kind(**SHAPE) for kind in (Q2K, Q6K, IQ4XS)),
    ],
    ids=lambda grid: grid.kind,
)
def test_the_kernel_chooses_the_scales_that_torch_does(grid, solve, isa, monkeypatch):
    problem = Problem(random_matrix(**SHAPE))
    if solve is sweep:
        problem = posed(problem.weight, correlated_inputs(600, grid.columns))
    found = solve(problem, grid).decode()
    monkeypatch.setattr("compress.kernels.cpu.sweep.native", None)
    assert (found == solve(problem, grid).decode()).all(1).float().mean() > 0.9


@pytest.mark.parametrize(("columns", "group_size"), [(128, 32), (172, 128), (300, 300)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_the_sweep_beats_plain_rounding(columns, group_size, symmetric):
    matrix = random_matrix(32, columns)
    grid = Integer(rows=32, columns=columns, group_size=group_size, bits=4, symmetric=symmetric)
    problem = posed(matrix, correlated_inputs(64 * columns, columns))
    nearest = rounded("W4A16" if symmetric else "W4A16_ASYM", matrix, group_size)
    assert problem.error(sweep(problem, grid).decode()) < 0.5 * problem.error(nearest.decode())


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_the_scale_search_lowers_the_error(method):
    problem, solver = posed(random_matrix(64, 128), random_matrix(2000, 128, 1)), METHODS[method]
    grid = Integer(rows=64, columns=128, group_size=64, bits=4)
    plain, searched = (
        problem.error(solver.solve(problem, grid, solver.options(scale_search=on)).decode())
        for on in (False, True)
    )
    assert searched < 0.92 * plain


@pytest.mark.parametrize("rows", [8, 64])
def test_the_correction_undoes_an_error_made_upstream(rows):
    matrix, original = random_matrix(rows, 32), random_matrix(4000, 32, seed=1)
    x = original @ (torch.eye(32) + 0.03 * random_matrix(32, 32, seed=2))
    drift = x @ (0.1 * random_matrix(32, rows, seed=3))
    for added in (None, drift):
        wanted = original @ matrix.T + (0 if added is None else added)
        before = (x @ matrix.T - wanted).norm()
        assert (x @ posed(matrix, x, original, added).weight.T - wanted).norm() < 0.1 * before


@pytest.mark.parametrize("method", list(METHODS))
def test_identical_tokens_and_a_dead_channel(method):
    x = random_matrix(1, 64).repeat(8, 1)
    x[:, 3] = 0
    matrix, solver = random_matrix(16, 64), METHODS[method]
    problem = posed(matrix, x)
    format = Integer(rows=16, columns=64, group_size=32, bits=4)
    # A coder's tables take about two bits for each of so few weights.
    options = solver.options(**{"bits": 6} if "ecq" in method else {})
    if method in ("bitstack", "trellis"):
        format = solver.layout(Layout(format), options).leaf
    weight = solver.solve(problem, format, options)
    assert (weight.decode() - matrix).norm() < 0.2 * matrix.norm()
    assert "damping" in problem.notes[0]


def test_damping_rises_until_the_solve_succeeds():
    problem = Problem(random_matrix(2, 2), torch.tensor([[1.0, 1.5], [1.5, 1.0]]))
    assert problem.factor().isfinite().all()
    assert problem.notes == ["damping was raised to 1.01 for the solve"]
