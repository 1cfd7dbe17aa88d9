"""Images, embedders, rerankers and adapters."""

import base64
import copy
import io
import json
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import peft
import pytest
import tiny
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from serving import HELLO, chat, send, serving

import compress
from compress.serve.opening import open_served

TEXTS = ["A short one", "A text that is a good deal longer than the others", "é"]
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "initializer_range": 0.3}


def served(folder, **options):
    return serving(open_served(str(folder), device="cpu", **options))


def data_url(image, cut=None):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()[:cut]).decode()


def about(url, text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A client, the model and the processor of a LLaVA."""
    folder = tmp_path_factory.mktemp("llava")
    processor = tiny.save_llava(folder / "in")
    out = compress.run(folder / "in", folder / "out", effort="fast").path
    with served(out) as client:
        yield client, compress.load(out), processor


def test_replies_about_images_are_those_of_generate(seeing):
    client, model, processor = seeing
    images = [Image.new("RGB", (20, 30), colour) for colour in ("red", "blue")]
    inputs = [processor(text="<image>What is it?:", images=i, return_tensors="pt") for i in images]
    inputs.append(processor(text="Hello:", return_tensors="pt"))
    written = [
        model.generate(**each, max_new_tokens=12)[0, each.input_ids.shape[1] :] for each in inputs
    ]
    expected = processor.batch_decode(written, skip_special_tokens=True)
    assert len(set(expected)) == 3
    with ThreadPoolExecutor(3) as pool:
        asked = [*(about(data_url(image)) for image in images), HELLO]
        replies = list(pool.map(lambda messages: chat(client, messages=messages), asked))
    assert [reply.choices[0].message.content for reply in replies] == expected
    image = {"type": "input_image", "image_url": data_url(images[0])}
    content = [image, {"type": "input_text", "text": "What is it?"}]
    asked = {"input": [{"role": "user", "content": content}], "max_output_tokens": 12}
    assert client.responses.create(model="m", **asked).output_text == expected[0]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (lambda client: f"{client.base_url}image.png", "fetches no URL"),
        (lambda _: "image.png", "fetches no URL"),
        (lambda _: "data:image/png;base64,a", "not base64"),
        (lambda _: "data:image/png;base64,AAAA", "no PNG"),
        (lambda _: data_url(Image.effect_noise((64, 64), 50), cut=200), "damaged"),
        (lambda _: data_url(Image.new("1", (7000, 7000))), "pixels"),
        (lambda _: data_url(Image.new("1", (20_000, 10_000))), "pixels"),
        (lambda _: data_url(Image.new("1", (100_000, 1))), "times as"),
    ],
)
def test_a_bad_image_is_named(seeing, url, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(seeing[0], messages=about(url(seeing[0])))


def test_a_placeholder_without_an_image_and_too_many_images_at_once(seeing, monkeypatch):
    url = data_url(Image.new("RGB", (8, 8)))
    with pytest.raises(openai.BadRequestError):
        chat(seeing[0], messages=about(url, "<image>"))
    monkeypatch.setattr("compress.serve.prompts.MOST_MEDIA_BYTES", 0)
    endless = {"max_tokens": None, "extra_body": {"ignore_eos": True}, "n": 32}
    with chat(seeing[0], messages=about(url), stream=True, **endless):
        assert send(seeing[0], "chat/completions", json={"messages": about(url)}).status_code == 503


def bert(kind, **changes):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=272, max_position_embeddings=64, **SMALL | changes)
    return kind(config).eval()


def with_modules(folder, *modules):
    """Writes a sentence embedder's modules.json, from the kind and the config of each module."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, config in modules:
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config))
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
    (folder / "modules.json").write_text(json.dumps(listed))


@torch.no_grad()
def states(model):
    return [model.base_model(torch.tensor([tiny.tokenizer().encode(t)]))[0][0] for t in TEXTS]


def embed(client, input=TEXTS, **options):
    made = client.embeddings.create(
        model="m", input=input, **{"encoding_format": "float"} | options
    )
    return np.array([each.embedding for each in made.data])


def test_an_encoder_gives_means_of_unit_length(tmp_path):
    source = tiny.save(tmp_path / "in", bert(transformers.BertForMaskedLM))
    out = compress.run(source, tmp_path / "out", scheme="W8A16", effort="fast").path
    means = torch.stack([each.mean(0) for each in states(compress.load(out))])
    expected = torch.nn.functional.normalize(means).numpy()
    with served(out) as client:
        assert embed(client) == pytest.approx(expected, abs=1e-3)
        assert embed(client, tiny.tokenizer().encode(TEXTS[0])) == pytest.approx(
            expected[:1], abs=1e-3
        )
        shorter = torch.nn.functional.normalize(means[:, :8]).numpy()
        assert embed(client, dimensions=8) == pytest.approx(shorter, abs=1e-3)
        packed = send(
            client, "embeddings", json={"input": TEXTS, "encoding_format": "base64"}
        ).json()
        first = np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4")
        assert (first.tolist(), packed["usage"]["prompt_tokens"]) == (embed(client)[0].tolist(), 62)
        cut = embed(client, "x" * 99_999, extra_body={"truncate": True})
        assert cut == pytest.approx(embed(client, "x" * 64))
        for input, message in (("x" * 65, "context of 64"), ("", "empty"), ([999], "out of range")):
            with pytest.raises(openai.BadRequestError, match=message):
                embed(client, input)
        with pytest.raises(openai.BadRequestError, match="use /v1/embeddings"):
            chat(client)


def test_a_sentence_embedders_modules_are_followed(tmp_path):
    model, weight = bert(transformers.BertModel), torch.randn(5, 64)
    pooling = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    dense = {"activation_function": "torch.nn.modules.activation.Tanh"}
    with_modules(tiny.save(tmp_path, model), ("Pooling", pooling), ("Dense", dense))
    save_file({"linear.weight": weight}, tmp_path / "Dense" / "model.safetensors")
    pooled = torch.stack([torch.cat([each[0], each.mean(0)]) for each in states(model)])
    with served(tmp_path) as client:
        assert embed(client) == pytest.approx((pooled @ weight.T).tanh().numpy(), abs=1e-4)


def test_a_decoder_with_a_pooling_is_an_embedder(tmp_path):
    with_modules(tiny.save(tmp_path), ("Pooling", {"pooling_mode": "lasttoken"}))
    expected = torch.stack([each[-1] for each in states(tiny.model())])
    with served(tmp_path) as client:
        assert embed(client) == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_reranker_sorts_by_the_scores_of_pairs(tmp_path):
    model = bert(transformers.BertForSequenceClassification, num_labels=1)
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    config["model_input_names"] = tokenizer.model_input_names
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with torch.no_grad():
        pairs = [tokenizer("Which?", text, return_tensors="pt") for text in TEXTS]
        scores = [float(model(**pair).logits.sigmoid()) for pair in pairs]
    best = sorted(range(3), key=lambda index: -scores[index])[:2]
    with served(tmp_path) as client:
        asked = {"query": "Which?", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 2}
        results = send(client, "rerank", json=asked).json()["results"]
    assert [(r["index"], r["document"]["text"]) for r in results] == [(i, TEXTS[i]) for i in best]
    assert [r["relevance_score"] for r in results] == pytest.approx(
        [scores[i] for i in best], abs=1e-4
    )


def test_an_adapter_is_served_on_its_packed_base(source, checkpoint, tmp_path):
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(tiny.model(), settings).save_pretrained(tmp_path)
    ids = tiny.tokenizer().apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    # Stray bytes would all be decoded alike, so only letters are written.
    bias = dict.fromkeys(tiny.tokenizer().encode(string.ascii_letters), 100.0)

    def text(model):
        options = {"max_new_tokens": 12, "sequence_bias": {(i,): by for i, by in bias.items()}}
        written = model.generate(torch.tensor([ids]), **options)[0, len(ids) :]
        return tiny.tokenizer().decode(written, skip_special_tokens=True)

    with served(tmp_path, base=str(checkpoint)) as client:
        reply = chat(client, logit_bias=bias).choices[0].message.content
    assert (
        reply == text(compress.load(tmp_path, base=checkpoint)) != text(compress.load(checkpoint))
    )
