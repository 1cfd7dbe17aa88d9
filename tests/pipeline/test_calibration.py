"""What a run measures for its solvers, and the passes that it saves on the way."""

import pytest
import tiny
import torch
from transformers.models.llama import modeling_llama

import compress
from compress.entropy import ecq
from compress.pipeline.layerwise import fishers, solve
from compress.pipeline.layerwise.statistics import BlockCalibration
from compress.solve import Statistics, fisher
from compress.text.samples import draw_samples


def banded_shapes(source, out, monkeypatch, **step):
    """The shape and G of each matrix that is solved in bands."""
    real, found = solve.solve_in_bands, []

    def noting(problem, fisher, **others):
        found.append((tuple(problem.weight.shape), fisher))
        return real(problem, fisher, **others)

    monkeypatch.setattr(solve, "solve_in_bands", noting)
    compress.run(source, out, recipe={"steps": [step]}, **tiny.calibration())
    return found


def test_the_fisher_information_is_that_of_a_whole_backward_pass(source, out, monkeypatch):
    real, seeds, outputs = fishers._last_gradients, [], []

    def noting(trace):
        seeds.extend(real(trace))
        return list(seeds)

    monkeypatch.setattr(fishers, "_last_gradients", noting)
    (_, found), *_ = banded_shapes(source, out, monkeypatch)
    model = tiny.model().model
    model.norm = torch.nn.Identity()
    model.layers[0].self_attn.q_proj.register_forward_hook(lambda *call: outputs.append(call[2]))
    with torch.enable_grad():
        hidden = model(torch.stack(draw_samples(tiny.texts(), tiny.tokenizer(), 8, 128, 0)))[0]
        (gradient,) = torch.autograd.grad(hidden, outputs, torch.cat(seeds))
    # A first token attends only to itself, so its query's gradient is all noise.
    directions = torch.nn.functional.normalize(gradient[:, 1:].flatten(0, 1))
    expected = directions.T @ directions
    assert tiny.relative_error(found / found.trace(), expected / expected.trace()) < 0.05


def test_a_coded_grid_is_given_the_fisher_information(source, out, monkeypatch):
    real, shapes = ecq.Bands, []
    monkeypatch.setattr(ecq, "Bands", lambda w, *rest: shapes.append(w.shape) or real(w, *rest))
    step = {"method": "ecq", "targets": ["q_proj", "up_proj"]}
    compress.run(source, out, recipe={"steps": [step]}, entropy=True, **tiny.calibration())
    assert shapes == [layer.self_attn.q_proj.weight.shape for layer in tiny.model().model.layers]


@pytest.mark.parametrize(
    ("family", "step", "count"),
    [
        ("llama", {"targets": ["q_proj", "v_proj", "up_proj", "down_proj"]}, 4),
        ("llama", {"targets": "down_proj", "method": "trellis"}, 2),
        ("llama", {"weigh_outputs": False}, 0),
        ("llama", {"scheme": "NVFP4A16"}, 0),
        ("mixtral", {"targets": "experts"}, 8),
    ],
)
def test_which_matrices_get_feedback_between_rows(family, step, count, tmp_path, out, monkeypatch):
    source = tiny.save(tmp_path / "source", tiny.model(family))
    assert len(banded_shapes(source, out, monkeypatch, **step)) == count


def test_projections_of_one_input_share_scales_though_their_schemes_differ(source, out):
    steps = [{"scheme": "W8A16"}, {"scheme": "W8A16_ASYM", "targets": "v_proj"}]
    compress.run(source, out, recipe={"steps": steps}, **tiny.calibration())
    found, original = compress.load(out), tiny.model()
    norms = (each.model.layers[0].input_layernorm.weight for each in (found, original))
    assert not torch.equal(*norms)
    assert tiny.typical_error(found, original) < 0.03


def test_attention_runs_once_for_the_compressed_model_to_the_same_result(
    source, tmp_path, monkeypatch
):
    real, calls = modeling_llama.apply_rotary_pos_emb, []

    def run(name):
        calls.clear()
        calibration = tiny.calibration(calib=tiny.texts(32), samples=32)
        compress.run(source, tmp_path / name, **calibration)
        return len(calls), tiny.contents(tmp_path / name)

    monkeypatch.setattr(
        modeling_llama, "apply_rotary_pos_emb", lambda *given: calls.append(0) or real(*given)
    )
    fewer, found = run("short")
    monkeypatch.setattr(BlockCalibration, "_may_end_child", lambda *_: False)
    more, expected = run("long")
    assert found == expected
    assert more - fewer == 2 * 3  # In each of two blocks, all batches but the first.


def test_sinks_reach_the_solver_with_the_channel_scales_of_their_inputs(source, out, monkeypatch):
    monkeypatch.setattr(fisher, "SINK_RATIO", 0)
    real, given = Statistics.emphasise, []
    monkeypatch.setattr(Statistics, "emphasise", lambda *call: given.append(call[1]) or real(*call))
    recipe = {"steps": [{"targets": ["layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"]}]}
    compress.run(source, out, recipe=recipe, **tiny.calibration())
    for_scales, _, for_solver, _ = given
    scaled, original = (
        each.model.layers[0].post_attention_layernorm.weight
        for each in (compress.load(out), tiny.model())
    )
    assert len(for_solver) == fisher.MOST_SINKS
    assert tiny.relative_error(for_solver, for_scales * scaled / original) < 1e-5


@pytest.mark.parametrize(("width", "samples"), [(128, 32), (2048, 48), (4096, 96), (8192, 128)])
def test_the_samples_follow_the_widest_input(width, samples, tmp_path, out):
    source = tiny.save(tmp_path / "source", tiny.model(intermediate_size=width))
    assert compress.run(source, out, dry_run=True).plan.recipe.calibration.samples == samples
