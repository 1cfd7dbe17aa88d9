"""Real embedders, and a tiny reranker, in llama.cpp."""

import pytest
import torch
import transformers as hf
from engines import post
from engines.families import TEXT
from engines.llama_cpp import llama_server

import compress

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", MULTILINGUAL]
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "initializer_range": 0.1}
TOKENIZERS = ["google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"]
TOKENIZERS += ["FacebookAI/roberta-base"]


def exported(model, out, **options):
    compress.run(model, out, scheme="Q8_0", export_to="gguf", **options)
    return compress.export(out, out.with_suffix(".gguf"), format="gguf")


def tiny_like(name, auto=hf.AutoModel, **changes):
    config = hf.AutoConfig.from_pretrained(name)
    config.update(TINY | changes)
    torch.manual_seed(0)
    return auto.from_config(config).eval()


@pytest.mark.parametrize("name", EMBEDDERS + TOKENIZERS)
@torch.no_grad()
def test_an_embedder(name, out):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    if name in EMBEDDERS:
        file = exported(name, out)
    else:
        file = exported(tiny_like(name), out, tokenizer=tokenizer)
    inputs = tokenizer(TEXT, return_tensors="pt")
    expected = compress.load(out, expand=True)(**inputs).last_hidden_state[0].mean(0)
    with llama_server(file, "--embeddings") as server:
        assert server.tokens(TEXT) == inputs.input_ids[0].tolist()
        found = post(server.client, "/v1/embeddings", input=TEXT)["data"][0]["embedding"]
    assert torch.cosine_similarity(torch.tensor(found), expected, 0) > 0.999


@torch.no_grad()
def test_a_reranker(out):
    name, documents = "FacebookAI/xlm-roberta-base", [TEXT, "Es regnet.", "No."]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = tiny_like(name, hf.AutoModelForSequenceClassification, num_labels=1)
    file = exported(model, out, tokenizer=tokenizer)
    pairs = tokenizer(["Will it rain?"] * 3, documents, padding=True, return_tensors="pt")
    expected = compress.load(out, expand=True)(**pairs).logits[:, 0]
    with llama_server(file, "--reranking") as server:
        results = post(server.client, "/rerank", query="Will it rain?", documents=documents)
    found = {each["index"]: each["relevance_score"] for each in results["results"]}
    assert [found[index] for index in range(3)] == pytest.approx(expected.tolist(), abs=0.02)
