import copy
import json

import gguf
import numpy as np
import pytest
import tiny
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from weights import K_SCHEMES, random_matrix, rounded

import compress
from compress.eval.subjects import open_subject
from compress.exporters.gguf.blocks import to_blocks, type_of
from compress.exporters.gguf.splitters import find_splitter
from compress.exporters.gguf.vocabulary import vocabulary

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
CL100K = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
CL100K += r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def made(words, out, family="llama", settings=WIDE, **options):
    model = tiny.model(family, **settings)
    return compress.run(model, out, tokenizer=words, **{"effort": "fast"} | options)


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize(
    "scheme", ["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", *K_SCHEMES, "W4A16", "MXFP4A16"]
)
def test_the_library_decodes_our_blocks_to_the_same_weights(scheme):
    weight = rounded(scheme, random_matrix(5, 512) * random_matrix(1, 512, seed=1))
    kind = gguf.GGMLQuantizationType[type_of(weight.format)]
    assert kind.name == scheme.replace("W4A16", "Q4_0").removesuffix("A16")
    assert np.array_equal(gguf.dequantize(to_blocks(weight).numpy(), kind), weight.decode().numpy())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 128}),
        ("gemma2", {"query_pre_attn_scalar": 256, "head_dim": 256}),
    ],
)
def test_transformers_reads_the_same_model_from_the_file(family, changes, words, out, tmp_path):
    made(words, out, family, WIDE | changes, export_to="gguf")
    file = compress.export(out, tmp_path / "m.gguf", format="gguf")
    read = open_subject(file, False).load(torch.float32, torch.device("cpu"))
    expected = tiny.logits(compress.load(out, expand=True))
    assert tiny.relative_error(tiny.logits(read), expected) < 1e-4


@pytest.mark.parametrize("ignore", [(), "experts"])
def test_experts_are_stacked_with_the_gate_apart(ignore, words, out, tmp_path):
    made(words, out, "qwen2_moe", {"shared_expert_intermediate_size": 64}, ignore=ignore)
    file = gguf.GGUFReader(compress.export(out, tmp_path / "m.gguf", format="gguf"))
    found = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in file.tensors}
    mlp = compress.load(out, expand=True).model.layers[1].mlp
    gate_up = torch.cat([found[f"blk.1.ffn_{role}_exps.weight"] for role in ("gate", "up")], 1)
    assert torch.equal(gate_up, mlp.experts.gate_up_proj)
    assert torch.equal(found["blk.1.ffn_down_exps.weight"], mlp.experts.down_proj)
    assert torch.equal(found["blk.1.ffn_gate_inp_shexp.weight"], mlp.shared_expert_gate.weight[0])
    assert file.get_field("qwen2moe.expert_used_count").contents() == 2


def test_the_licence_and_sampling_settings_are_in_the_file_and_its_card(words, out, tmp_path):
    source = tiny.save(tmp_path / "source")
    words.save_pretrained(source)
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "generation_config.json").write_text('{"temperature": 1, "do_sample": true}')
    compress.run(source, out, scheme="Q4_0", effort="fast")
    (tmp_path / "README.md").write_text("The user's own.")
    file = gguf.GGUFReader(compress.export(out, tmp_path / "a ```b.gguf", format="gguf"))
    assert file.get_field("general.license").contents() == "mit"
    assert file.get_field("general.sampling.temp").types == [gguf.GGUFValueType.FLOAT32]
    assert file.get_field("general.file_type").contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    card = (tmp_path / "a ```b.README.md").read_text()
    assert "license: mit" in card
    assert "````sh\nllama-server -m 'a ```b.gguf'\n````" in card
    assert str(tmp_path) not in card


def test_the_mix_follows_llama_cpp(words, out, tmp_path):
    settings = WIDE | {"num_hidden_layers": 3, "intermediate_size": 96}
    made(words, out, settings=settings, scheme="Q4_K_M", effort=None, **tiny.calibration(samples=2))
    types = types_in(compress.export(out, tmp_path / "m.gguf", format="gguf"))
    assert [types[f"blk.{n}.attn_v.weight"] for n in range(3)] == ["Q4_K", "Q4_K", "Q6_K"]
    assert [types[f"blk.{n}.ffn_down.weight"] for n in range(3)] == ["Q5_0", "Q5_0", "Q8_0"]
    assert (types["token_embd.weight"], types["blk.2.attn_q.weight"]) == ("Q6_K", "Q4_K")


def test_the_tokenizer_and_a_modelfile_come_with_it(cli, words, out, tmp_path):
    made(words, out, settings={})
    status, printed, _ = cli("export", out, "--format", "GGUF", "-o", tmp_path / "g", "--json")
    file = tmp_path / "g" / "model.gguf"
    assert (status, json.loads(printed)["path"]) == (0, str(file))
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    assert fields["tokenizer.chat_template"] == tiny.CHAT_TEMPLATE
    assert fields["tokenizer.ggml.tokens"][:268] == words.convert_ids_to_tokens(range(268))
    assert fields["tokenizer.ggml.token_type"][-1] == gguf.TokenType.UNUSED
    source, template, stop = (file.parent / "Modelfile").read_text().splitlines()
    assert (source, stop) == ("FROM ./model.gguf", 'PARAMETER stop "</s>"')
    assert "<system>{{ $.System }}</s><user>" in template

    before = tiny.contents(file.parent)
    status, _, error = cli("export", out, "--format", "gguf", "-o", file)
    assert (status, "exists" in error, tiny.contents(file.parent)) == (2, True, before)


def test_pieces_are_scored_by_the_order_of_their_merges():
    pieces = ["<unk>", "<0x41>", "▁", "a", "b", "ab", "▁a"]
    merges = [("▁", "a"), ("a", "b")]
    bpe = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, unk_token="<unk>")
    found = {key.split(".")[-1]: value for key, value in vocabulary(tokenizer, 7).items()}
    assert (found["model"], found["add_space_prefix"]) == ("llama", True)
    assert found["scores"][6] > found["scores"][5] > found["scores"][4]
    assert found["token_type"][:3] == [
        gguf.TokenType.UNKNOWN,
        gguf.TokenType.BYTE,
        gguf.TokenType.NORMAL,
    ]


def test_a_size_budget_holds_for_the_file(words, out, tmp_path):
    made(words, out, export_to="gguf", target_size="560kB", effort=None, **tiny.calibration())
    file = compress.export(out, tmp_path / "m.gguf", format="gguf")
    assert 535_000 < file.stat().st_size <= 560_000
    assert len(set(types_in(file).values())) > 2


def test_a_size_budget_gives_a_blocks_experts_one_type(words, out, tmp_path):
    options = {"export_to": "gguf", "target_bits": 5.2, "effort": None} | tiny.calibration()
    made(words, out, "mixtral", {}, **options)
    assert len(set(types_in(compress.export(out, tmp_path / "m.gguf", format="gguf")).values())) > 2


def test_what_it_cannot_hold_is_refused_with_the_command_that_works(words, out, tmp_path):
    made(words, out, settings={}, scheme="NF4")
    command = "compress run MODEL -o OUT --scheme Q4_K_M --export-to gguf"
    with pytest.raises(compress.CompressError, match=rf"model\.layers\.0.* 11 more .*{command}"):
        compress.export(out, tmp_path / "m.gguf", format="gguf")
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("family", "settings", "options", "message"),
    [
        ("gpt_neox", {}, {}, "gpt_neox"),
        ("llama", {"hidden_act": "relu"}, {}, "activation, ReLU"),
        ("gemma2", {"head_dim": 16}, {}, "query_pre_attn_scalar"),
        ("qwen2_moe", {"norm_topk_prob": True}, {}, "norm_topk_prob"),
        ("qwen2_moe", {"mlp_only_layers": [0]}, {}, "blocks without experts"),
        ("mixtral", {}, {"ignore": "experts.up.1"}, "need one format"),
        ("llama", {}, {"rotate": True}, "leave out rotation"),
        ("llama", {}, {"kv": "int4", "scheme": "Q4_0"}, "no int4 cache"),
    ],
)
def test_the_plan_refuses_early(family, settings, options, message, words, out):
    with pytest.raises(compress.CompressError, match=message):
        made(words, out, family, settings, export_to="gguf", dry_run=True, **options)


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(source, out):
    with pytest.raises(compress.CompressError, match="would cut text differently"):
        compress.run(source, out, export_to="gguf", dry_run=True)


@pytest.mark.parametrize(
    ("rule", "whole_words", "name"),
    [
        (CL100K, False, "dbrx"),
        (CL100K, True, "llama-bpe"),
        (CL100K.replace("{1,3}", ""), False, "qwen2"),
        (CL100K.replace("{1,3}", "{1,2}"), False, None),
    ],
)
def test_a_splitter_is_found_by_what_it_does(rule, whole_words, name):
    """OLMo spells the split as what is kept, and the endings in its own way."""
    split = pre_tokenizers.Split(Regex(rule), "removed", invert=True)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    assert find_splitter(pre_tokenizers.Sequence([split, to_bytes]), whole_words) == name


def test_a_tokenizer_that_rewrites_text_is_refused(words):
    changed = copy.deepcopy(words)
    changed.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase()])
    with pytest.raises(compress.CompressError, match="Lowercase normalizer"):
        vocabulary(changed, tiny.VOCABULARY)


def test_chat_settings_come_from_every_place(words, out, tmp_path, caplog):
    source = tmp_path / "source"
    tiny.model(eos_token_id=[1, 5]).save_pretrained(source)
    words.save_pretrained(source)
    (source / "chat_template.jinja").unlink()
    templates = {"default": "A{{ messages }}", "tool_use": "B{{ tools }}"}
    (source / "chat_template.json").write_text(json.dumps({"chat_template": templates}))
    (source / "generation_config.json").write_text('{"eos_token_id": [7, 9], "top_k": 3}')
    compress.run(source, out, scheme="Q8_0", effort="fast")
    file = compress.export(out, tmp_path / "m.gguf", format="gguf")

    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    assert fields["tokenizer.chat_template"] == templates["default"]
    assert fields["tokenizer.chat_template.tool_use"] == templates["tool_use"]
    assert [fields[f"tokenizer.ggml.{p}_token_id"] for p in ("eos", "eot", "eom")] == [1, 5, 9]
    assert f"may not stop at {words.convert_ids_to_tokens(7)}" in caplog.text
    modelfile = (tmp_path / "Modelfile").read_text()
    assert (modelfile.count("PARAMETER stop"), "top_k 3" in modelfile) == (4, True)
