"""What a run does with unusual models."""

import json
import shutil
from unittest.mock import Mock

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

import compress
from compress.checkpoint.loading import load_any
from compress.checkpoint.source import open_source
from compress.models.source import hub
from compress.models.source.shards import Shards

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "source")


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def pickle_weights(folder, content, **options):
    (folder / "model.safetensors").unlink()
    torch.save(content, folder / "pytorch_model.bin", **options)


def eight_bits(source, out, **options):
    """Close enough to the source that a mix-up stands out."""
    return compress.load(compress.run(source, out, scheme="W8A16", effort="fast", **options).path)


def assert_reads(folder, expected):
    found = open_source(folder).weights.read(expected)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_tensors(f, lambda t: t[UP][3, 4].fill_(torch.nan)), f"{UP} holds NaN"),
        (lambda f: edit_tensors(f, lambda t: t.pop(UP)), f"lack {UP}"),
        (lambda f: edit_tensors(f, lambda t: t.update({UP: t[UP].char()})), "already quantized"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), "by awq"),
        (lambda f: edit_config(f, intermediate_size=96), "has the shape"),
        (lambda f: edit_config(f, model_type="new", auto_map={"AutoConfig": "a.B"}), "remote-code"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: pickle_weights(f, {"hook": Mock}), "would have to run code"),
        (lambda f: (f / "model.safetensors").write_bytes(b"version 1"), "damaged"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
    ],
)
def test_a_bad_source_is_refused_and_nothing_is_left(damage, message, folder, out):
    damage(folder)
    with pytest.raises(compress.CompressError, match=message):
        compress.run(folder, out, **tiny.calibration())
    assert list(out.parent.iterdir()) == [folder]


def test_a_window_longer_than_the_context(source, out):
    with pytest.raises(compress.CompressError, match="--seq-len 512 or less"):
        compress.run(source, out, seq_len=513)


def test_all_that_comes_with_a_model_survives_and_nothing_private(folder, out):
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    (folder / "preprocessor_config.json").write_text('{"size": 3}')
    (folder / "LICENSE").write_text("Terms")
    (folder / "trainer_state.json").write_text("{}")
    edit_tensors(folder, lambda tensors: tensors.update({"mtp.weight": torch.arange(4.0)}))
    edit_config(folder, _name_or_path=str(folder))
    before = tiny.contents(folder)
    compress.run(folder, out, calib=["A secret text. " * 9], samples=2, seq_len=32)

    assert tiny.contents(folder) == before
    after = tiny.contents(out)
    for name in ("chat_template.jinja", "preprocessor_config.json", "LICENSE", "tokenizer.json"):
        assert after[name] == before[name]
    assert compress.load(out).generation_config.eos_token_id == [1, 7]
    unused = Shards.open(out.glob("*.safetensors")).read(["mtp.weight"])
    assert unused["mtp.weight"].tolist() == [0, 1, 2, 3]
    assert "trainer_state.json" not in after
    for private in (b"secret", bytes(folder.parent)):
        assert not [name for name, content in after.items() if private in content]


def test_a_router_is_not_confused_with_gate_proj(tmp_path, out):
    model = tiny.model("qwen3_moe", mlp_only_layers=[0])
    plan = compress.run(tiny.save(tmp_path / "s", model), out, ignore="mlp.gate", dry_run=True).plan
    assert "model.layers.0.mlp.gate_proj" in plan.formats


def resized(model):
    model.resize_token_embeddings(300, mean_resizing=False)
    return model


def with_adapter(model):
    lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, lora)


@pytest.mark.parametrize("change", [lambda m: m, torch.compile, resized, with_adapter])
def test_a_live_model_is_compressed_as_it_stands_and_left_alone(change, out):
    torch.manual_seed(0)
    live = change(tiny.model(seed=41, attention_dropout=0.5))  # Weights that no folder has.
    expected = tiny.logits(getattr(live, "_orig_mod", live).eval())
    before = {name: tensor.clone() for name, tensor in live.train().state_dict().items()}
    compress.run(live, out, tokenizer=tiny.tokenizer(), scheme="W8A16", **tiny.calibration())

    assert tiny.relative_error(tiny.logits(compress.load(out)), expected) < 0.03
    assert all(module.training for module in live.modules())
    torch.testing.assert_close(live.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(compress.CompressError, match="baseline"):
        compress.evaluate(out, text=tiny.texts())


def test_an_fp8_source_is_decoded_by_its_blocks(folder, out):
    def to_fp8(tensors):
        scales = torch.tensor([[1.0, 2.0], [4.0, 8.0], [16.0, 0.5]]) / 256
        spread = scales.repeat_interleave(48, 0).repeat_interleave(48, 1)[:128, :64]
        tensors[UP] = (tensors[UP] / spread).to(torch.float8_e4m3fn)
        tensors[f"{UP}_scale_inv"], expected[UP] = scales, tensors[UP].float() * spread

    expected = {}
    edit_tensors(folder, to_fp8)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [48, 48]})
    compress.run(folder, out, ignore="layers.1", effort="fast")
    assert torch.equal(compress.load(out).get_parameter(UP), expected[UP])


def write_quantized(folder, tensors, **settings):
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=settings)


@pytest.mark.parametrize("suffix", ["_scale_inv", "_scale"])
@pytest.mark.parametrize("grid", [(4, 2, 2), (4, 1, 1), ()])
def test_fused_fp8_experts_are_decoded(suffix, grid, tmp_path):
    model, name = tiny.model("qwen3_moe"), "model.layers.1.mlp.experts.gate_up_proj"
    folder, tensors = tiny.save(tmp_path, model), model.state_dict()
    scales = torch.rand(grid, generator=torch.Generator().manual_seed(0)) + 0.5
    codes = (100 * tensors[name]).to(torch.float8_e4m3fn)
    spread = scales.repeat_interleave(32, 1).repeat_interleave(32, 2) if 2 in grid else scales
    stored = {name: codes, name + suffix: scales, f"{name}_activation_scale": torch.ones(4)}
    write_quantized(folder, tensors | stored, quant_method="fp8", weight_block_size=[32, 32])
    assert_reads(folder, {name: codes.float() * spread})
    assert not open_source(folder).weights.unused


def test_mxfp4_experts_are_decoded_as_transformers_decodes_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, name = tiny.model("gpt_oss", torch.bfloat16), "model.layers.0.mlp.experts.down_proj"
    folder, tensors = tiny.save(tmp_path, model), model.state_dict()
    draw = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
    blocks = torch.randint(256, (4, 64, 4, 16), **draw)
    scales = torch.randint(118, 124, (4, 64, 4), **draw)
    del tensors[name]
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    write_quantized(folder, tensors | stored, quant_method="mxfp4")
    expected = convert_moe_packed_tensors(blocks, scales)
    assert_reads(folder, {name: expected})
    assert torch.equal(load_any(hub.locate(folder)).get_parameter(name), expected)


@pytest.mark.parametrize(
    ("linear_class", "scale"), [("bitlinear", 16.0), ("autobitlinear", 1 / 16)]
)
def test_a_bitnet_is_stored_exactly_as_ternary(linear_class, scale, tmp_path, out):
    from transformers.integrations.bitnet import pack_weights

    model = tiny.model(dtype=torch.bfloat16, tie_word_embeddings=False)
    folder, tensors = tiny.save(tmp_path / "source", model), model.state_dict()
    digits = {n: torch.randint(-1, 2, t.shape) for n, t in tensors.items() if "_proj" in n}
    tensors |= {name: pack_weights(each.clone()) for name, each in digits.items()}
    tensors |= {f"{name}_scale": torch.tensor([scale]) for name in digits}
    write_quantized(folder, tensors, quant_method="bitnet", linear_class=linear_class)
    loaded = compress.load(compress.run(folder, out).path)
    for name, each in digits.items():
        module = loaded.get_submodule(name.removesuffix(".weight"))
        assert module.format.kind == "ternary"
        assert module.dequantize().equal((each / 16).bfloat16())


def test_a_quantization_config_inside_text_config_is_read_and_not_passed_on(tmp_path, out):
    folder = tiny.save(tmp_path / "source", tiny.with_tower())
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    codes = torch.randn(128, 64).to(torch.float8_e4m3fn)
    edit_tensors(folder, lambda t: t.update({name: codes, f"{name}_scale": torch.tensor(0.125)}))
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | {"quantization_config": {"quant_method": "fp8"}})
    model = eight_bits(folder, out, ignore="layers.0")
    assert torch.equal(model.get_parameter(name), codes.float() / 8)
    assert "fp8" not in (out / "config.json").read_text()


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorchs_own_files_give_the_same_checkpoint(is_zip, source, folder, tmp_path, out):
    pickle_weights(folder, tiny.model().state_dict(), _use_new_zipfile_serialization=is_zip)
    found, expected = eight_bits(folder, out), eight_bits(source, tmp_path / "expected")
    assert torch.equal(tiny.logits(found), tiny.logits(expected))
    assert not list(out.glob("*.bin"))


@pytest.mark.parametrize("patch", ["a.safetensors", "z.safetensors"])
def test_the_index_chooses_between_copies_of_a_tensor(patch, folder):
    tensors = load_file((folder / "model.safetensors").rename(folder / "m.safetensors"))
    save_file({UP: -tensors[UP]}, folder / patch)
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "m.safetensors") | {UP: patch}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_reads(folder, {UP: -tensors[UP]})
    assert torch.equal(load_any(hub.locate(folder)).get_parameter(UP), -tensors[UP])


@pytest.mark.parametrize("named", ["Qwen3Model", "Qwen3ForCausalLM"])
def test_a_decoder_without_a_head(named, tmp_path, out):
    original = tiny.model("qwen3", tie_word_embeddings=False).model
    edit_config(folder := tiny.save(tmp_path / "source", original), architectures=[named])
    model = eight_bits(folder, out)
    assert type(model) is type(original)
    assert tiny.relative_error(model(tiny.ids())[0], original(tiny.ids())[0]) < 0.03


def test_a_head_that_went_missing_is_an_error(folder, out):
    edit_config(folder, tie_word_embeddings=False)
    with pytest.raises(compress.CompressError, match=r"lack lm_head\.weight"):
        compress.run(folder, out, effort="fast")


@pytest.mark.parametrize("options", [{"scheme": "W8A16", "effort": "fast"}, {"entropy": True}])
def test_an_untied_head_leaves_the_embeddings_tied(options, tmp_path, out):
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=tiny.VOCABULARY, tie_word_embeddings=False, **sizes)
    torch.manual_seed(0)
    original = transformers.T5ForConditionalGeneration(config).eval()
    original.lm_head.weight = torch.nn.Parameter(torch.randn(tiny.VOCABULARY, 64))
    compress.run(tiny.save(tmp_path / "source", original), out, **options)

    inputs = {"input_ids": tiny.ids(), "decoder_input_ids": tiny.ids()}
    for model in (compress.load(out), compress.load(out, expand=True)):
        assert model.encoder.embed_tokens.weight is model.shared.weight
        assert tiny.relative_error(model(**inputs).logits, original(**inputs).logits) < 0.05


def test_a_tensor_that_only_training_uses_may_be_missing(tmp_path, out):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "conv_dim": [8] * 7, "num_conv_pos_embeddings": 16}
    torch.manual_seed(0)
    original = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)).eval()
    original.save_pretrained(folder := tmp_path / "source")
    edit_tensors(folder, lambda tensors: tensors.pop("wav2vec2.masked_spec_embed"))
    sound = torch.randn(1, 4000)
    expected = original(sound).logits
    assert tiny.relative_error(eight_bits(folder, out)(sound).logits, expected) < 0.03
    assert tiny.relative_error(load_any(hub.locate(folder))(sound).logits, expected) < 1e-5


def test_the_folders_that_modules_json_names_are_kept_without_pickles(folder, out):
    names = ["", "1_Pooling", "2_Dense", "3_Normalize"]
    (folder / "modules.json").write_text(json.dumps([{"path": name} for name in names]))
    for name in names[1:3]:
        (folder / name).mkdir()
        (folder / name / "config.json").write_text("{}")
    torch.save({"linear.weight": torch.eye(4)}, folder / "2_Dense/pytorch_model.bin")
    for _ in range(2):
        compress.run(folder, out, effort="fast", overwrite=True)
        assert all((out / name).is_dir() for name in names)
        assert {p.name for p in (out / "2_Dense").iterdir()} == {"config.json", "model.safetensors"}
    dense = load_file(out / "2_Dense/model.safetensors")
    assert torch.equal(dense["linear.weight"], torch.eye(4))


def test_a_config_alone_is_enough_for_a_plan(folder, out):
    (folder / "model.safetensors").unlink()
    assert compress.run(folder, out, effort="fast", dry_run=True).plan.formats


def test_opening_a_source_builds_one_skeleton(source, monkeypatch):
    built, build = [], transformers.LlamaForCausalLM.post_init
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "post_init", lambda model: built.append(build(model))
    )
    opened = open_source(source, download=False).with_weights()
    assert opened.nbytes()
    assert len(built) == 1


@pytest.mark.parametrize(("prune", "layer"), [("depth:0.25", 3), ("experts:0.5", None)])
def test_a_draft_head_follows_the_last_layer_or_goes_with_its_entry(prune, layer, tmp_path, out):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    model = tiny.model("glm4_moe", num_hidden_layers=4, **sizes)
    edit_config(folder := tiny.save(tmp_path / "source", model), num_nextn_predict_layers=1)
    edit_tensors(folder, lambda t: t.update({"model.layers.4.eh_proj.weight": torch.eye(4)}))
    compress.run(folder, out, prune=prune, **tiny.calibration(samples=2))

    stored = [name for name in Shards.open(out.glob("*.safetensors")).specs if "eh_proj" in name]
    assert stored == ([f"model.layers.{layer}.eh_proj.weight"] if layer else [])
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == len(stored)
    assert compress.load(out).config.num_mtp_layers == len(stored)


def test_a_config_may_name_the_file_of_weights(folder, out):
    (folder / "model.safetensors").rename(folder / "mine.safetensors")
    edit_config(folder, transformers_weights="mine.safetensors")
    assert torch.equal(tiny.logits(load_any(hub.locate(folder))), tiny.logits(tiny.model()))
    compress.run(folder, out, prune="depth:0.5", effort="fast")
    assert transformers.AutoModelForCausalLM.from_pretrained(out).config.num_hidden_layers == 1


def test_a_classifier_that_reads_the_end_token(tmp_path, out):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": tiny.VOCABULARY}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_position_embeddings": 32}
    torch.manual_seed(0)
    original = transformers.BartForSequenceClassification(transformers.BartConfig(**sizes)).eval()
    model, ids = (
        eight_bits(tiny.save(tmp_path / "source", original), out),
        torch.tensor([[5, 9, 2]]),
    )
    assert tiny.relative_error(tiny.logits(model, ids), tiny.logits(original, ids)) < 0.05
