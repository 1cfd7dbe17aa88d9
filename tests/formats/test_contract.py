"""What every format promises."""

import re
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from tiny import relative_error
from weights import ALL_FORMATS, K_SCHEMES, SHAPED, random_matrix, rounded, same_tensors, shaped

from compress import CompressError
from compress.formats import FORMATS, AnyFormat, Node, Rf8, Weight
from compress.formats.bits import pack_bits, unpack_bits
from compress.solve import Problem
from compress.solve.search import nearest
from compress.solve.sweep import sweep

every_scheme = pytest.mark.parametrize("scheme", ALL_FORMATS)


@given(bits=st.integers(1, 8), count=st.integers(1, 70), seed=st.integers(0, 99))
def test_codes_are_a_dense_little_endian_stream(bits, count, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << bits, (3, count), generator=generator, dtype=torch.uint8)
    packed = pack_bits(codes, bits)
    number = sum(code << bits * index for index, code in enumerate(codes[1].tolist()))
    assert bytes(packed[1].tolist()) == number.to_bytes(-(-count * bits // 8), "little")
    assert torch.equal(unpack_bits(packed, bits, count), codes)


@every_scheme
@settings(max_examples=8)
@given(rows=st.integers(1, 70), columns=st.integers(1, 300))
def test_a_weight_is_what_its_format_declares(scheme, rows, columns):
    weight = rounded(scheme, random_matrix(rows, columns))
    weight.check("weight")
    assert sum(tensor.nbytes for tensor in weight.tensors.values()) == weight.format.nbytes
    assert weight.decode().shape == (rows, columns)
    assert TypeAdapter(AnyFormat).validate_python(weight.format.to_dict()) == weight.format


@every_scheme
def test_the_error_is_what_the_width_allows(scheme):
    matrix = random_matrix(64, 256)
    weight = rounded(scheme, matrix)
    format = weight.format
    decibels = 10 * (matrix.square().sum() / (matrix - weight.decode()).square().sum()).log10()
    while isinstance(format, Node):
        format = next(iter(format.parts.values()))
    # A float spends bits on range, so its error follows the mantissa.
    floors = {"float8": 30, "nvfp4": 20, "mxfp4": 18, "nf4": 19, "nested_integer": 19, "ternary": 6}
    floors |= {"iq4_nl": 21, "iq4_xs": 21, "q2_k": 11, "q3_k": 16, "iq3_s": 16, "rf8": 20}
    assert decibels > (floors.get(format.kind) or 5.5 * format.bits - 3)


@every_scheme
def test_zeros_stay_exact_and_subnormals_finite(scheme):
    matrix = random_matrix(4, 128)
    matrix[0], matrix[1], matrix[2, ::2] = 0, 1e-42, 0
    weight = rounded(scheme, matrix)
    decoded = weight.decode()
    assert not decoded[0].any()
    # A rotation mixes a row's columns, and so does a low-rank term.
    # GGUF's IQ4_NL and sign planes have no level at zero.
    label = weight.format.label
    assert not decoded[2, ::2].any() or re.search("rotated|rank|iq4_nl|planes", label)
    assert decoded[1].abs().max() < 1e-7


@every_scheme
def test_rows_can_be_taken_and_stacked(scheme):
    weight = rounded(scheme, random_matrix(10, 172))
    torch.testing.assert_close(weight.take(torch.tensor([7, 2])).decode(), weight.decode()[[7, 2]])
    stacked = Weight.stack([weight.take(slice(0, 3)), weight.take(slice(3, 10))])
    assert torch.equal(stacked.decode(), weight.decode())
    assert same_tensors(stacked, weight) == weight.format.splits_anywhere


@pytest.mark.parametrize("scheme", K_SCHEMES)
def test_k_quants_keep_the_contract_on_whole_blocks(scheme):
    matrix = random_matrix(5, 512)
    matrix[0], matrix[1], matrix[2, :32] = 0, 1e-42, 0
    weight = rounded(scheme, matrix)
    weight.check("weight")
    decoded = weight.decode()
    assert weight.format.kind == scheme.lower()
    assert not decoded[0].any()
    # IQ3_S has neither a level nor a scale of zero.
    assert decoded[2, :32].abs().max() <= (scheme == "IQ3_S") * decoded[2].abs().max() / 200
    assert decoded[1].abs().max() < 1e-7
    assert same_tensors(Weight.stack([weight.take(slice(2)), weight.take(slice(2, 5))]), weight)


@pytest.mark.parametrize("scheme", K_SCHEMES)
def test_k_quants_gain_by_their_search_and_by_feedback(scheme):
    inputs = random_matrix(512, 256, seed=1) + random_matrix(512, 1, seed=2)
    problem = Problem(random_matrix(16, 256), inputs.T @ inputs / 512)
    grid = rounded(scheme, problem.weight).format
    solvers = sweep, partial(sweep, scale_search=False), partial(nearest, scale_search=False)
    best, middle, worst = (problem.error(solve(problem, grid).decode()) for solve in solvers)
    # IQ3_S's codebook already suits a group's shape, which leaves less to its scale.
    assert best < (0.95 if scheme == "IQ3_S" else 0.9) * middle
    assert middle < worst


def test_iq3_s_loses_less_than_q3_k_in_the_same_bytes():
    inputs = random_matrix(512, 256, seed=1) + random_matrix(512, 1, seed=2)
    problem = Problem(random_matrix(64, 256), inputs.T @ inputs / 512)
    quads, plain = (sweep(problem, rounded(s, problem.weight).format) for s in ("IQ3_S", "Q3_K"))
    assert quads.format.nbytes == plain.format.nbytes
    assert problem.error(quads.decode()) < 0.9 * problem.error(plain.decode())


@pytest.mark.parametrize("name", SHAPED)
@pytest.mark.parametrize("shape", [(64, 128), (37, 24), (12, 173)])
def test_a_shaped_weight_is_what_its_format_declares(name, shape):
    weight, x = shaped(name, random_matrix(*shape)), random_matrix(3, shape[1], seed=1)
    weight.check("weight")
    assert sum(tensor.nbytes for tensor in weight.tensors.values()) == weight.format.nbytes
    assert TypeAdapter(AnyFormat).validate_python(weight.format.to_dict()) == weight.format
    assert relative_error(weight.reference(x), x @ weight.decode().T) < (
        0.03 if "A8" in name else 1e-5
    )
    torch.testing.assert_close(weight.take(torch.tensor([7, 2])).decode(), weight.decode()[[7, 2]])


@pytest.mark.parametrize(
    ("name", "tensor"), [("2:4", "mask"), ("svd", "order"), ("coded", "extra_places")]
)
def test_damaged_positions_are_refused(name, tensor):
    weight = shaped(name, random_matrix(64, 128))
    damaged = weight.tensors | {tensor: torch.full_like(weight.tensors[tensor], 7)}
    with pytest.raises(CompressError, match="layer is no valid"):
        Weight(weight.format, damaged).check("layer")


def test_every_registered_format_is_under_contract():
    def kinds(format):
        parts = format.parts.values() if isinstance(format, Node) else ()
        return {format.kind}.union(*map(kinds, parts))

    formats = [rounded(name, random_matrix(16, 256)).format for name in ALL_FORMATS]
    others = {name: shaped(name, random_matrix(64, 128)) for name in SHAPED}
    others["in memory"] = others["lossless"].format.recoded(others["lossless"].tensors)
    formats += [weight.format for weight in others.values()]
    assert set().union(*map(kinds, formats)) == set(FORMATS)


@pytest.mark.parametrize("bits", range(2, 9))
def test_a_code_takes_its_bits_and_no_more(bits):
    assert rounded(f"W{bits}A16", random_matrix(4, 256)).tensors["codes"].nbytes == 128 * bits


def test_an_asymmetric_group_of_positive_values_round_trips():
    matrix = 0.25 * (1 + torch.arange(64.0) % 15)[None]
    assert torch.equal(rounded("W4A16_ASYM", matrix).decode(), matrix)


def test_every_rf8_code_round_trips_and_has_two_set_bits():
    grid, codes = Rf8(rows=256, columns=1, group_size=1), torch.arange(256.0)
    scale = torch.full((1, 256), 2.0**35)
    levels = grid.levels(codes, scale)
    assert grid.encode(levels, scale).equal(codes)
    assert [int(level).bit_count() for level in levels[:128]] == [0] + 127 * [2]


def test_sign_planes_are_fitted_to_uneven_levels():
    signs = random_matrix(2 * 8, 64).sign().view(2, 8, 64)
    matrix = signs[0] + 0.25 * signs[1]
    torch.testing.assert_close(rounded("BCQ2", matrix).decode(), matrix)
    assert relative_error(rounded("W2A16_ASYM", matrix).decode(), matrix) > 0.1


@pytest.mark.parametrize(
    "damage", [lambda s: s.float(), lambda s: s[:-1], lambda s: torch.full_like(s, torch.inf)]
)
def test_wrong_tensors_are_refused(damage):
    weight = rounded("W4A16", random_matrix(8, 64))
    with pytest.raises(CompressError, match="layer is no valid"):
        Weight(weight.format, weight.tensors | {"scales": damage(weight.tensors["scales"])}).check(
            "layer"
        )
