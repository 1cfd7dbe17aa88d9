import copy
import json

import pytest
import tiny
import torch
from generating import padded
from transformers import AutoModelForCausalLM

import compress
from compress.eval.decoding import Decoding, Haystack
from compress.kv import QuantizedKVCache, Spec

TIGHT = "window=4,step=8"

HYBRIDS = ["qwen3_5_text", "lfm2", "nemotron_h"]


def generated(model, spec=None, **options):
    ids, mask = padded([20, 100])
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "output_logits": True} | options
    options |= {"cache": compress.make_cache(model, spec)} if spec else {}
    return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gemma2", "opt", *HYBRIDS])
def test_sixteen_bits_are_the_ordinary_cache(family):
    model = tiny.model(family)
    found, expected = generated(model, f"16bit:{TIGHT}"), generated(model)
    found, expected = torch.stack(found.logits), torch.stack(expected.logits)
    # In a mixture, any rounding sends a token or two to another expert.
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 2e-3


def test_beam_search_and_prompt_lookup_choose_as_with_the_ordinary_cache():
    model = tiny.model()
    beams = [generated(model, spec, num_beams=3).sequences for spec in (f"16bit:{TIGHT}", None)]
    assert torch.equal(*beams)
    ids, past = tiny.ids(1, 12).repeat(1, 5), compress.make_cache(model, f"16bit:{TIGHT}")
    looked_up = model.generate(ids, max_new_tokens=20, prompt_lookup_num_tokens=6, cache=past)
    assert torch.equal(looked_up, model.generate(ids, max_new_tokens=20))


@torch.no_grad()
def test_a_long_prompt_goes_in_chunks(monkeypatch):
    monkeypatch.setattr("compress.kv.forward.CHUNK_TOKENS", 64)
    model, ids = tiny.model(), tiny.ids(2, 300)
    past, capacities = compress.make_cache(model, "int8"), []
    model.model.layers[0].mlp.register_forward_pre_hook(
        lambda _, x: capacities.append(x[0].shape[1])
    )
    output = model(ids, output_hidden_states=True, cache=past)
    assert capacities == [44, 64, 64, 64, 64]
    assert {states.shape[1] for states in output.hidden_states} == {300}
    assert tiny.relative_error(output.logits, tiny.logits(model, ids)) < 0.01


@pytest.mark.parametrize("family", HYBRIDS)
@torch.no_grad()
def test_a_hybrids_modules_go_on_from_a_quantized_cache(family):
    model, ids = tiny.model(family), tiny.ids(2, 80)
    past = compress.make_cache(model, "int4")
    model(ids[:, :70], cache=past)
    found = model(ids[:, 70:], cache=past).logits
    assert 1e-3 < tiny.relative_error(found, tiny.logits(model, ids)[:, 70:]) < 0.2
    with pytest.raises(compress.CompressError, match="recurrent one can't take them back"):
        past.crop(-5)


@torch.no_grad()
def test_sliding_layers_stay_small_and_refuse_a_crop_that_needs_more():
    model = tiny.model("gemma3_text")
    past = compress.make_cache(model, "int4")
    model(tiny.ids(1, 500), cache=past)
    sliding, full = (sum(p.starts[1] for p in state.store.pages) for state in past.rows[0].layers)
    assert sliding <= 128 < full
    with pytest.raises(compress.CompressError, match="sliding layer has dropped"):
        past.crop(-400)
    assert past.get_seq_length() == 500


@pytest.mark.parametrize(
    ("family", "heads"), [("llama", 1), ("llama", 4), ("qwen3", 1), ("olmo2", 2)]
)
@pytest.mark.parametrize("spec", ["xquant", "xquant-cl:wide_layers=1,bits=4"])
@torch.no_grad()
def test_xquant_recomputes_the_keys(family, heads, spec):
    model, ids = tiny.model(family, num_key_value_heads=heads, head_dim=16), tiny.ids(1, 80)
    past = compress.make_cache(model, spec)
    model(ids[:, :70], cache=past)
    found = model(ids[:, 70:], cache=past).logits
    assert 1e-3 < tiny.relative_error(found, tiny.logits(model, ids)[:, 70:]) < 0.2


LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "n_routed_experts": 4, "num_key_value_heads": 4}


@pytest.mark.parametrize(
    ("family", "changes", "spec", "reason"),
    [
        ("deepseek_v3", LATENT, "int4", "latent attention"),
        ("llama", {"num_kv_shared_layers": 1}, "int4", "share keys"),
        ("mamba", {}, "int4", "recurrent"),
        ("bloom", {}, "int4", "in a way of its own"),
        ("gpt2", {}, "xquant", "rotary positions"),
        ("phi3", {}, "xquant", "no separate k_proj"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "xquant", "more than a projection"),
        ("phi", {}, "xquant", "more than a projection"),
        ("mistral", {"sliding_window": 8}, "snapkv", "nothing to evict"),
        ("llama", {}, "gemfilter:layer=7", "no layer 7"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(family, changes, spec, reason):
    with pytest.raises(compress.CompressError, match=reason):
        compress.make_cache(tiny.model(family, **changes), spec)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("int5", "did you mean int"),
        ("kivi:bit=2", "did you mean bits"),
        ("kivi:bits=7", "less than or equal to 4"),
        ("snapkv:budget=20", "at least 36"),
        ("snapkv:budget=1.5", "fraction such as"),
        ("int4+int2", "two methods of one kind"),
        ("xquant+snapkv", "stores no keys"),
    ],
)
def test_a_bad_spec_names_its_fault(spec, reason):
    with pytest.raises(compress.CompressError, match=reason):
        Spec.parse(spec)


def test_a_spec_is_read_as_people_type_it():
    assert Spec.parse(" SnapKV: 25% + KIVI:Bits = 2") == Spec.parse("kivi:2+snapkv:budget=0.25")


def test_a_cache_serves_only_its_own_model_and_batch():
    model = tiny.model()
    past = compress.make_cache(model, "int4")
    for other in (tiny.model(), copy.deepcopy(model)):
        with pytest.raises(compress.CompressError, match="another model"):
            other(tiny.ids(), cache=past)
    model(tiny.ids(2), cache=past)
    with pytest.raises(compress.CompressError, match="another batch size"):
        model(tiny.ids(3), cache=past)


def test_a_plug_in_policy_is_one_method():
    @compress.register_cache("longest-keys")
    class Longest(compress.CachePolicy):
        def scores(self, held, tables):
            return held.keys.norm(dim=-1)

    past = generated(tiny.model(), "int8+longest-keys:40", max_new_tokens=1, min_new_tokens=1)[
        "cache"
    ]
    assert sum(page.starts[-1] for page in past.rows[1].layers[0].store.pages) == 2 * (40 - 16)


def test_a_checkpoint_keeps_its_cache_and_calibration(source, out, tmp_path, monkeypatch):
    result = compress.run(source, out, kv="turboesm+tangram:50", **tiny.calibration())
    assert not result.plan.formats
    monkeypatch.setattr("compress.checkpoint.caches._samples", None)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.model()))
    assert str(generated(model)["cache"].factory.spec) == "turboesm+tangram:budget=50"
    assert isinstance(generated(copy.deepcopy(model))["cache"], QuantizedKVCache)
    stored = out / "kv_calibration.safetensors"
    stored.write_bytes(stored.read_bytes()[:-1] + b"\x01")
    with pytest.raises(compress.CompressError, match="safetensors is damaged"):
        compress.load(out)


def test_the_commands_take_a_cache(cli, checkpoint, source, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(tiny.texts(seed=5)))
    options = ["--text", text, "--windows", 2, "--seq-len", 128, "--json"]
    status, printed, _ = cli("eval", source, "--kv", "int2", *options)
    (score,) = json.loads(printed)["models"]
    assert status == 0
    assert score["kl"] > 1e-4
    assert 2 < score["kv"]["bits_per_value"] < 12
    assert {cell["length"] for cell in score["kv"]["retrieval"]} == {128, 256}
    status, printed, _ = cli("generate", checkpoint, "x" * 99, "--kv", "int2+window:36", "--json")
    assert (status, json.loads(printed)["tokens"] > 0) == (0, True)
    status, _, problem = cli("generate", checkpoint, "x", "--kv", "gemfilter:layer=9")
    assert (status, "no layer 9" in problem) == (2, True)


@pytest.mark.parametrize("policy", ["snapkv", "kvmerger", "gemfilter"])
@torch.no_grad()
def test_trials_that_share_a_text_are_answered_as_they_would_be_alone(policy):
    model, logits = tiny.model(), []
    new_cache = compress.make_cache(model, f"{policy}:0.25").factory.new_cache
    haystack = Haystack.of(tiny.ids(1, 300)[0].tolist(), 300, (0.2, 0.7), 0, tiny.tokenizer())
    decoding = Decoding(model, new_cache)
    model.lm_head.register_forward_hook(lambda *call: logits.append(call[2]))
    read = Decoding(model, compress.make_cache(model, "snapkv").factory.new_cache).read
    assert len(list(decoding.answers_to_all(haystack, read))) == 2
    shared = logits[-1]
    decoding.answers(haystack.trial(1, 0), new_cache())
    assert tiny.relative_error(shared, logits[-1]) < 2e-3
