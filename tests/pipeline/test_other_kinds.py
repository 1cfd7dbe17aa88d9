"""Encoders, encoder-decoders, vision, speech, towers and recurrent layers."""

import numpy as np
import pytest
import soundfile
import tiny
import torch
import transformers as hf
from PIL import Image

import compress
from compress.eval import speed, throughput, timing
from compress.models.modules.packed import PackedLinear
from compress.pipeline.layerwise.driver import Compressor

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "initializer_range": 0.1}
TEXT = SMALL | {"vocab_size": tiny.VOCABULARY}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
T5 = hf.T5Config(vocab_size=tiny.VOCABULARY, d_model=32, d_kv=16, d_ff=64, num_layers=2, **IDS)
WHISPER = hf.WhisperConfig(
    **{f"{side}coder_{n}": 2 for side in ("en", "de") for n in ("layers", "attention_heads")},
    **{"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "d_model": 32, "vocab_size": 272} | IDS,
    max_source_positions=50,
    max_target_positions=16,
    begin_suppress_tokens=None,
)
KINDS = {
    "classifier": (hf.AutoModelForSequenceClassification, hf.BertConfig(**TEXT), "top1_agreement"),
    "masked": (hf.AutoModelForMaskedLM, hf.BertConfig(**TEXT), "top1_agreement"),
    "encoder": (hf.AutoModel, hf.BertConfig(**TEXT), "cosine"),
    "t5": (hf.AutoModelForSeq2SeqLM, T5, "top1_agreement"),
    "vit": (hf.AutoModelForImageClassification, hf.ViTConfig(**VISION), "top1_agreement"),
    "whisper": (hf.AutoModelForSpeechSeq2Seq, WHISPER, "top1_agreement"),
}


def saved(kind, folder):
    """A model's folder, and some inputs of its kind."""
    auto, config, _ = KINDS[kind]
    torch.manual_seed(0)
    source = tiny.save(folder / "source", auto.from_config(config))
    draw, media = np.random.default_rng(0), folder / "media"
    (media / "LABEL_1").mkdir(parents=True)
    for index in range(6):
        pixels = draw.integers(256, size=(40, 50, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(media / "LABEL_1" / f"{index}.PNG")
        soundfile.write(media / f"{index}.wav", draw.normal(size=(6000, 2)) / 9, 8000)
    if kind == "vit":
        size = {"height": 32, "width": 32}
        config = {"image_processor_type": "ViTImageProcessor", "size": size}
        (source / "preprocessor_config.json").write_text(repr(config).replace("'", '"'))
    if kind == "whisper":
        hf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(source)
    return source, media if kind in ("vit", "whisper") else tiny.texts(6, 40)


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedLinear)]


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_calibrated_loaded_by_its_own_class_and_scored(kind, tmp_path, out):
    (source, inputs), (auto, _, measure) = saved(kind, tmp_path), KINDS[kind]
    result = compress.run(source, out, scheme="W8A16", calib=inputs, samples=6, seq_len=64)
    assert not any("no calibration" in str(layer.notes) for layer in result.report.layers)

    model = auto.from_pretrained(out)
    assert type(model) is type(compress.load(out))
    assert len(packed_names(model)) >= (32 if kind in ("t5", "whisper") else 12)
    (score,) = compress.evaluate(out, text=inputs).models
    assert getattr(score, measure) > 0.9
    assert 0 < (1 - score.cosine if kind == "encoder" else score.kl) < 2e-3
    dense = compress.export(out, tmp_path / "dense", format="dense")
    assert not auto.from_pretrained(dense, output_loading_info=True)[1]["missing_keys"]


def test_an_encoder_loads_with_another_head_or_none(tmp_path):
    for kind, other in (("classifier", "encoder"), ("encoder", "classifier")):
        compress.run(saved(kind, tmp_path / kind)[0], out := tmp_path / f"{kind}-out")
        own, changed = (KINDS[k][0].from_pretrained(out).base_model for k in (kind, other))
        assert len(packed_names(changed)) == 12
        assert torch.equal(own(tiny.ids())[0], changed(tiny.ids())[0])


@pytest.mark.parametrize("options", [{}, {"effort": "fast"}, {"method": "rtn"}])
def test_without_data_the_default_is_8_bits(options, tmp_path, out):
    source, audio = saved("whisper", tmp_path)

    def widths(**others):
        plan = compress.run(source, out, dry_run=True, **options | others).plan
        return {format.bits for name, format in plan.formats.items() if ".layers." in name}

    assert widths() == {8}
    assert widths(scheme="W4A16") == widths(calib=audio) == {4}


def test_labels_give_an_accuracy_and_a_gate(cli, tmp_path, out):
    source, _ = saved("classifier", tmp_path)
    compress.run(source, out, scheme="W2A16")
    (file := tmp_path / "rows.csv").write_text("Text;Label\ngood;1\n\nbad;LABEL_0\n")
    assert compress.evaluate(out, text=file).baseline.accuracy in (0, 0.5, 1)
    status, printed, _ = cli("eval", out, "--text", file, "--max-kl", "1e-9")
    assert (status, "Accuracy" in printed) == (3, True)


def test_two_stacks_resume_to_the_same_bytes(tmp_path, out, monkeypatch):
    source, inputs = saved("t5", tmp_path)
    options = {"calib": inputs, "samples": 4, "seq_len": 64}
    whole, compress_block = (
        compress.run(source, tmp_path / "whole", **options),
        Compressor._compress_block,
    )

    def interrupted(self, index, part):
        if index == 3:
            raise KeyboardInterrupt
        compress_block(self, index, part)

    with monkeypatch.context() as patch:
        patch.setattr(Compressor, "_compress_block", interrupted)
        with pytest.raises(KeyboardInterrupt):
            compress.run(source, out, **options)
    assert tiny.contents(compress.run(source, out, **options).path) == tiny.contents(whole.path)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("vit", {"calib": __file__}, "takes images"),
        ("vit", {"calib": [__file__]}, "cannot be read as images"),
        ("encoder", {"method": "gptq"}, "give --calib some text"),
        ("encoder", {"calib": [" "]}, "has no text"),
        ("t5", {"calib": ["a"], "prune": "width:0.5"}, "causal language models"),
        ("classifier", {"calib": ["a"], "min_cosine": 0.9}, "without a head"),
        ("t5", {"kv": "int4"}, "causal language models"),
    ],
)
def test_what_does_not_suit_it_is_refused(kind, options, message, tmp_path, out):
    with pytest.raises(compress.CompressError, match=message):
        compress.run(saved(kind, tmp_path)[0], out, **options)


def test_a_vision_language_model_keeps_its_tower(tmp_path, out):
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**TEXT),
        image_token_index=270,
    )
    original = hf.AutoModelForImageTextToText.from_config(config).eval()
    source = tiny.save(tmp_path / "source", original)
    compress.run(source, out, scheme="W8A16", **tiny.calibration())

    model = hf.AutoModelForImageTextToText.from_pretrained(out)
    assert len(packed_names(model)) == 15
    ids = torch.cat([torch.full((1, 16), 270), tiny.ids(1)], 1)
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 32, 32)}
    assert tiny.relative_error(model(**inputs).logits, original(**inputs).logits) < 0.05
    assert model.generate(**inputs, max_new_tokens=2, min_new_tokens=2).shape == (1, 42)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_a_hybrid_keeps_its_recurrent_layers(family, settings, tmp_path, out):
    original = tiny.model(family, **settings)
    source = tiny.save(tmp_path / "source", original)
    compress.run(source, out, scheme="W8A16", **tiny.calibration(samples=2, seq_len=32))
    packed, options = compress.load(out), {"max_new_tokens": 4, "do_sample": False}
    assert tiny.typical_error(packed, original) < 0.05
    assert packed.generate(tiny.ids(), **options).equal(
        packed.generate(tiny.ids(), use_cache=False, **options)
    )


def test_commands_for_language_models_say_so(cli, tmp_path, out):
    compress.run(saved("classifier", tmp_path)[0], out)
    assert cli("inspect", out, "--verify")[0] == 0
    status, _, error = cli("generate", out, "a")
    assert (status, "no causal language model" in error) == (2, True)


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [("encoder", "4 to 32 tokens"), ("vit", "32×32 pixels"), ("whisper", "100 frames, and 3 new")],
)
def test_it_is_timed_beside_its_original(kind, inputs, tmp_path, out, monkeypatch):
    monkeypatch.setattr(throughput, "LEAST_SECONDS", 0.01)
    monkeypatch.setattr(speed, "_measure_apart", lambda s, work: timing.measure(str(s.path), work))
    compress.run(saved(kind, tmp_path)[0], out)
    result = compress.bench(out, batch_size=[1, 4], prompt_tokens=32, new_tokens=3, repeats=1)
    for score in (result.model, result.baseline):
        one, four = score.throughput
        assert (one.batch_size, one.inputs.startswith(inputs)) == (1, True)
        assert four.inputs_per_second == pytest.approx(4 / four.batch_seconds)
    assert inputs in str(result)


def test_speech_is_scored_by_its_words_and_against_given_transcripts(tmp_path, out):
    source, audio = saved("whisper", tmp_path)
    lively = hf.WhisperConfig(**WHISPER.to_dict() | {"init_std": 0.5})
    tiny.save(source, hf.AutoModelForSpeechSeq2Seq.from_config(lively))
    (audio / "0.TXT").write_text("Words that it never says.")
    (audio / "metadata.csv").write_text("File_Name;Transcription\n\n1.wav;nor these\n")
    compress.run(source, out, scheme="W2A16")
    report = compress.evaluate(out, source, text=audio, max_wer=0.01, max_drop=0.9)
    damaged, same = report.models
    assert (report.baseline.wer, same.wer, same.cer) == (0, 0, 0)
    assert min(damaged.wer, damaged.cer) > 0.01
    assert same.answers == report.baseline.answers != damaged.answers
    assert same.reference_wer >= 1
    assert "4 examples have no given transcript" in str(report)
    assert ["--max-wer" in failure for failure in report.failed_gates] == [True]
