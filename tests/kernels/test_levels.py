"""The native rounding of cached vectors, against the reference."""

import pytest
import torch
from weights import random_matrix

from compress.formats.bits import unpack_bits
from compress.kernels import levels as module
from compress.kernels.levels import round_to_levels


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
@pytest.mark.parametrize("width", [16, 80, 576])
def test_it_rounds_as_the_reference(isa, bits, width, monkeypatch):
    levels = torch.linspace(-2, 2, 2**bits).sinh()
    x = random_matrix(300, width) * torch.logspace(-3, 3, 300)[:, None]
    x[7] = 0
    packed, moments = round_to_levels(x, levels, 1.5)
    monkeypatch.setattr(module, "native", None)
    expected, expected_moments = round_to_levels(x, levels, 1.5)

    # A value within rounding of the edge between two levels may take either.
    agree = (unpack_bits(packed, bits, width) == unpack_bits(expected, bits, width)).all(1)
    assert agree.sum() >= 299
    torch.testing.assert_close(moments[agree], expected_moments[agree], rtol=1e-5, atol=0)


def test_what_is_not_finite_spoils_only_its_own_row(isa):
    x = random_matrix(3, 32)
    x[0, 5], x[1, 9] = torch.nan, torch.inf
    _, moments = round_to_levels(x, torch.tensor([-1.0, 1.0]), 1.0)
    assert moments.isfinite().all(1).tolist() == [False, False, True]
