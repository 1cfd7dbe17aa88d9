"""The native encoder step, behind a model's ordinary `forward`."""

import copy
import inspect
import pickle

import pytest
import tiny
import torch
import transformers as hf

import compress
from compress.arch.encoders import (
    ENCODERS,
    WITH_DECODERS,
    describe_decoder,
    describe_encoder,
    encoder_of,
)
from compress.kernels.cpu import native
from compress.runtime.cross_forward import CrossForward
from compress.runtime.encoder import NativeCrossDecoder, NativeEncoder
from compress.runtime.encoder_forward import EncoderForward

pytestmark = pytest.mark.skipif(native is None, reason="the kernels were not built")

PAD = 1
SIZES = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2, "vocab_size": tiny.VOCABULARY}
SIZES |= {"pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 2}
STACKS = {f"{side}coder_{n}": 2 for side in ("en", "de") for n in ("layers", "attention_heads")}
STACKS |= {"encoder_ffn_dim": 50, "decoder_ffn_dim": 8, "init_std": 0.2}
T5 = {"d_kv": 16, "d_ff": 50, "num_decoder_layers": 2, "decoder_start_token_id": 0}
SPEECH = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embeddings": 4}
SETTINGS = {
    "distilbert": {"hidden_dim": 50, "activation": "relu"},
    "electra": {"embedding_size": 16, "hidden_act": "gelu_new"},
    "camembert": {"hidden_act": "silu"},
    "t5": T5,
    "mt5": T5 | {"feed_forward_proj": "gated-gelu"},
    "bart": STACKS,
    "whisper": STACKS | {"max_source_positions": 300, "decoder_start_token_id": 0},
    "wav2vec2": SPEECH | {"num_conv_pos_embedding_groups": 2, "do_stable_layer_norm": True},
} | {family: {"image_size": 24, "patch_size": 4} for family in ("vit", "deit", "dinov2")}
MEDIA = {"pixel_values": (3, 24, 24), "input_features": (80, 600), "input_values": (400,)}


def dense(family="bert", auto=hf.AutoModel, **changes):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SIZES | SETTINGS.get(family, {}) | changes)
    model = auto.from_config(config).eval().requires_grad_(False)
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector += 0.2 * torch.randn_like(vector)
    return model


def texts(lengths=(37, 1, 8, 20, 400)):
    ids = tiny.ids(len(lengths), max(lengths)) + 1
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids.where(mask, PAD), "attention_mask": mask.long()}


@pytest.fixture
def steps(monkeypatch):
    """The shapes of the batches that ran natively, apart from the check at the first call."""
    seen, run = [], NativeEncoder.run

    def noting(self, hidden, *args, **options):
        seen.extend([hidden.shape[:2]] if args else [])
        return run(self, hidden, *args, **options)

    monkeypatch.setattr(NativeEncoder, "run", noting)
    with torch.no_grad():
        yield seen


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    model = dense(auto=hf.AutoModelForSequenceClassification, hidden_size=64, num_hidden_layers=3)
    return compress.run(tiny.save(folder / "source", model), folder / "out").path


@pytest.mark.parametrize("family", ENCODERS)
def test_each_family_gives_what_its_modules_give(family, isa, steps):
    model = dense(family)
    encoder, name = encoder_of(model), model.main_input_name
    inputs = {name: torch.randn(2, *MEDIA[name])} if name in MEDIA else texts()
    expected = encoder(**inputs)[0]
    encoder.forward = EncoderForward(encoder, describe_encoder(model.config))
    found, real = encoder(**inputs)[0], inputs.get("attention_mask", torch.tensor(1)).bool()
    assert len(steps) == 1
    torch.testing.assert_close(found[real], expected[real], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "beams"), [(torch.float32, 2), (torch.bfloat16, 1)])
@pytest.mark.parametrize("family", WITH_DECODERS)
def test_each_decoder_writes_what_its_modules_write(family, dtype, beams, monkeypatch):
    is_speech = family == "whisper"
    auto = hf.AutoModelForSpeechSeq2Seq if is_speech else hf.AutoModelForSeq2SeqLM
    model = dense(family, auto, hidden_size=32).to(dtype)
    speech = {"input_features": torch.randn(2, *MEDIA["input_features"]).to(dtype)}
    options = {"max_new_tokens": 6, "num_beams": beams, "eos_token_id": None}
    options |= {
        "return_dict_in_generate": True,
        "output_logits": True,
        "begin_suppress_tokens": None,
    }
    options |= speech if is_speech else texts((9, 4))
    expected = hf.GenerationMixin.generate(model, **options).logits
    decoder, calls, step = model.base_model.decoder, [], NativeCrossDecoder.step
    decoder.forward = CrossForward(decoder, describe_decoder(model.config))
    decoder.forward.native()
    monkeypatch.setattr(NativeCrossDecoder, "step", lambda *a: calls.append(a) or step(*a))
    found = hf.GenerationMixin.generate(model, **options).logits
    assert len(calls) == 5
    # In BF16, a near tie can send the two different ways.
    count, limit = (6, 1e-4) if dtype == torch.float32 else (2, 0.05)
    assert tiny.relative_error(torch.cat(found[:count]), torch.cat(expected[:count])) < limit


def test_a_text_gets_the_same_bits_in_any_batch_and_padding_gets_zeros(classifier, steps):
    model, inputs = compress.load(classifier).bert, texts()
    together = model(**inputs).last_hidden_state
    assert model(inputs["input_ids"][3:4, :20])[0][0].equal(together[3, :20])
    assert not together[3, 20:].any()
    assert steps == [(5, 400), (1, 20)]
    assert compress.inspect(classifier, verify=True).why_not_native is None


def test_masked_words_and_padding_on_the_left_are_computed_as_the_modules_do(steps):
    model, inputs = dense(), {name: tensor.flip(1) for name, tensor in texts((9, 5)).items()}
    inputs["attention_mask"][0, 2:5] = 0
    expected = model(**inputs)[0]
    model.forward = EncoderForward(model, describe_encoder(model.config))
    words = inputs["input_ids"] != PAD
    torch.testing.assert_close(model(**inputs)[0][words], expected[words], atol=1e-4, rtol=1e-3)
    assert len(steps) == 1


def test_what_needs_the_modules_runs_them(classifier, steps):
    model, inputs = compress.load(classifier), texts((5, 3))
    assert len(model(**inputs, output_hidden_states=True).hidden_states) == 4
    model(inputs["input_ids"], torch.ones(2, 1, 5, 5, dtype=torch.bool).tril())
    with torch.enable_grad():
        assert model(**inputs).logits.requires_grad
    with model.bert.encoder.layer[1].output.register_forward_hook(lambda *args: 0 * args[2]):
        silenced = model(**inputs).logits
    assert not steps
    assert not model(**inputs).logits.allclose(silenced, atol=0.01)
    assert len(steps) == 1


def test_edits_copies_and_casts_are_followed(classifier, steps):
    model, inputs = compress.load(classifier), texts((5, 3))
    before = model(**inputs).logits
    assert "token_type_ids" in inspect.signature(model.bert.forward).parameters
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.bert.encoder.layer[2].output.LayerNorm.weight.data *= -1
    assert not model(**inputs).logits.allclose(before, atol=0.01)
    assert all(twin(**inputs).logits.equal(before) for twin in twins)
    assert twins[0].bfloat16()(**inputs).logits.dtype == torch.bfloat16
    assert len(steps) == 5


@torch.no_grad()
def test_the_tokens_that_receive_least_attention_are_pruned():
    model, ids = dense(attn_implementation="eager"), tiny.ids(1, 20)
    hidden, (first, second) = model.embeddings(ids), model.encoder.layer
    received = model(ids, output_attentions=True).attentions[0].sum((0, 1, 2))
    kept = torch.cat([torch.tensor([0]), 1 + received[1:].topk(7).indices]).sort().values
    expected = second(first(hidden)[:, kept])
    found = NativeEncoder(model, describe_encoder(model.config)).run(hidden, kept=[0.4, 0.4])
    torch.testing.assert_close(found[:, kept], expected, atol=1e-4, rtol=1e-3)


def test_pruning_nothing_changes_no_logit_and_pruning_is_scored(classifier, cli):
    with torch.no_grad():
        whole, none = (
            compress.load(classifier, prune_tokens=p)(**texts()).logits for p in (None, 0)
        )
    assert none.equal(whole)
    options = {"text": tiny.texts(4, 30)}
    kls = [compress.evaluate(classifier, prune_tokens=p, **options).models[0].kl for p in (0, 0.8)]
    assert kls[1] > 10 * kls[0]
    with pytest.raises(compress.CompressError, match="from 0 to under 1"):
        compress.load(classifier, prune_tokens=50)


@pytest.mark.parametrize(
    ("scheme", "error", "is_native"), [("W8A8", 0, True), ("W8A16", 0.1, False)]
)
def test_the_probe_tells_rounding_from_a_wrong_step(scheme, error, is_native, out, monkeypatch):
    """A deep model that quantizes activations turns a change of the last bits into a large one."""
    original, run = dense(num_hidden_layers=8, initializer_range=0.35), NativeEncoder.run
    compress.run(original, out, scheme=scheme, effort="fast", tokenizer=tiny.tokenizer())

    def inexact(self, hidden, **options):
        return run(self, hidden + 1e-4 * hidden.flip(-1), **options) * (1 + error)

    monkeypatch.setattr(NativeEncoder, "run", inexact)
    assert isinstance(compress.load(out).forward.native(), NativeEncoder) == is_native
