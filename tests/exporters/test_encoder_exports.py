"""Encoders as ONNX, which ONNX Runtime runs here, and as GGUF. tests/engines runs that."""

import json

import gguf
import onnx
import onnxruntime
import pytest
import tiny
import torch
import transformers as hf

import compress

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.1, "vocab_size": tiny.VOCABULARY}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "rain", "##ing"]


def bert(kind=hf.BertModel):
    torch.manual_seed(0)
    return kind(hf.BertConfig(**SIZES)).eval()


def in_onnx_runtime(checkpoint, inputs):
    """Its outputs, and the operators of its graph."""
    file = compress.export(checkpoint, checkpoint.with_name("onnx"), format="onnx") / "model.onnx"
    assert str(checkpoint.parent).encode() not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return torch.from_numpy(found), {node.op_type for node in onnx.load(file).graph.node}


@torch.no_grad()
def test_an_embedder_in_onnx_runtime(tmp_path, out):
    steps = [
        {"scheme": "W4A16_ASYM", "group_size": 32},
        {"scheme": "W8A8", "targets": ["query", "key", "value"]},
        {"scheme": "W8A16", "targets": ["intermediate.dense"]},
    ]
    source = tiny.save(tmp_path / "source", bert())
    compress.run(source, out, recipe={"steps": steps}, export_to="onnx", **tiny.calibration())
    mask = torch.arange(19) < torch.tensor([[19], [4], [11]])
    inputs = {"input_ids": tiny.ids(3, 19), "attention_mask": mask.long()}
    found, operators = in_onnx_runtime(out, inputs)
    assert {"MatMulNBits", "MatMulIntegerToFloat"} <= operators
    expected, original = (model(**inputs)[0][mask] for model in (compress.load(out), bert()))
    assert tiny.relative_error(found[mask], expected) < tiny.relative_error(original, expected) / 4


@pytest.mark.exhaustive
@torch.no_grad()
def test_convolutions_in_onnx_runtime(tmp_path, out):
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1], num_labels=5)
    hf.ResNetForImageClassification(config).save_pretrained(tmp_path / "source")
    compress.run(tmp_path / "source", out, export_to="onnx")
    inputs = {"pixel_values": torch.randn(3, 3, 224, 224)}
    found, _ = in_onnx_runtime(out, inputs)
    assert tiny.relative_error(found, compress.load(out, expand=True)(**inputs).logits) < 1e-3


def test_onnx_refuses_decoders_and_other_formats_before_any_work(source, tmp_path, out):
    with pytest.raises(compress.CompressError, match="has no decoders"):
        compress.run(source, out, export_to="onnx")
    with pytest.raises(compress.CompressError, match="onnx can't hold"):
        compress.run(tiny.save(tmp_path / "bert", bert()), out, scheme="NF4", export_to="onnx")
    assert not out.exists()


def saved_with_word_pieces(folder, model, *modules):
    model.save_pretrained(folder)
    hf.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in modules:
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def test_an_embedder_as_gguf(tmp_path, out):
    source = saved_with_word_pieces(tmp_path / "s", bert(), ("Pooling", {"pooling_mode": "cls"}))
    compress.run(source, out, scheme="Q4_0", export_to="gguf")
    file = gguf.GGUFReader(compress.export(out, tmp_path / "m.gguf", format="gguf"))
    assert file.fields["bert.pooling_type"].contents() == gguf.PoolingType.CLS
    assert file.fields["tokenizer.ggml.tokens"].contents()[4:8] == ["[MASK]", "▁a", "▁rain", "ing"]
    up = next(each for each in file.tensors if each.name == "blk.0.ffn_up.weight")
    assert up.tensor_type == gguf.GGMLQuantizationType.Q4_0
    expected = compress.load(out).encoder.layer[0].intermediate.dense.dequantize()
    assert torch.from_numpy(gguf.dequantize(up.data, up.tensor_type)).equal(expected)


def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, out):
    source = saved_with_word_pieces(tmp_path / "a", bert(hf.BertForSequenceClassification))
    with pytest.raises(compress.CompressError, match="no token types: use --format onnx"):
        compress.run(source, out, export_to="gguf")
    source = saved_with_word_pieces(tmp_path / "b", bert(), ("Pooling", {"pooling_mode": "max"}))
    compress.run(source, out, scheme="Q8_0")
    with pytest.raises(compress.CompressError, match="only takes the mean"):
        compress.export(out, tmp_path / "m.gguf", format="gguf")
