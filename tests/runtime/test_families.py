import json
import re
from dataclasses import replace

import pytest
import tiny
import torch
from generating import assert_same, both, padded

import compress
from compress.arch import FAMILIES
from compress.runtime.hf import accelerate_generate, why_not_native

GEMMA2 = {"head_dim": 16, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.1}
GEMMA4_MIXTURE = tiny.GEMMA_4_MIXTURE | {"global_head_dim": 512}
GEMMA4_MIXTURE |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd widths": ("llama", {"hidden_size": 72, "head_dim": 18, "intermediate_size": 172}),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "gemma": ("gemma", {"head_dim": 32, "num_key_value_heads": 1}),
    "gemma2": ("gemma2", GEMMA2 | tiny.SLIDING),
    "gemma2 eager": ("gemma2", GEMMA2 | tiny.SLIDING | {"attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", {}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 30}),
    "longrope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 128}),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "olmo2": ("olmo2", {}),
    "mixtral": ("mixtral", {"sliding_window": 20}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "olmoe": ("olmoe", {"num_experts": 8, "num_experts_per_tok": 3}),
    "granitemoe": ("granitemoe", GRANITE),
    "glm4_moe": ("glm4_moe", {"use_qk_norm": True}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 0.5}),
    "qwen3_5": ("qwen3_5_text", {"linear_key_head_dim": 12, "linear_value_head_dim": 20}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}),
    "qwen3_next": ("qwen3_next", {}),
    "lfm2": ("lfm2", {}),
    "lfm2_moe": ("lfm2_moe", {}),
    "gemma4": ("gemma4_text", {"final_logit_softcapping": 2.0}),
    "gemma4 mixture": ("gemma4_text", GEMMA4_MIXTURE),
    "granite 4": ("granitemoehybrid", GRANITE),
    "granite 4, dense": ("granitemoehybrid", {"num_local_experts": 0, "mamba_n_groups": 2}),
    "nemotron_h": ("nemotron_h", {"moe_latent_size": 32}),
    "deepseek_v3": ("deepseek_v3", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {"q_lora_rank": None, "rope_interleave": False}),
}
UNUSUAL = ["gpt_oss", "qwen3_5_moe_text", "gemma4_text", "nemotron_h", "deepseek_v3", "lfm2_moe"]


def test_every_described_family_is_among_the_cases():
    assert {family for family, _ in CASES.values()} == {
        name for name in FAMILIES if "_vl_" not in name
    }


@pytest.mark.parametrize("case", CASES)
def test_the_native_step_gives_what_the_modules_give(case, isa, native_model):
    family, changes = CASES[case]
    ids, mask = padded([110, 3])  # The batch takes more than one chunk.
    assert_same(*both(native_model(family, **changes), ids, attention_mask=mask, max_new_tokens=4))


def test_a_text_that_outgrows_its_rotations_and_its_cache(native_model):
    rope = {"rope_type": "dynamic", "factor": 2.0}
    model = native_model(rope_parameters=rope, max_position_embeddings=32)
    assert_same(*both(model, tiny.ids(1, 20), max_new_tokens=24, eos_token_id=None))
    assert_same(*both(native_model(), tiny.ids(1, 3), max_new_tokens=150, eos_token_id=None))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cache_of_16_bits(dtype, isa, native_model):
    found, expected = both(native_model(dtype=dtype), tiny.ids(1, 70), max_new_tokens=2)
    assert tiny.relative_error(found.logits[0], expected.logits[0]) < 0.03
    for ours, theirs in zip(found.past_key_values, expected.past_key_values, strict=True):
        assert ours[0].dtype == dtype
        assert tiny.relative_error(ours[0][:, :, :70], theirs[0][:, :, :70]) < 0.03


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3", "qwen3_moe"])
def test_formats_mixed_by_layer(family, tmp_path, out):
    (recipe := tmp_path / "recipe.yaml").write_text(
        "steps:\n"
        "  - {scheme: W4A16, method: rtn, targets: ['re:.*[qv]_proj']}\n"
        "  - {scheme: W8A16_ASYM, method: rtn, targets: ['re:.*(up|down)']}\n"
    )
    compress.run(tiny.save(tmp_path / "in", tiny.model(family)), out, recipe=recipe)
    model = compress.load(out)
    assert why_not_native(model) is None
    assert_same(*both(model, tiny.ids(), max_new_tokens=3), tolerance=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_description_that_lacks_rope_is_caught_by_a_wide_margin(dtype, monkeypatch):
    def without_rope_in_the_last_block(parts, describe=FAMILIES["llama"]):
        *others, last = (spec := describe(parts)).blocks
        return replace(spec, blocks=(*others, replace(last, mixer=replace(last.mixer, rope=None))))

    monkeypatch.setitem(FAMILIES, "llama", without_rope_in_the_last_block)
    model = tiny.model(dtype=dtype, initializer_range=0.02, rope_theta=5e5)
    accelerate_generate(model)
    percent = re.fullmatch(r".* the keys of block 1, by (\d+)%", why_not_native(model))[1]
    assert int(percent) > 50  # 2% would pass.
    assert_same(*both(model, tiny.ids()), tolerance=1e-9)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "glm4_moe", "granitemoe", *UNUSUAL])
def test_models_of_16_bits_are_native_packed_or_not(family, native_model, out):
    original = native_model(family, dtype=torch.bfloat16)
    compress.run(original, out, tokenizer=tiny.tokenizer(), effort="fast")
    assert why_not_native(compress.load(out)) is None


def test_inspect_names_the_path_and_the_reason(cli, checkpoint, tmp_path, out):
    compress.run(tiny.save(tmp_path / "in", tiny.model("gpt2")), out, effort="fast")
    for flags in ((), ("--verify",)):
        assert json.loads(cli("inspect", checkpoint, "--json", *flags)[1])["cpu_path"] == "native"
        assert "the native step has no description of gpt2" in cli("inspect", out, *flags)[1]
