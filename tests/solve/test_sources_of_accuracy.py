"""Each small source of accuracy, alone. A whole run's error is too noisy to show most of them."""

from dataclasses import replace

import pytest
import tiny
import torch
from weights import random_matrix

import compress
from compress.decompose.svd import low_rank
from compress.entropy.codec import coded_size
from compress.entropy.ecq import EcqOptions, ecq
from compress.formats import Dense, Integer, Transform
from compress.formats.k_quants import Q6K
from compress.prune.masks import wanda
from compress.prune.pattern import Pattern
from compress.solve import (
    Channels,
    InputProcessing,
    Layout,
    Problem,
    Profile,
    Statistics,
    pull,
    statistics,
)
from compress.solve.channels import balancing_scales, fitted_scales
from compress.solve.corrections import best_factors, plus_low_rank, plus_outliers
from compress.solve.fisher import FisherSums, OutputFisher
from compress.solve.masked import round_kept
from compress.solve.rows import gain_of_bands, solve_in_bands
from compress.solve.search import best_params, nearest
from compress.solve.sweep import sweep
from compress.text.samples import draw_samples

ROWS, COLUMNS = 128, 128
GRID = Integer(rows=ROWS, columns=COLUMNS, group_size=32, bits=3)
pytestmark = pytest.mark.usefixtures("exact_matmuls")


def inputs(tokens, seed=1):
    """Correlated channels of unequal sizes."""
    mixing = random_matrix(COLUMNS, COLUMNS, 2) * torch.logspace(0, -1, COLUMNS)[:, None]
    return random_matrix(tokens, COLUMNS, seed) @ mixing * (random_matrix(1, COLUMNS, 3) / 2).exp()


def posed(x):
    gathered = Statistics(COLUMNS, x.device)
    gathered.add(x)
    gathered.finish()
    return gathered.problem(random_matrix(ROWS, COLUMNS), 0)


@pytest.fixture(scope="module")
def problem():
    return posed(inputs(8192))


def test_the_most_important_group_goes_first_wherever_it_lies(problem):
    order = torch.arange(COLUMNS).view(-1, GRID.group_size).flip(0).flatten()
    moved = Problem(problem.weight[:, order], problem.hessian[order][:, order])
    assert torch.equal(sweep(moved, GRID).decode(), sweep(problem, GRID).decode()[:, order])


def test_scales_are_chosen_under_feedback(problem):
    error = problem.error(sweep(problem, GRID).decode())

    def chosen_beforehand(grid, group, importance, frame):
        return best_params(GRID, group, importance, frame)[:, None]

    hasty = type("Hasty", (Integer,), {"candidates": chosen_beforehand})(**GRID.model_dump())
    assert error < 0.97 * problem.error(sweep(problem, hasty).decode())


def test_the_search_weighs_columns_by_their_activations(problem):
    weighted, plain = (nearest(p, GRID).decode() for p in (problem, Problem(problem.weight)))
    assert problem.error(weighted) < 0.95 * problem.error(plain)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_extra_level_goes_to_the_side_of_the_peak(sign):
    weight = sign * torch.arange(-4.0, 4).repeat(ROWS, COLUMNS // 8)
    assert torch.equal(nearest(Problem(weight), GRID, scale_search=False).decode(), weight)


def test_damping_keeps_the_solver_from_trusting_chance_correlations(monkeypatch):
    def error():
        scarce = posed(random_matrix(COLUMNS, COLUMNS, 5))  # The true Hessian is the identity.
        return Problem(scarce.weight).error(sweep(scarce, GRID).decode())

    damped = error()
    monkeypatch.setattr(statistics, "PRIOR", 0)
    assert damped < 0.7 * error()


def test_a_wide_input_is_predicted_to_lose_no_more_than_a_narrow_one():
    def predicted(columns):
        gathered = Statistics(columns, torch.device("cpu"))
        gathered.add(torch.randn(256, columns, generator=torch.Generator().manual_seed(0)))
        gathered.finish_for_prediction()
        return float(
            gathered.problem(torch.ones(1, columns), 0).factor().diagonal().square().mean()
        )

    assert predicted(256) == pytest.approx(predicted(32), rel=0.2)


def test_a_huge_channel_does_not_damp_the_others(problem):
    x = inputs(8192)
    x[:, x.std(0).argmax()] *= 1000
    assert posed(x).importance().min() < 1.01 * problem.importance().min()


def test_a_rotation_spreads_activations_of_one_sign():
    ones = torch.ones(COLUMNS)
    layout = Layout(GRID, block=COLUMNS)
    processing = InputProcessing.of(layout, Channels(ones[None], ones, ones), ones)
    assert processing.transform.apply(ones[None]).abs().max() < 4


def test_corrections_are_fitted_to_the_error_that_is_left(problem):
    def solve(problem):
        return nearest(problem, GRID)

    def error(weight):
        return problem.error(weight.decode())

    left, right = best_factors(problem, 8)
    rest = replace(problem, weight=problem.weight - left @ right)
    assert error(plus_low_rank(problem, solve, 8)) < 0.95 * problem.error(
        solve(rest).decode() + left @ right
    )
    fitted = plus_outliers(problem, solve, 6)
    base, outliers = fitted.format.split(fitted.tensors)
    restored = torch.where(outliers.decode() != 0, problem.weight, base.decode())
    assert error(fitted) < 0.97 * problem.error(restored)


def test_kept_values_get_error_feedback(problem):
    pattern = Pattern(0.5, 4)
    mask, weight = wanda(problem, pattern)
    pruned = replace(problem, weight=weight * mask)
    format = pattern.format(GRID.model_copy(update={"columns": COLUMNS // 2}), COLUMNS)
    diagonal = replace(pruned, hessian=pruned.importance().diag())
    fed, plain = (pruned.error(round_kept(p, mask, format).decode()) for p in (pruned, diagonal))
    assert fed < 0.95 * plain


def test_factors_follow_the_importance_of_rows(problem):
    importance = random_matrix(1, ROWS, 6)[0].mul(2).exp()

    def loss(posed):
        found = low_rank(posed, 32, lambda p: Dense.holding(p.weight.contiguous())).decode()
        return importance @ ((found - problem.weight) @ problem.factor()).square().sum(1)

    assert loss(replace(problem, row_weights=importance)) < 0.5 * loss(problem)


def run_error(source, output, **step):
    recipe = {"steps": [step], "embedding_bits": 16}
    compress.run(source, output, recipe=recipe, **tiny.calibration())
    held_out = tiny.tokenizer()(tiny.texts(8, 64, seed=5), return_tensors="pt").input_ids
    found = tiny.logits(compress.load(output), held_out)
    return tiny.relative_error(found, tiny.logits(tiny.model(), held_out))


@torch.no_grad()
def test_a_run_gives_the_solver_what_the_residual_stream_lacks(source, out, monkeypatch):
    lacking = {}

    def add(self, x, input_error=None, output_error=None, real=Statistics.add):
        if output_error is not None:
            lacking.setdefault(self, []).append(output_error.clone())
        real(self, x, input_error, output_error)

    monkeypatch.setattr(Statistics, "add", add)
    recipe = {"steps": [{"channel_scaling": 0}], "embedding_bits": 16}
    compress.run(source, out, recipe=recipe, **tiny.calibration())
    samples = torch.stack(draw_samples(tiny.texts(), tiny.tokenizer(), 8, 128, 0))
    original, compressed = tiny.model(), compress.load(out)
    compressed.model.layers[1].mlp.down_proj = original.model.layers[1].mlp.down_proj
    streams = []
    for model in (original, compressed):
        model.model.norm = torch.nn.Identity()
        streams.append(model.model(samples).last_hidden_state.flatten(0, 1))
    *_, last = lacking.values()
    assert tiny.relative_error(torch.cat(last), streams[0] - streams[1]) < 0.05


def test_a_run_calibrates_on_the_quantized_activations(source, tmp_path, monkeypatch):
    error = run_error(source, tmp_path / "with", scheme="W4A4")
    monkeypatch.setattr(InputProcessing, "seen", lambda self, x: x)
    assert error < run_error(source, tmp_path / "without", scheme="W4A4")


def test_the_panels_of_a_sweep_change_nothing(problem, monkeypatch):
    whole = problem.error(sweep(problem, GRID).decode())
    monkeypatch.setattr(pull, "PANEL", 40)
    assert problem.error(sweep(problem, GRID).decode()) == pytest.approx(whole, rel=1e-3)


def test_later_rows_make_up_for_earlier_ones_by_as_much_as_is_predicted(problem):
    gradients = inputs(4096, seed=7)
    fisher = gradients.T @ gradients

    def loss(weight):
        error = weight.decode() - problem.weight
        return float((fisher @ error * (error @ problem.hessian)).sum())

    def solve(part):
        return sweep(part, GRID.with_rows(len(part.weight)))

    gain = loss(solve_in_bands(problem, fisher, 4096, solve)) / loss(solve(problem))
    assert gain < 0.8
    assert gain == pytest.approx(gain_of_bands(problem.weight, fisher, 4096), abs=0.15)


def test_a_coded_grid_feeds_back_between_its_rows_at_the_same_size(problem):
    gradients = inputs(4096, seed=7)
    fisher = OutputFisher(gradients.square().mean(0), gradients.T @ gradients, torch.empty(0), 4096)
    problem = replace(problem, row_weights=fisher.rows)
    plain, banded = (
        ecq(replace(problem, fisher=each), GRID, EcqOptions(bits=5)) for each in (None, fisher)
    )

    def loss(weight):
        error = weight.decode() - problem.weight
        return float((fisher.matrix @ error * (error @ problem.hessian)).sum())

    assert coded_size(banded) == pytest.approx(coded_size(plain), rel=0.01)
    assert loss(banded) < 0.8 * loss(plain)


def test_rows_trust_their_chance_correlations_less_with_few_tokens(problem):
    gradients = torch.randn(COLUMNS, COLUMNS, generator=torch.Generator().manual_seed(0))

    def loss(tokens):
        def solve(part):
            return sweep(part, GRID.with_rows(len(part.weight)))

        return problem.error(
            solve_in_bands(problem, gradients.T @ gradients, tokens, solve).decode()
        )

    assert loss(COLUMNS) < 0.9 * loss(10**9)


def test_a_problem_is_factored_once_for_all_its_rows(problem):
    first, second = (problem.with_weight(rows) for rows in problem.weight.chunk(2))
    order = torch.arange(COLUMNS).flip(0)
    assert first.factor(order) is second.factor(order.clone())
    assert first.factor() is not second.factor(order)
    assert not replace(first, hessian=2 * first.hessian).factor(order).equal(first.factor(order))


def test_fitted_scales_beat_every_fixed_strength():
    x = inputs(8192) + 30 * (torch.arange(COLUMNS) % 16 == 0)  # Large, and yet easy to predict.
    weight = random_matrix(ROWS, COLUMNS) * (random_matrix(1, COLUMNS, 5) / 2).exp()
    problem, profile = posed(x).with_weight(weight), Profile(COLUMNS, x.device, with_moments=True)
    profile.add(x)
    channels = profile.channels(weight)

    def error(scales):
        scaled = problem.transformed(Transform(scales))
        return scaled.error(sweep(scaled, GRID).decode())

    fixed = min(error(balancing_scales(channels, strength)) for strength in (0, 0.25, 0.5))
    assert error(fitted_scales(channels, GRID.group_size)) < 0.9 * fixed


def test_a_k_types_scales_spare_the_inputs_that_llama_cpp_rounds():
    x = random_matrix(4096, 256)
    x[:, 7:9] += 100 * random_matrix(4096, 1, 3)  # Each predicts the other, so both seem cheap.
    weight, profile = random_matrix(ROWS, 256, 2), Profile(256, x.device, with_moments=True)
    profile.add(x)

    def error(noise):
        scales = fitted_scales(profile.channels(weight), 32, noise)
        scaled = x * scales
        steps = scaled.abs().amax(1, keepdim=True) / 127
        return (((scaled / steps).round() * steps - scaled) @ (weight / scales).T).square().mean()

    assert error(Q6K(rows=ROWS, columns=256).input_noise) < 0.5 * error(0)


def test_a_sink_is_found_by_its_gradient_and_spared_the_errors():
    x, gradients = inputs(4096), random_matrix(4096, ROWS, 4)
    x[::512], gradients[::512] = random_matrix(1, COLUMNS, 5), 100 * gradients[::512]
    sums = FisherSums((ROWS, COLUMNS), 4, False, x.device)
    for batch, given in enumerate(zip(x.chunk(4), gradients.chunk(4), strict=True)):
        sums.add(batch, *given)
    fisher = sums.finish(len(x))
    assert len(fisher.sinks) == 8
    assert 0.95 < fisher.rows.mean() / gradients[1:512].square().mean() < 1.05

    def loss(sinks):
        gathered = Statistics(COLUMNS, x.device)
        gathered.add(x)
        gathered.emphasise(sinks)
        gathered.finish()
        problem = gathered.problem(random_matrix(ROWS, COLUMNS), 0)
        errors = x @ (sweep(problem, GRID).decode() - problem.weight).T
        return (errors * gradients).square().sum()

    assert loss(fisher.sinks) < 0.5 * loss(fisher.sinks[:0])
