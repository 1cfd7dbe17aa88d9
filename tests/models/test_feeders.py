"""With rounding off, scales and rotations must not change the logits."""

import pytest
import tiny
import torch

import compress
from compress.formats import FORMATS, Transformed
from compress.solve import METHODS


@pytest.fixture(autouse=True)
def _exact(monkeypatch):
    for registry in (FORMATS, METHODS):
        monkeypatch.setattr(registry, "_items", dict(registry._items))

    @compress.register_format
    class Exact(compress.Format):
        kind = "exact"

        def specs(self):
            return {"values": compress.TensorSpec((self.rows, self.columns), torch.float32)}

        def decode(self, tensors):
            return tensors["values"]

    def wild(channels, layout, options):
        return torch.randn(layout.leaf.columns).exp()

    @compress.register_method("keep", scheme="exact", scale=wild)
    def keep(problem, format, options):
        return compress.Weight(format, {"values": problem.weight})

    compress.register_method("keep_fitted", scheme="exact")(keep)


def scaled(original, out, ignore=(), **step):
    """The result's error, and the projections whose scales were not folded."""
    steps = [{"method": "keep", "error_correction": False} | step]
    recipe = {"steps": steps, "embedding_bits": 16, "ignore": ignore}
    before = tiny.logits(original)
    plan = compress.run(
        original, out, tokenizer=tiny.tokenizer(), recipe=recipe, **tiny.calibration(samples=2)
    ).plan
    assert torch.equal(tiny.logits(original), before)
    found = tiny.logits(compress.load(out, dtype=torch.float32))
    stored = {name for name, format in plan.formats.items() if isinstance(format, Transformed)}
    error = tiny.relative_error(found, tiny.logits(original.float()))
    return error, {name.rstrip(".0123456789").rpartition(".")[2] for name in stored}


@pytest.mark.parametrize(
    ("family", "stored"),
    [
        ("llama", set()),
        ("qwen3", set()),
        ("gemma3_text", set()),
        ("granite", set()),
        ("phi3", {"o_proj"}),
        ("gpt2", {"c_proj"}),
        ("gpt_neox", {"dense", "dense_4h_to_h"}),
        ("olmo2", {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}),
        ("mixtral", {"up"}),
        ("gpt_oss", {"up", "down"}),
    ],
)
def test_scales_are_folded_where_that_is_exact(family, stored, out):
    error, found = scaled(tiny.model(family), out)
    assert error < 1e-4
    assert found == stored


@pytest.mark.parametrize(
    ("family", "ignore", "is_kept"),
    [
        ("mixtral", [], False),
        ("qwen2_moe", [], False),
        ("gpt_oss", [], False),
        ("mixtral", ["mlp.gate"], True),
    ],
)
def test_experts_share_fitted_scales_with_their_routers(family, ignore, is_kept, out):
    error, _ = scaled(
        tiny.model(family), out, ignore, method="keep_fitted", channel_scaling="fitted"
    )
    norm = compress.load(out).model.layers[0].post_attention_layernorm.weight
    assert norm.equal(tiny.model(family).model.layers[0].post_attention_layernorm.weight) == is_kept
    assert error < 1e-4


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_norm_in_16_bits_takes_its_scales_exactly(family, out):
    original = tiny.model(family)
    for parameter in original.parameters():
        parameter.data = parameter.data.bfloat16()
    assert scaled(original, out)[0] < 1e-4


def test_a_clamp_on_the_way_forbids_folding(out):
    error, stored = scaled(tiny.model("olmo", clip_qkv=8.0), out)
    assert error < 1e-4
    assert "o_proj" in stored


def test_an_ignored_projection_neither_takes_nor_suffers_scales(out):
    error, stored = scaled(tiny.model(), out, ignore=["v_proj"])
    assert error < 1e-4
    assert stored == {"q_proj", "k_proj", "o_proj"}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_rotation_at_any_width(family, out):
    assert scaled(tiny.model(family, intermediate_size=172), out, rotate=True)[0] < 1e-4
