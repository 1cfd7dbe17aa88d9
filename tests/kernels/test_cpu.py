import copy
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tiny import relative_error
from weights import (
    ALL_FORMATS,
    K_SCHEMES,
    SHAPED,
    WEIGHT_ONLY,
    random_matrix,
    rounded,
    same_tensors,
    shaped,
)

from compress.formats import Lossless, Transformed, Weight
from compress.kernels import Kernel, cpu, prepare
from compress.kernels.moments import add_moments
from compress.models.modules.packed import PackedLinear

CPU = torch.device("cpu")


@pytest.mark.parametrize("scheme", ALL_FORMATS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=8)
@given(
    rows=st.sampled_from([65, 1, 15, 64, 130]),
    columns=st.sampled_from([172, 1, 17, 64, 576]),
    group_size=st.sampled_from([None, 16, 48, 256, -1]),
    tokens=st.sampled_from([7, 1, 2, 5, 97, 600]),
)
def test_products_match_the_reference(isa, scheme, rows, columns, group_size, tokens):
    weight = rounded(scheme, random_matrix(rows, columns), group_size)
    kernel, x = prepare(weight, CPU), random_matrix(tokens, columns, seed=1)
    assert kernel.name == isa
    found, expected, decoded = kernel.multiply(x), weight.reference(x), weight.decode()
    if "inputs" in weight.format.label:
        # Both round alike, except where a transform leaves a value on the edge between two levels.
        wrong = ((found - expected).abs() > 1e-3).any(1)
        assert wrong.sum() <= (tokens // 50 if isinstance(weight.format, Transformed) else 0)
    else:  # Each activation is off by at most half a step of 8 bits.
        seen, met = x, decoded
        if isinstance(weight.format, Transformed):
            transform = weight.format.transform(weight.tensors)
            seen, met = transform.apply(x), transform.dual.apply(decoded)
        bound = seen.abs().amax(1, keepdim=True) / 254 * met.abs().sum(1) + 1e-4
        if "tables" in weight.tensors:  # And so is each entry of a codebook.
            bound += seen.abs().sum(1, keepdim=True) * weight.tensors["tables"].abs().amax(1) / 254
        assert ((found - expected).abs() <= bound).all()
    assert same_tensors(kernel.stored(), weight)
    torch.testing.assert_close(kernel.lookup(torch.tensor([rows - 1, 0])), decoded[[-1, 0]])


@pytest.mark.parametrize("scheme", ALL_FORMATS)
def test_strided_batched_and_empty_inputs(scheme):
    weight = rounded(scheme, random_matrix(8, 64))
    layer = PackedLinear(weight.format, torch.float32).hold(weight, CPU)
    x = random_matrix(128, 6).T.view(2, 3, 128)[..., ::2]
    assert torch.equal(layer(x), layer(x.reshape(6, 64).contiguous()).view(2, 3, 8))
    assert layer(x[:0]).shape == (0, 3, 8)


@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
@pytest.mark.parametrize("outlier", [1, 30, 200])
def test_rounded_activations_add_little_to_the_weights_own_error(isa, scheme, outlier):
    matrix, x = random_matrix(128, 512), random_matrix(16, 512, seed=1)
    x[:, 100] *= outlier
    matrix[:, 100] = 0  # So that the weights' error takes nothing from the huge channel.
    weight = rounded(scheme, matrix)
    added = (prepare(weight, CPU).multiply(x) - weight.reference(x)).square().sum()
    own = (weight.reference(x) - x @ matrix.T).square().sum()
    assert added < 0.05 * own


@pytest.mark.parametrize(
    "scheme",
    ["W3A16", "W4A16_ASYM", "W8A16", "W8A8", "NF4", "everything", "W4A16", "CODEBOOK3", *K_SCHEMES],
)
def test_a_token_does_not_depend_on_its_batch_or_the_threads(isa, scheme):
    kernel, x = prepare(rounded(scheme, random_matrix(200, 256)), CPU), random_matrix(13, 256)
    x[::3, 5] = 400
    together, threads = kernel.multiply(x), torch.get_num_threads()
    torch.set_num_threads(3)
    alone = torch.cat([kernel.multiply(token[None]) for token in x])
    torch.set_num_threads(threads)
    assert torch.equal(alone, together)


@pytest.mark.parametrize("scheme", ALL_FORMATS)
def test_zero_tiny_huge_and_nan_activations(isa, scheme):
    matrix, x = random_matrix(8, 128), random_matrix(5, 128)
    matrix[0] = 0
    x[0], x[1], x[2], x[3, 9] = 0, 1e-42, x[2] * 1e20, torch.nan
    weight = rounded(scheme, matrix)
    y = prepare(weight, CPU).multiply(x)
    assert not y[0].any()
    assert y[1].abs().max() < 1e-30
    assert not y[[2, 4], 0].any()
    assert relative_error(y[[2, 4]], weight.reference(x[[2, 4]])) < 0.02
    assert y[3].isnan().all()


@pytest.mark.parametrize("scheme", K_SCHEMES)
@pytest.mark.parametrize("tokens", [1, 7, 13])
def test_k_quants_match_the_reference_on_whole_blocks(isa, scheme, tokens):
    weight = rounded(scheme, random_matrix(70, 768))
    kernel = prepare(weight, CPU)
    # Rounding leaves these inputs as they are, so only FP32's own error is left.
    x = (40 * random_matrix(tokens, 768, seed=1)).round().clamp(-127, 127)
    x[:, ::256] = 127
    assert relative_error(kernel.multiply(x), weight.reference(x)) < 1e-6
    torch.testing.assert_close(kernel.lookup(torch.tensor([69, 0])), weight.decode()[[69, 0]])
    assert same_tensors(kernel.stored(), weight)


@pytest.mark.parametrize("name", SHAPED)
@pytest.mark.parametrize("shape", [(70, 192), (37, 24), (12, 173)])
def test_shaped_products_match_the_reference(isa, name, shape):
    weight = shaped(name, random_matrix(*shape))
    kernel = prepare(weight, CPU)
    assert kernel.name == isa
    for tokens in (1, 3, 50):
        x = random_matrix(tokens, shape[1], seed=1)
        rounds = (
            cpu.path_of(weight.format) == "integers" or "svd W4" in name
        )  # Integer kernels round their inputs.
        assert relative_error(kernel.multiply(x), weight.reference(x)) < (0.03 if rounds else 1e-5)
    assert same_tensors(kernel.stored(), weight)
    assert relative_error(kernel.lookup(torch.arange(shape[0])), weight.decode()) < 1e-5
    y = random_matrix(2, shape[0])
    assert relative_error(kernel.multiply_transposed(y), y @ weight.decode()) < 1e-5


@pytest.mark.parametrize(("outlier", "rounds"), [(1, True), (100, False)])
def test_a_codebook_runs_as_integers_unless_bytes_are_too_coarse_for_it(isa, outlier, rounds):
    matrix, x = random_matrix(70, 512), random_matrix(3, 512, seed=1)
    matrix[:, 7] *= outlier
    weight = rounded("CODEBOOK4", matrix)
    kernel = prepare(weight, CPU)
    assert isinstance(kernel, cpu.IntegerKernel) == rounds
    assert relative_error(kernel.multiply(x), weight.reference(x)) < (0.015 if rounds else 1e-6)


def test_a_lossless_kernel_holds_every_pattern_exactly(isa):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16).view(256, 256)
    kernel = prepare(Weight(Lossless(rows=256, columns=256), {"values": values}), CPU)
    assert kernel.stored().tensors["values"].view(torch.int16).equal(values.view(torch.int16))
    assert kernel.lookup(torch.arange(256)).nan_to_num().equal(values.float().nan_to_num())


@pytest.mark.parametrize(
    "scheme",
    [*(f"W{bits}A16" for bits in range(2, 9)), "W4A16_ASYM", "W8A16_ASYM", "MXFP4A16", *K_SCHEMES],
)
def test_the_largest_codes_do_not_saturate(isa, scheme):
    weight = rounded(scheme, random_matrix(256, 256))
    codes = torch.arange(256, dtype=torch.uint8)[:, None].expand_as(weight.tensors["codes"])
    weight = Weight(weight.format, weight.tensors | {"codes": codes.contiguous()})
    kernel, x = prepare(weight, CPU), torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    for tokens in (x[:1], x[1:], x):
        assert relative_error(kernel.multiply(tokens), weight.reference(tokens)) < 1e-5


def test_bad_shapes_and_indices_are_refused():
    kernel = prepare(rounded("W4A16", random_matrix(8, 64)), CPU)
    with pytest.raises(ValueError, match="width"):
        kernel.multiply(torch.zeros(1, 63))
    for index in (-1, 8):
        with pytest.raises(IndexError):
            kernel.lookup(torch.tensor([index]))


def test_threads_and_copies_get_the_same_result():
    kernel, x = prepare(rounded("W4A16", random_matrix(512, 256)), CPU), random_matrix(40, 256)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(kernel.multiply, [x] * 16))
    assert all(torch.equal(result, copy.deepcopy(kernel).multiply(x)) for result in results)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_kernels_survive_a_fork():
    kernel, x = prepare(rounded("W4A16", random_matrix(512, 64)), CPU), random_matrix(9, 64)
    expected = kernel.multiply(x).numpy().tobytes()
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit(kernel.multiply(x).numpy().tobytes() != expected)
    assert os.waitpid(child, 0)[1] == 0


def test_without_the_extension_the_reference_runs_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "native", None)
    cpu._say_that_kernels_are_missing.cache_clear()
    weight, x = rounded("W4A16", random_matrix(8, 64)), random_matrix(3, 64)
    kernels = [prepare(weight, CPU) for _ in range(2)]
    assert type(kernels[0]) is Kernel
    assert torch.equal(kernels[0].multiply(x), weight.reference(x))
    assert caplog.text.count("were not built") == 1


@pytest.mark.parametrize(("tokens", "m", "n"), [(1, 3, 5), (300, 172, 64), (1024, 64, 200)])
def test_moments(isa, tokens, m, n):
    a, b = random_matrix(tokens, m) * torch.logspace(-3, 3, m), random_matrix(tokens, n, seed=1)
    cross, own = torch.ones(m, n), torch.zeros(m, m)
    add_moments(cross, a, b)
    add_moments(own, a)
    norms = a.norm(dim=0)[:, None]
    assert ((cross - 1 - a.T @ b).abs() <= 0.005 * norms * b.norm(dim=0) + 1e-6).all()
    assert ((own - a.T @ a).triu().abs() <= 0.005 * norms * norms.T).all()


def test_a_ring_is_rebuilt_for_long_prompts_only():
    weight = shaped("ring", random_matrix(64, 128))
    x = random_matrix(2048, 128, seed=1)
    assert [weight.format.is_rebuilt_for(tokens) for tokens in (0, 1, 2048)] == [False, False, True]
    assert relative_error(prepare(weight, CPU).multiply(x), weight.reference(x)) < 1e-5
