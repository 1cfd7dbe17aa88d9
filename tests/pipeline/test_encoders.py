"""Convolutions, shared embeddings, targets and recovery, for models that don't continue text."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from PIL import Image
from torch import nn

import compress
from compress.formats import Dense
from compress.models.blockwise.prefix import trace_route
from compress.models.modules.convolution import PackedConv2d, as_matrix
from compress.models.modules.packed import PackedEmbedding
from compress.models.trace.structure import find_structure
from compress.recover import encoders

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": tiny.VOCABULARY, "num_hidden_layers": 2, "initializer_range": 0.2}
CALIBRATION = {"calib": tiny.texts(64, 16), "samples": 8, "seq_len": 64}
SCORED = tiny.texts(24, 16, seed=1)


def saved(folder, cls, config):
    torch.manual_seed(0)
    return tiny.save(folder / "source", cls(config))


def t5():
    ids = {"pad_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 0}
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 3, "num_heads": 2}
    return hf.T5Config(vocab_size=tiny.VOCABULARY, num_decoder_layers=1, **sizes | ids)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """Its folder, and some images."""
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2], "image_size": 32}
    config = hf.ResNetConfig(**sizes, num_labels=100)
    source = saved(tmp_path_factory.mktemp("resnet"), hf.ResNetForImageClassification, config)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (source / "preprocessor_config.json").write_text(json.dumps(settings))
    pixels = np.random.default_rng(0).integers(256, size=(24, 4, 4, 3), dtype=np.uint8)
    return source, list(map(Image.fromarray, pixels))


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": (3, 2), "padding": (2, 1), "stride": (2, 1), "dilation": (1, 3)},
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_packed_convolution_is_torch_s(window, layout):
    dense, x = nn.Conv2d(8, 12, **window), torch.randn(2, 8, 7, 9).to(memory_format=layout)
    weight = Dense.holding(as_matrix(dense.weight.detach()).contiguous())
    packed = PackedConv2d(weight.format, torch.float32, dense).hold(weight, torch.device("cpu"))
    torch.testing.assert_close(packed(x), dense(x))
    torch.testing.assert_close(packed(x[0]), dense(x[0]))
    assert packed(x).is_contiguous(memory_format=layout)
    packed.unpack()
    assert type(packed) is nn.Conv2d
    assert packed.weight.equal(dense.weight)


def test_convolutions_are_calibrated_packed_and_exported(resnet, tmp_path, out):
    source, images = resnet
    compress.run(source, out, scheme="W3A16", calib=images[:16])
    compress.run(source, tmp_path / "plain", scheme="W3A16")
    calibrated, plain = compress.evaluate(out, tmp_path / "plain", text=images[16:]).models
    assert calibrated.kl < plain.kl / 2

    model = hf.AutoModelForImageClassification.from_pretrained(out)
    assert sum(isinstance(module, PackedConv2d) for module in model.modules()) == 11
    assert "classifier.1" in compress.inspect(out).manifest.formats
    dense = compress.export(out, tmp_path / "dense", format="dense")
    x = torch.randn(2, 3, 32, 32)
    for other in (type(model).from_pretrained(dense), compress.load(out, expand=True)):
        assert tiny.relative_error(tiny.logits(model, x), tiny.logits(other, x)) < 0.05


def test_a_convolutional_network_meets_a_size_and_recovers(resnet, out):
    source, images = resnet
    recipe = {"target": {"bits": 4, "trellis": False}, "steps": [{"kind": "recover", "epochs": 1}]}
    report = compress.run(source, out, recipe=recipe, calib=images, samples=8).report
    assert 3.8 < report.bits_per_weight <= 4
    assert report.recovery.steps == 2


def test_the_route_shows_which_blocks_follow_each_other():
    model = hf.T5ForConditionalGeneration(t5()).eval()
    route = trace_route(model, find_structure(model).blocks)
    assert route.linked == {"encoder.block.1", "encoder.block.2"}
    assert route.alike == {"encoder.block.2"}  # The first block makes the position bias.


def test_an_embedding_that_several_modules_share_is_packed_once(tmp_path, out):
    source = saved(tmp_path, hf.T5ForConditionalGeneration, t5())
    compress.run(source, out)
    model, original = (hf.AutoModelForSeq2SeqLM.from_pretrained(each) for each in (out, source))
    tables = [module for module in model.modules() if isinstance(module, PackedEmbedding)]
    assert len(tables) == 3
    assert {table.kernel for table in tables} == {model.lm_head.kernel}
    inputs = {"input_ids": tiny.ids(), "decoder_input_ids": tiny.ids()}
    with torch.no_grad():
        assert tiny.relative_error(model(**inputs).logits, original(**inputs).logits) < 0.03
        encoder = hf.T5EncoderModel.from_pretrained(out)
        assert encoder(tiny.ids())[0].equal(model.encoder(tiny.ids())[0])
    model.resize_token_embeddings(tiny.VOCABULARY + 8)
    assert model(**inputs).logits.shape[-1] == tiny.VOCABULARY + 8


def test_an_embedder_gets_the_smallest_size_with_a_cosine(tmp_path, out):
    source = saved(tmp_path, hf.BertModel, hf.BertConfig(**TEXT | {"num_hidden_layers": 1}))
    recipe = {"target": {"max_kl": 0.002, "trellis": False}}
    report = compress.run(source, out, recipe=recipe, **CALIBRATION).report
    assert report.held_out_kl <= 0.002
    assert report.bits_per_weight < 7
    (score,) = compress.evaluate(out, text=SCORED).models
    assert 1 - score.pooled_cosine == pytest.approx(report.held_out_kl, rel=0.5)
    with pytest.raises(compress.CompressError, match="takes the place of --max-kl"):
        compress.run(source, tmp_path / "other", min_cosine=0.9, max_kl=1)


def test_recovery_trains_a_classifier_on_features_and_labels(tmp_path, out, monkeypatch):
    source = saved(tmp_path, hf.BertForSequenceClassification, hf.BertConfig(**TEXT))
    seen, cross_entropy = [], encoders.cross_entropy

    def noting(logits, labels, **options):
        seen.extend(labels.tolist())
        return cross_entropy(logits, labels, **options)

    monkeypatch.setattr(encoders, "cross_entropy", noting)
    rows = [{"text": t, "label": ["LABEL_1", ""][i % 2]} for i, t in enumerate(tiny.texts(256, 16))]
    steps = [{"prune": "2:4"}, {"scheme": "W8A8"}, {"kind": "recover", "learning_rate": 0.02}]
    options = {"recipe": {"steps": steps}, "calib": rows, "samples": 8, "seq_len": 64}
    recovery = compress.run(source, out, **options).report.recovery
    assert recovery.kl < recovery.kl_before
    assert set(seen) == {1, -1}


@pytest.mark.parametrize("family", ["clip", "patchtst"])
def test_lossless_coding_takes_any_model(family, tmp_path, out):
    vision = SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    settings = {
        "clip": {
            "text_config": TEXT | {"bos_token_id": 0, "eos_token_id": 1},
            "vision_config": vision,
        },
        "patchtst": {"d_model": 32, "ffn_dim": 64, "num_hidden_layers": 1},
    }
    original = hf.AutoModel.from_config(hf.AutoConfig.for_model(family, **settings[family]))
    original.save_pretrained(source := tmp_path / "source")
    with pytest.raises(compress.CompressError, match="--entropy alone"):
        compress.run(source, out)
    assert "Size" in str(compress.run(source, out, entropy=True))
    torch.testing.assert_close(
        compress.load(out).state_dict(), original.state_dict(), rtol=0, atol=0
    )


def test_the_card_of_a_sentence_model_shows_its_own_library(tmp_path, out):
    source = saved(tmp_path, hf.BertForSequenceClassification, hf.BertConfig(**TEXT))
    (source / "README.md").write_text("---\nlibrary_name: sentence-transformers\n---\n")
    card = (compress.run(source, out).path / "README.md").read_text()
    assert "library_name: sentence-transformers" in card
    assert "import compress\nfrom sentence_transformers import CrossEncoder" in card
