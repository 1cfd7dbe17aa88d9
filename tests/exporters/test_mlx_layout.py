"""tests/engines runs these exports in mlx-lm. Here, they are decoded as MLX documents it."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file

import compress


def decoded(tensors, layer, bits, group_size, mode):
    words = tensors[f"{layer}.weight"].long()
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(-2)
    codes = (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1)
    scales, biases = (tensors[f"{layer}.{key}"] for key in ("scales", "biases"))
    groups = codes.unflatten(-1, (-1, group_size))
    return (groups * scales[..., None] + biases[..., None]).flatten(-2)


@pytest.mark.parametrize("scheme", ["W3A16_ASYM", "W4A16"])
def test_layers_hold_our_weights_and_say_their_own_widths(scheme, out, tmp_path):
    model = tiny.model("mixtral", rope_parameters={"rope_type": "default", "rope_theta": 300.0})
    compress.run(model, out, tokenizer=tiny.tokenizer(), scheme=scheme, effort="fast")
    folder = compress.export(out, tmp_path / "mlx", format="mlx")
    config = json.loads((folder / "config.json").read_text())
    tensors, ours = load_file(next(folder.glob("*.safetensors"))), compress.load(out, expand=True)
    experts = ours.model.layers[1].mlp.experts
    usual = {key: config["quantization"][key] for key in ("bits", "group_size", "mode")}
    for layer, expected in {
        "model.embed_tokens": ours.model.embed_tokens.weight,
        "model.layers.0.self_attn.k_proj": ours.model.layers[0].self_attn.k_proj.weight,
        "model.layers.1.block_sparse_moe.switch_mlp.up_proj": experts.gate_up_proj[:, 128:],
        "model.layers.1.block_sparse_moe.switch_mlp.down_proj": experts.down_proj,
    }.items():
        found = decoded(tensors, layer, **config["quantization"].get(layer, usual))
        torch.testing.assert_close(found, expected.detach())
    assert config["rope_theta"] == 300
    assert "library_name: mlx" in (folder / "README.md").read_text()


@pytest.mark.parametrize(("family", "limit"), [("llama", 60_000), ("mixtral", 180_000)])
def test_a_size_target_holds_for_the_export(family, limit, out, tmp_path):
    options = {"tokenizer": tiny.tokenizer(), "effort": "fast", "export_to": "mlx"}
    compress.run(tiny.model(family), out, target_size=limit, **options)
    exported = compress.export(out, tmp_path / "mlx", format="mlx")
    assert 0.9 * limit < sum(f.stat().st_size for f in exported.glob("*.safetensors")) <= limit


def test_a_width_that_mlx_lacks_is_refused_before_the_run(source, out):
    with pytest.raises(compress.CompressError, match="mlx can't hold"):
        compress.run(source, out, scheme="W7A16", export_to="mlx", dry_run=True)


def test_mamba_groups_that_mlx_lm_would_normalise_together_are_refused(out):
    model = tiny.model("granitemoehybrid", mamba_n_groups=2)
    with pytest.raises(compress.CompressError, match="Mamba groups"):
        compress.run(model, out, tokenizer=tiny.tokenizer(), export_to="mlx", dry_run=True)
