"""Trellis coding: the search, and what it gains."""

import itertools

import pytest
import torch
from tiny import relative_error
from weights import random_matrix

from compress.formats import Trellis
from compress.formats.bits import pack_bits
from compress.formats.trellis import LEVELS
from compress.kernels.viterbi import best_paths, reference_paths
from compress.quant.trellis import trellis
from compress.solve import Options, Problem


def decoded(codes, bits):
    """The levels of paths [steps, rows], as the format reads them."""
    spread = codes.T.repeat_interleave(4, 1)
    format = Trellis(rows=len(spread), columns=spread.shape[1], bits=bits, group_size=128)
    scales = torch.ones(len(spread), 1).half()
    return format.decode({"codes": pack_bits(spread, bits), "scales": scales})[:, ::4].T


def solved(problem, bits, group_size=1024):
    rows, columns = problem.weight.shape
    format = Trellis(rows=rows, columns=columns, bits=bits, group_size=group_size)
    return trellis(problem, format, Options()).decode()


@pytest.mark.parametrize("bits", LEVELS)
@pytest.mark.parametrize("steps", [1, 7, 32])
def test_the_native_search_is_the_reference(isa, bits, steps):
    targets, feedback = 25 * random_matrix(steps, 77), 0.1 * random_matrix(steps, steps, seed=1)
    given = targets, feedback, random_matrix(1, steps)[0].exp(), bits
    (codes, levels, losses), expected = best_paths(*given), reference_paths(*given)
    assert torch.equal(codes, expected[0])
    assert torch.equal(levels, decoded(codes, bits))
    torch.testing.assert_close(losses, expected[2], rtol=1e-4, atol=1e-3)


def test_without_feedback_no_path_is_better():
    targets = 30 * random_matrix(7, 5)
    every = torch.tensor(list(itertools.product(range(4), repeat=7)), dtype=torch.uint8).T
    least = (decoded(every, 2)[:, :, None] - targets[:, None]).square().sum(0).amin(0)
    torch.testing.assert_close(best_paths(targets, torch.eye(7), torch.ones(7), 2)[2], least)


@pytest.mark.parametrize(("bits", "scalar"), [(2, 9.30), (3, 14.62), (4, 20.22), (5, 26.02)])
def test_it_beats_the_best_scalar_quantizer_by_a_decibel(bits, scalar):
    matrix = random_matrix(128, 512)
    assert relative_error(solved(Problem(matrix), bits), matrix) < 10 ** (-(scalar + 1) / 20)


def test_feedback_lowers_the_weighted_error():
    x = random_matrix(600, 20) @ random_matrix(20, 200, seed=1) + random_matrix(600, 200, seed=2)
    problem = Problem(random_matrix(32, 200, seed=3), x.T @ x)
    blind = solved(Problem(problem.weight), 3)
    assert problem.error(solved(problem, 3)) < 0.25 * problem.error(blind)


@pytest.mark.parametrize("columns", [1, 3, 130, 257])
def test_zero_rows_and_groups_stay_zero_at_any_width(columns):
    matrix = random_matrix(3, columns)
    matrix[0], matrix[1, :128] = 0, 0
    found = solved(Problem(matrix), 4, group_size=128)
    assert not found[0].any()
    assert not found[1, :128].any()
    assert relative_error(found, matrix) < 0.2


def test_a_row_whose_weight_is_in_one_head_is_not_clipped():
    matrix = random_matrix(16, 960)
    matrix[0, 64:] *= 0.01
    assert relative_error(solved(Problem(matrix), 4)[0], matrix[0]) < 0.25
