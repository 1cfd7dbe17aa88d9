import pytest
import torch
from engines import families, towers
from engines.families import CHAT, TEXT, VOCABULARY, typical_gap
from engines.llama_cpp import llama_server

import compress
from compress.arch import FAMILIES
from compress.recipe.schemes import SCHEMES

LARGEST_GAP = 0.05  # llama.cpp rounds its activations to 8 bits.
TYPES = [name for name, scheme in SCHEMES.items() if scheme.is_gguf]


def assert_runs_alike(model, tokenizer, scheme, out, limit=LARGEST_GAP, **options):
    compress.run(model, out, tokenizer=tokenizer, scheme=scheme, effort="fast", **options)
    file = compress.export(out, out.with_suffix(".gguf"), format="gguf")
    ids = tokenizer(TEXT).input_ids
    lengths = range(12, len(ids), 4)
    with torch.no_grad():
        logits = compress.load(out, dtype=torch.float32, expand=True)(torch.tensor([ids])).logits
    with llama_server(file) as server:
        assert server.tokens(TEXT) == ids
        assert server.rendered(CHAT) == tokenizer.apply_chat_template(
            CHAT, tokenize=False, add_generation_prompt=True
        )
        found = torch.stack([server.log_probabilities(ids[:n], VOCABULARY) for n in lengths])
    assert typical_gap(found, logits[0, [n - 1 for n in lengths]]) < limit


def test_no_family_is_left_out():
    assert {*families.SETTINGS, *(kind.family for kind in towers.KINDS.values())} == set(FAMILIES)


@pytest.mark.parametrize("name", [*families.SETTINGS, *families.VARIANTS])
def test_each_family(name, out):
    family, changes = families.VARIANTS.get(name, (name, {}))
    model, tokenizer = families.model(family, **changes), families.tokenizer(family)
    assert_runs_alike(model, tokenizer, "Q4_K_M", out, export_to="gguf")
    # With plain blocks, llama.cpp rounds next to nothing, so a small mistake would show.
    assert_runs_alike(
        model, tokenizer, "Q8_0", out.parent / "plain" / "out", 0.015, ignore="layers"
    )


@pytest.mark.parametrize("scheme", [*TYPES, "W4A16"])
def test_each_type(scheme, out):
    model = families.model("qwen2_moe", num_hidden_layers=1)
    assert_runs_alike(model, families.tokenizer(), scheme, out, export_to="gguf")


def test_plain_experts(out):
    model = families.model("mixtral").bfloat16()
    assert_runs_alike(model, families.tokenizer(), "Q8_0", out, ignore="experts")


@pytest.mark.parametrize(
    ("family", "fused"),
    [("qwen3_5_text", True), ("qwen3_5_moe_text", True), ("qwen3_5_moe_text", False)],
)
def test_a_draft_head_that_knows_the_model_is_believed(family, fused, out, tmp_path):
    source = families.with_draft_head(tmp_path / "source", family, fused)
    compress.run(source, out, scheme="Q8_0", effort="fast")
    file = compress.export(out, tmp_path / "m.gguf", format="gguf")
    drafting = "--spec-type", "draft-mtp", "-md", tmp_path / "mtp-m.gguf", "--spec-draft-p-min", 0
    with llama_server(file, *drafting) as server:
        asked = {"n_predict": 32, "temperature": 0, "grammar": "", "ignore_eos": True}
        timings = server.complete(TEXT, 0, **asked)["timings"]
    assert timings["draft_n_accepted"] > 0.7 * timings["draft_n"] > 0
