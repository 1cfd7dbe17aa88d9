import pytest
import tiny
import torch
from torch.nn.functional import linear, scaled_dot_product_attention
from weights import random_matrix

from compress.kernels import linalg, precision


@pytest.fixture(params=[False, True], autouse=True)
def _in_panels(request, monkeypatch):
    monkeypatch.setattr(linalg, "_prefers_onednn", lambda tensor: request.param)
    monkeypatch.setattr(linalg, "PANEL", 32)
    monkeypatch.setattr(linalg, "SMALLEST_PRODUCT", 1 << 60)


@pytest.mark.parametrize("size", [1, 32, 100])
def test_factoring_and_dividing_agree_with_lapack(size):
    x, rows = random_matrix(300, size).double(), random_matrix(50, size, 1)
    lower = (x.T @ x).float()
    assert linalg.cholesky_in_place(lower)
    assert tiny.relative_error(lower, torch.linalg.cholesky(x.T @ x)) < 1e-5
    found = linalg.divide_by_factored(rows, lower)
    assert tiny.relative_error(found, rows.double() @ (x.T @ x).inverse()) < 1e-5


def test_a_matrix_that_is_not_positive_has_no_factor():
    matrix = torch.eye(100)
    matrix[70, 70] = -1
    assert not linalg.cholesky_in_place(matrix)


@pytest.mark.parametrize(
    "settings",
    [
        {"is_causal": True},
        {"is_causal": True, "scale": 0.7},
        {"is_causal": False},
        {"attn_mask": torch.ones(150, 150, dtype=torch.bool).triu()},
    ],
)
def test_calibrations_attention_and_its_gradients_are_torchs(settings, monkeypatch):
    monkeypatch.setattr(precision, "BAND_DTYPE", torch.float32)

    def results():
        q, k, v = (
            random_matrix(2 * heads * 150, 16, seed).view(2, heads, 150, 16).requires_grad_()
            for seed, heads in enumerate((4, 2, 2))
        )
        with torch.enable_grad():
            output = scaled_dot_product_attention(q, k, v, enable_gqa=True, **settings)
            return output, *torch.autograd.grad(output, (q, k, v), output.detach())

    with precision._FastProducts(with_linear=True):
        found = results()
    assert max(map(tiny.relative_error, found, results())) < 1e-4


def test_attention_in_bf16_is_not_hurt_by_what_all_keys_share():
    q, k, v = (random_matrix(300, 16, seed).view(1, 2, 150, 16) for seed in range(3))
    k = k + 50 * k.std()
    with precision.bf16_attention(torch.device("cpu"), enabled=True):
        found = scaled_dot_product_attention(q, k, v, is_causal=True)
    expected = scaled_dot_product_attention(q, k, v, is_causal=True)
    assert 1e-4 < tiny.relative_error(found, expected) < 1e-2


def test_calibrations_linear_layers_round_to_bf16_unless_they_may_be_routers():
    x, weight, bias = random_matrix(8, 64), random_matrix(600, 64, 1), random_matrix(1, 600, 2)[0]
    with precision._FastProducts(with_linear=True):
        found, scores = linear(x, weight, bias), linear(x, weight[:32])
    assert scores.equal(linear(x, weight[:32]))
    assert found.dtype == torch.float32
    assert 1e-4 < tiny.relative_error(found, linear(x, weight, bias)) < 1e-2
