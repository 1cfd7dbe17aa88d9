import json
import subprocess
import sys

import pytest
import tiny
import torch
from generating import assert_same, both
from transformers import AutoModelForCausalLM

import compress
from compress.runtime.hf import why_not_native

GROUPED = {
    "hidden_size": 144,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 4,
}


def run(model, out, **options):
    return compress.run(model, out, tokenizer=tiny.tokenizer(), **tiny.calibration(), **options)


@pytest.mark.parametrize("options", [{}, {"scheme": "W4A16"}, {"scheme": "W8A8", "effort": "best"}])
def test_two_of_four_is_packed_and_survives(source, out, options):
    result = compress.run(source, out, prune="2:4", **options, **tiny.calibration())
    assert result.report.bits_per_weight < {"W4A16": 3.3, "W8A8": 5.6}.get(
        options.get("scheme"), 17.1
    )
    assert result.report.weight_bytes == result.plan.weight_bytes
    for name, weight in compress.load(out, expand=True).model.layers.named_parameters():
        assert weight.ndim == 1 or (weight.view(-1, 4) != 0).sum(1).max() == 2, name
    assert_same(*both(compress.load(out), tiny.ids()), tolerance=0.02)


@pytest.mark.parametrize("method", ["awq", "smoothquant", "dgq", "squeezellm"])
def test_quantization_methods_follow_pruning(method, tmp_path):
    model = tiny.model(num_hidden_layers=1)
    pruned = run(model, tmp_path / "pruned", prune="2:4")
    quantized = run(model, tmp_path / "quantized", prune="2:4", method=method)
    assert quantized.report.bits_per_weight < pruned.report.bits_per_weight / 2
    found, expected = (tiny.logits(compress.load(result.path)) for result in (quantized, pruned))
    assert tiny.relative_error(found, expected) < tiny.relative_error(expected, tiny.logits(model))


def test_a_scheme_that_codes_weights_together_cannot_follow_pruning(out):
    with pytest.raises(compress.CompressError, match="IQ3_S can't follow pruning"):
        run(tiny.model(intermediate_size=512), out, prune="2:4", scheme="IQ3_S")


def test_heads_width_and_depth_give_legal_shapes_that_run_natively(out, tmp_path):
    specs = ["heads:0.25", "width:0.1", "depth:0.25"]
    run(tiny.model(**GROUPED), out, prune=specs)
    model = compress.load(out)
    assert [block.self_attn.layer_idx for block in model.model.layers] == [0, 1, 2]
    assert sum(block.self_attn.k_proj.out_features for block in model.model.layers) == 16 * (9 - 3)
    assert why_not_native(model) is None
    found, expected = both(model, tiny.ids())
    assert_same(found, expected)
    assert torch.equal(
        found.sequences, model.generate(tiny.ids(), max_new_tokens=12, use_cache=False)
    )
    dense = AutoModelForCausalLM.from_pretrained(
        compress.export(out, tmp_path / "dense", format="dense")
    )
    assert tiny.relative_error(tiny.logits(dense), tiny.logits(model)) < 1e-5


def test_uniform_shares_give_a_plain_checkpoint(out):
    steps = [{"prune": spec, "uniform": True} for spec in ("heads:0.25", "width:0.1", "depth:0.25")]
    result = run(tiny.model(**GROUPED), out, recipe={"steps": steps})
    assert any("width:0.1 is rounded" in note for note in result.plan.notes)
    program = (
        "import sys, torch, transformers as t; "
        "m = t.AutoModelForCausalLM.from_pretrained(sys.argv[1]);"
        "assert 'compress' not in sys.modules;"
        "print(m(torch.tensor([[5, 6]])).logits[0, 1].tolist())"
    )
    done = subprocess.run([sys.executable, "-c", program, out], capture_output=True, check=True)
    expected = tiny.logits(compress.load(out), torch.tensor([[5, 6]]))[0, 1]
    assert torch.tensor(json.loads(done.stdout)).allclose(expected, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "phi3", "gemma3_text", "gpt_neox"])
def test_refitted_width_loses_less_than_magnitude(family, tmp_path):
    model, errors = tiny.model(family), []
    for method in ("obs", "magnitude"):
        result = run(model, tmp_path / method, prune="width:0.15", method=method)
        errors.append(
            tiny.relative_error(tiny.logits(compress.load(result.path)), tiny.logits(model))
        )
    assert 0 < errors[0] < errors[1]


@pytest.mark.parametrize(
    ("family", "method"), [("mixtral", "eep"), ("qwen3_moe", "reap"), ("gpt_oss", "reap")]
)
def test_experts_go_with_their_routers_rows(family, method, out):
    original = tiny.model(family)
    run(original, out, prune="experts:0.25", method=method)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert "quantization_config" not in json.loads((out / "config.json").read_text())
    assert len(model.model.layers[0].mlp.experts.down_proj) == 3
    assert tiny.relative_error(tiny.logits(model), tiny.logits(original)) < 0.9


@pytest.mark.parametrize(
    ("family", "spec", "reason"),
    [
        ("llama", "5:4", "no pattern"),
        ("llama", "width:1.5", "between 0 and 1"),
        ("llama", "width:0.9", "up to 0.6"),
        ("llama", "widht:0.2", "did you mean width"),
        ("llama", "depth:0.9", "at most 1 of the 2"),
        ("llama", "experts:0.25", "no mixture"),
        ("mixtral", "experts:0.75", "a token uses 2"),
        ("gpt2", "heads:0.25", "separate query"),
    ],
)
def test_what_cannot_be_pruned_is_refused_in_the_plan(family, spec, reason, out):
    with pytest.raises(compress.CompressError, match=reason):
        run(tiny.model(family), out, prune=spec, dry_run=True)


def test_a_recipe_file_reads_two_of_four_as_typed(source, out, tmp_path):
    (tmp_path / "recipe.yaml").write_text("steps:\n- Prune: 2:4\n  permute: yes\n  targets: mlp\n")
    result = compress.run(source, out, recipe=tmp_path / "recipe.yaml", **tiny.calibration())
    assert {format.label for format in result.plan.formats.values()} == {"float32, 2:4, permuted"}
    assert (
        compress.run(
            source, out, recipe=out / "recipe.yaml", dry_run=True, overwrite=True
        ).plan.recipe
        == result.plan.recipe
    )


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3"])
def test_structprune_gains_by_refitting_the_first_matrices(family, tmp_path, monkeypatch):
    def error(name):
        options = {"prune": "width:0.3", "method": "structprune", "tokenizer": tiny.tokenizer()}
        text = {"calib": tiny.texts(64), "samples": 64, "seq_len": 128}
        compress.run(tiny.model(family), tmp_path / name, **options, **text)
        ids = torch.tensor(
            [tiny.tokenizer()(text).input_ids[:128] for text in tiny.texts(4, seed=9)]
        )
        found = tiny.logits(compress.load(tmp_path / name), ids)
        return tiny.relative_error(found, tiny.logits(tiny.model(family), ids))

    complete = error("complete")
    monkeypatch.setattr("compress.prune.structprune.ROUNDS", 0)
    assert complete < error("second matrix alone")
