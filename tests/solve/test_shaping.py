"""The solvers that prune and decompose."""

from itertools import product

import pytest
import torch
from tiny import relative_error
from weights import random_matrix

from compress.decompose.bitstack import StackOptions, bitstack
from compress.decompose.factors import NETWORKS, Factors, ladder
from compress.decompose.families import ladder_losses
from compress.decompose.networks import network
from compress.decompose.svd import low_rank, spectrum
from compress.formats import Dense, Integer, Stack
from compress.prune import nested
from compress.prune.experts import Usage, frequency, reap
from compress.prune.masks import MASKS
from compress.prune.pattern import Pattern
from compress.prune.structprune import Mlp, refit_first, softmax_allocation
from compress.prune.units import UNITS
from compress.solve import Problem, Statistics
from compress.solve.allocate import allocate
from compress.solve.fisher import OutputFisher
from compress.solve.sweep import sweep


def exact(problem):
    return Dense.holding(problem.weight.contiguous())


def posed(weight, tokens=1024):
    columns = weight.shape[1]
    x = random_matrix(tokens, columns, 1) @ (
        random_matrix(columns, columns, 2) * random_matrix(columns, 1, 3).exp()
    )
    statistics = Statistics(columns, weight.device)
    statistics.add(x * random_matrix(1, columns, 4).exp())
    statistics.finish()
    return statistics.problem(weight, 0)


@pytest.mark.parametrize("pattern", [Pattern(0.5, 4), Pattern(0.375, 8), Pattern(0.4)])
def test_masks_keep_their_pattern_and_better_methods_lose_less(pattern):
    problem, errors = posed(random_matrix(48, 160)), {}
    for name, method in MASKS.items():
        mask, weight = method(problem, pattern)
        runs = mask.view(-1, pattern.run or 160)
        assert (runs.sum(1) == pattern.kept(runs.shape[1])).all()
        errors[name] = problem.error(weight * mask)
    assert errors["admm"] < errors["sparsegpt"] < errors["wanda"] < errors["magnitude"]


@pytest.mark.parametrize("size", [1, 16])
def test_refitted_units_lose_less_than_those_removed_by_magnitude(size):
    problem, count, errors = posed(random_matrix(32, 128)), 128 // size, {}
    for name, method in UNITS.items():
        if method.nests:
            continue
        left, weight = method.prune(problem, size, 3 * count // 4, torch.zeros(count))
        assert weight.any(0).view(count, size).all(1).nonzero()[:, 0].equal(left)
        errors[name] = problem.error(weight)
    assert errors["obs"] < errors["magnitude"] / 2


def test_without_data_the_smallest_and_the_largest_units_stay_but_zeros_go():
    weight = torch.tensor([[1.0, 0.1, 1.1, 0, 9, 0.9]])
    left, _ = UNITS["extremes"].prune(Problem(weight), 1, 2, torch.zeros(6))
    assert left.tolist() == [1, 4]


def test_important_layers_lose_less_and_none_too_much():
    losses = [[importance * steps**2 for steps in range(8)] for importance in (1, 2, 40)]
    shares = softmax_allocation(losses, mean=5)
    assert shares[2] < shares[1] <= shares[0] <= 7
    assert sum(shares) == pytest.approx(15)


def test_structprunes_temperature_comes_near_the_least_loss():
    importances = 1, 1.5, 2, 3, 4, 1e6
    losses = [[importance * steps**2 for steps in range(40)] for importance in importances]
    shares = softmax_allocation(losses, mean=10)
    least = 60**2 / sum(1 / importance for importance in importances)
    assert sum(i * share**2 for i, share in zip(importances, shares, strict=True)) < 1.05 * least


def test_reap_spares_a_rare_specialist():
    usage = Usage(torch.tensor([100.0, 90, 2]), torch.tensor([50.0, 9, 4]), torch.zeros(3))
    assert [method(usage, 2, None).kept.tolist() for method in (reap, frequency)] == [
        [0, 2],
        [0, 1],
    ]


def test_reap_spares_an_expert_that_first_tokens_need():
    usage = Usage(torch.full((3,), 10.0), torch.tensor([9.0, 2, 4]), torch.tensor([0.0, 1, 0]))
    assert reap(usage, 2, None).kept.tolist() == [0, 1]


def test_the_loss_of_a_rank_is_what_its_spectrum_leaves():
    problem = posed(random_matrix(40, 64))
    losses, weight = spectrum(problem), low_rank(problem, 24, exact)
    assert problem.error(weight.decode()) == pytest.approx(float(losses[24] / losses[0]), rel=0.01)
    assert weight.format.nbytes == 4 * (24 * (40 + 64) - 24**2) + 2 * 40


def test_low_rank_spares_the_outputs_that_cost_most_together():
    plain = posed(random_matrix(40, 64))
    gradients = random_matrix(40, 4, 5)
    costs = gradients @ gradients.T + 0.01 * torch.eye(40)
    fisher = OutputFisher(costs.diagonal(), costs, torch.zeros(0, 64), tokens=1 << 20)

    def loss(fisher):
        problem = plain.with_weight(plain.weight, costs.diagonal(), fisher)
        error = plain.weight - low_rank(problem, 8, exact).decode()
        return (costs @ error @ plain.hessian @ error.T).trace()

    assert loss(fisher) < 0.5 * loss(None)


def test_a_matrix_of_low_rank_is_recovered():
    matrix = random_matrix(50, 9) @ random_matrix(9, 70, 1)
    assert relative_error(low_rank(posed(matrix), 9, exact).decode(), matrix) < 1e-4


@pytest.mark.parametrize("family", NETWORKS)
def test_a_matrix_with_the_structure_is_recovered(family):
    f = Factors(family, 10 * (family == "tt"), a=4, b=4, r=5, s=6)
    middle = (
        random_matrix(20, 10, 1) @ random_matrix(10, 24, 2) if f.rank else random_matrix(20, 24, 1)
    )
    cores = [random_matrix(f.q * 6, 24), middle, random_matrix(16, f.q * 5, 3)]
    axes = cores[2].view(16, f.q, 5), middle.view(4, 5, 4, 6), cores[0].view(f.q, 6, 24)
    matrix = torch.einsum("iqr,arbs,qsj->aibj", *axes).reshape(64, 96)
    nearby = [core + 0.05 * random_matrix(*core.shape, 9) for core in cores]
    found = network(Problem(matrix), f, exact, *((20, nearby) if family == "ring" else ()))
    assert relative_error(found.decode(), matrix) < 1e-5


@pytest.mark.parametrize("family", NETWORKS)
def test_fitting_to_the_inputs_beats_fitting_to_the_weights(family):
    problem = posed(random_matrix(64, 96))
    fits = [
        network(p, ladder(family, 64, 96)[-4], exact) for p in (problem, Problem(problem.weight))
    ]
    assert problem.error(fits[0].decode()) < 0.6 * problem.error(fits[1].decode())


@pytest.mark.parametrize(("family", "scale"), list(product(["svd", *NETWORKS], [0, 1])))
def test_primes_zeros_and_singular_inputs_give_finite_factors_of_the_promised_size(family, scale):
    problem, factors = posed(scale * random_matrix(37, 53), tokens=3), ladder(family, 37, 53)[3]
    weight = (
        low_rank(problem, factors.rank, exact)
        if family == "svd"
        else network(problem, factors, exact)
    )
    weight.check("weight")
    assert weight.format == factors.format(
        37, 53, lambda r, c: Dense(rows=r, columns=c, dtype="float32")
    )


def test_allocation_finds_what_a_greedy_choice_misses():
    options = {"a": [(0, 10), (6, 0)], "b": [(0, 7), (5, 0)], "c": [(0, 7), (5, 0), (9, 1)]}
    assert allocate(options, 10) == {"a": 0, "b": 1, "c": 1}
    lumpy = {"large": [(0, 1e6), (100, 0)], "small": [(k, 1 / (k + 1)) for k in range(60)]}
    assert allocate(lumpy, 50) == {"large": 0, "small": 50}
    assert allocate(options, -1) == {"a": 0, "b": 0, "c": 0}


def test_refitting_the_first_matrices_lowers_the_error_on_other_tokens():
    def activate(z):
        return torch.nn.functional.silu(z[:, :48]) * z[:, 48:]

    x, unseen = random_matrix(8192, 16).split([6144, 2048])
    first, whole = random_matrix(96, 16, seed=1) / 4, random_matrix(16, 48, seed=2)
    a = activate(x @ first.T)
    kept, pruned = UNITS["structprune"].prune(Problem(whole, a.T @ a), 1, 24, torch.zeros(48))

    def error(matrix):
        second = torch.linalg.lstsq(activate(x @ matrix.T)[:, kept], a @ whole.T).solution
        found = activate(unseen @ matrix.T)[:, kept] @ second
        return (found - activate(unseen @ first.T) @ whole.T).square().sum()

    assert error(refit_first(Mlp(x, first, activate), whole, pruned)) < 0.9 * error(first)


def test_a_prefixs_loss_is_that_of_dropping_the_units_after_it():
    problem = posed(random_matrix(32, 128))
    order, losses = (
        nested.sort_units(problem, 1, 128, None)[0],
        nested.prefix_losses(problem, 1, 32),
    )

    def loss(gone):
        part = problem.weight[:, gone]
        return float((part @ problem.hessian[gone][:, gone] * part).sum()) / 2

    assert losses == pytest.approx([loss(order[128 - n :]) for n in (0, 32, 64, 96)], rel=1e-3)
    assert losses[1] < 0.5 * loss(torch.arange(32))


def test_a_stacks_first_levels_are_close_to_a_solve_of_their_own():
    x = random_matrix(512, 128, 1) + random_matrix(512, 4, 2) @ random_matrix(4, 128, 3) / 2
    problem = Problem(random_matrix(64, 128), x.T @ x)
    stack = Stack(rows=64, columns=128, rank=1, gains=(0,) * 8)
    whole, blind = (bitstack(p, stack, StackOptions()) for p in (problem, Problem(problem.weight)))
    fed, unfed = (problem.error(w.format.first(2).decode(w.tensors)) for w in (whole, blind))
    assert fed < 0.95 * unfed
    for bits in (2, 3, 4):
        alone = sweep(problem, Integer(rows=64, columns=128, group_size=128, bits=bits))
        found = whole.format.first(bits).decode(whole.tensors)
        assert problem.error(found) < 2.5 * problem.error(alone.decode())


def test_a_networks_guessed_loss_never_beats_a_rivals():
    problem = posed(random_matrix(64, 128))
    guessed, guarded = (ladder_losses("tt", problem, rivals) for rivals in (False, True))
    fitted = [at for at, loss in enumerate(guarded) if loss < max(guarded)]
    assert len(fitted) == 2 < len(guarded)
    assert guarded[fitted[-1]] == pytest.approx(guessed[fitted[-1]])
