"""The methods that change how the whole model is trained."""

import pytest
import tiny
import torch
from scipy.stats import gennorm
from weights import random_matrix, rounded

import compress
from compress.entropy.priors import shape_of
from compress.recover.regimes.freezing import Freezing
from compress.recover.regimes.late_rounding import LateRounding
from compress.recover.student import Trainable
from compress.recover.tunable import Tunable

TEXT = {"calib": tiny.texts(32), "samples": 32, "seq_len": 128}


def recovered(source, out, entropy=False, **settings):
    steps = [{"scheme": "W3A16", "method": "rtn"}, {"kind": "recover", "blocks": False, **settings}]
    return compress.run(source, out, recipe={"steps": steps, "entropy": entropy}, **TEXT).report


def trainable(count):
    weight = rounded("W3A16", random_matrix(16, 64))
    return Trainable({n: Tunable(weight, None, True, False, False) for n in range(count)}, {})


def test_a_frozen_matrix_keeps_nothing_and_passes_the_same_gradient():
    matrices, freezing = trainable(2), Freezing(0.5)
    freezing.start(matrices)
    freezing.before_step(0, 0.0)
    found = []
    for matrix in matrices.weights.values():
        x, saved = random_matrix(3, 64).requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, to=saved: to.append(t) or t, lambda t: t
        ):
            matrix(x).sum().backward()
        found.append((len(saved), x.grad))
    assert min(found[0][0], found[1][0]) == 0 < max(found[0][0], found[1][0])
    torch.testing.assert_close(found[0][1], found[1][1])


def test_every_matrix_gets_a_turn_and_then_the_one_that_changes_most_goes_on():
    matrices, freezing, turns = trainable(4), Freezing(0.75), []
    freezing.start(matrices)
    for step in range(6):
        freezing.before_step(step, 0.0)
        (turn,) = (
            n for n, m in matrices.weights.items() if m.offsets["scales"].change.requires_grad
        )
        matrices.weights[turn].offsets["scales"].change.data += 5 if turn == 2 else 1
        freezing.after_step()
        turns.append(turn)
    assert (sorted(turns[:4]), turns[4:]) == ([0, 1, 2, 3], [2, 2])


def test_freezing_nothing_is_plain_recovery_and_freezing_most_still_helps(source, tmp_path):
    plain, none, most = (
        recovered(source, tmp_path / str(frozen), epochs=2, frozen=frozen).recovery
        for frozen in (0, 0.001, 0.7)
    )
    assert none.kl == plain.kl
    assert plain.kl != most.kl < 0.98 * most.kl_before


def test_codes_are_rounded_once_the_rate_falls_and_always_in_a_check():
    matrices, regime, x = trainable(1), LateRounding(0.6), random_matrix(3, 64)
    matrix, start = matrices.weights[0], matrices.weights[0](x)
    matrix.offsets["codes"].change.data += 0.01  # Three tenths of a code.
    regime.start(matrices)
    regime.before_step(0, 0.5)
    assert tiny.relative_error(matrix(x).detach(), start.detach()) > 0.05
    with torch.no_grad():
        torch.testing.assert_close(matrix(x), start)
    regime.before_step(1, 0.6)
    torch.testing.assert_close(matrix(x), start)


def test_late_rounding_runs_from_a_recipe(source, tmp_path):
    late, plain = (
        recovered(source, tmp_path / str(part), epochs=2, qat=True, unrounded=part).recovery
        for part in (0.3, 0)
    )
    assert plain.kl != late.kl < late.kl_before


def test_noise_changes_next_to_no_code_however_long_the_training():
    matrix, steps = trainable(1).weights[0], 400
    before = matrix.stored()["codes"]
    matrix.pace_codes(steps)
    optimizer = torch.optim.Adam(matrix.parameters(), 1e-3, betas=(0.9, 0.95))
    for _ in range(steps):
        optimizer.zero_grad()
        (matrix(torch.randn(8, 64)) * torch.randn(8, 16)).sum().backward()
        optimizer.step()
    assert (matrix.stored()["codes"] != before).float().mean() < 0.01


def test_a_rate_penalty_shrinks_the_coded_model(source, tmp_path):
    options = {"entropy": True, "epochs": 3, "qat": True, "learning_rate": 0.01}
    plain, penalised = (
        recovered(source, tmp_path / str(worth), rate_penalty=worth, **options) for worth in (0, 2)
    )
    assert penalised.weight_bytes < 0.97 * plain.weight_bytes


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"unrounded": 0.5}, "add qat"), ({"rate_penalty": 1, "qat": True}, "add --entropy")],
)
def test_a_regime_without_its_means_is_refused(source, out, settings, reason):
    with pytest.raises(compress.CompressError, match=reason):
        recovered(source, out, **settings)


@pytest.mark.parametrize("nu", [0.7, 1, 2, 3])
def test_a_priors_shape_is_recovered_from_samples(nu):
    samples = torch.from_numpy(gennorm.rvs(nu, scale=0.02, size=200_000, random_state=0))
    assert shape_of(samples) == pytest.approx(nu, rel=0.03)


def test_inspect_gives_each_matrixs_shape(cli, checkpoint):
    priors = compress.inspect(checkpoint, priors=True).priors
    assert priors["model.layers.0.mlp.down_proj"] == pytest.approx(2, abs=0.5)
    assert "Laplacian" in cli("inspect", checkpoint, "--priors")[1]
