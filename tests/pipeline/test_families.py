"""The whole path, on models whose blocks differ."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import compress
from compress.models.modules.packed import PackedModule
from compress.models.trace.structure import _only_multiplies


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_family_is_compressed_reloaded_and_exported(family, tmp_path, out):
    original = tiny.model(family)
    source = tiny.save(tmp_path / "source", original)
    result = compress.run(source, out, scheme="W8A16", **tiny.calibration())

    assert result.report.coverage > (0.75 if family == "gpt2" else 0.97)
    assert result.plan.weight_bytes == sum(f.stat().st_size for f in out.glob("*.safetensors"))
    packed = compress.load(out)
    assert tiny.typical_error(packed, original) < 0.05
    assert len(packed.generate(tiny.ids(1), max_new_tokens=3, min_new_tokens=3)[0]) == 27

    dense = AutoModelForCausalLM.from_pretrained(
        compress.export(out, tmp_path / "dense", format="dense")
    )
    assert not any(isinstance(module, PackedModule) for module in dense.modules())
    assert tiny.relative_error(tiny.logits(packed), tiny.logits(dense)) < 2e-3
    assert torch.equal(tiny.logits(compress.load(out, expand=True)), tiny.logits(dense))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "gpt_neox", "granite"])
def test_each_part_of_the_default_helps(family, tmp_path):
    original = tiny.model(family, num_hidden_layers=2)
    source = tiny.save(tmp_path / "source", original)
    held_out = tiny.tokenizer()(tiny.texts(8, 64, seed=5), return_tensors="pt").input_ids
    steps = [{"method": "rtn"}, {"error_correction": False}, {}]

    errors = []
    for index, step in enumerate(steps):
        recipe = {"steps": [step], "embedding_bits": 16}
        made = compress.run(source, tmp_path / str(index), recipe=recipe, **tiny.calibration())
        found = tiny.logits(compress.load(made.path), held_out)
        errors.append(tiny.relative_error(found, tiny.logits(original, held_out)))
    nearest, uncorrected, default = errors
    assert uncorrected < 0.97 * nearest
    assert default < 0.97 * uncorrected


def test_awkward_widths_are_settled_in_the_plan(tmp_path, out):
    wide = tiny.model(hidden_size=576, intermediate_size=172, num_hidden_layers=1)
    result = compress.run(tiny.save(tmp_path / "source", wide), out, **tiny.calibration())

    formats = result.plan.formats
    assert formats["model.layers.0.mlp.up_proj"].group_size == 64
    assert formats["model.layers.0.mlp.down_proj"].groups == 2
    blocks = [format for name, format in formats.items() if "layers" in name]
    stored = 8 * sum(f.nbytes for f in blocks) / sum(f.size for f in blocks)
    assert result.report.bits_per_weight == pytest.approx(stored)
    assert tiny.logits(compress.load(out)).isfinite().all()


def test_an_expert_without_tokens_is_rounded_without_data(tmp_path, out):
    source = tiny.save(tmp_path / "source", tiny.model("mixtral", num_local_experts=8))
    result = compress.run(source, out, calib=["a"], samples=1, seq_len=2)

    unreached = [layer for layer in result.report.layers if "no calibration" in str(layer.notes)]
    assert len(unreached) >= 8
    assert all(".down." in layer.name for layer in unreached)  # First matrices borrow tokens.
    assert all(layer.error < 0.02 for layer in unreached)
    assert "no calibration token reached it" in str(result)
    assert tiny.logits(compress.load(out)).isfinite().all()


def test_activations_past_the_range_of_fp16(tmp_path, out):
    original = tiny.model(dtype=torch.bfloat16)
    with torch.no_grad():
        original.model.layers[0].post_attention_layernorm.weight.mul_(2000)
    seen = []
    down = original.model.layers[0].mlp.down_proj
    down.register_forward_pre_hook(lambda _, args: seen.append(args[0].abs().max()))
    expected = tiny.logits(original)
    assert seen[0] > 65_504

    source = tiny.save(tmp_path / "source", original)
    compress.run(source, out, scheme="W8A16", **tiny.calibration())
    assert tiny.relative_error(tiny.logits(compress.load(out)), expected) < 0.1


@pytest.mark.parametrize("family", ["falcon", "bert", "xlm-roberta"])
def test_subclassed_layers_and_tied_heads_with_a_bias(family, tmp_path, out):
    original = tiny.model(family, is_decoder=True)
    source = tiny.save(tmp_path / "source", original)
    assert compress.run(source, out, scheme="W8A16", **tiny.calibration()).report.coverage > 0.6
    _only_multiplies.cache_clear()  # As in a fresh process.
    assert tiny.typical_error(compress.load(out), original) < 0.05
