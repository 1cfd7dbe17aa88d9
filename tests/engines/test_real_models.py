"""The loss of real exports, in the engines and as we report it."""

from pathlib import Path

import pytest
import torch
from engines.families import CHAT
from engines.llama_cpp import scored_windows
from engines.mlx_lm import run_in_mlx
from engines.ollama import ollama_server, typical_difference
from transformers import AutoModelForCausalLM, AutoTokenizer

import compress

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
TEXT_FILE = Path(__file__).parents[2] / "docs" / "architecture.md"
WINDOW = 256


@pytest.fixture(scope="module", params=MODELS)
def original(request):
    model = AutoModelForCausalLM.from_pretrained(request.param, dtype=torch.float32)
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(request.param)


def made(original, out, format, scheme):
    compress.run(original[0].name_or_path, out, scheme=scheme, effort="fast", export_to=format)
    export = compress.export(out, out.with_name("export"), format=format)
    return compress.load(out, dtype=torch.float32), export


@torch.no_grad()
def assert_loses_as_reported(original, ours, ids, found):
    """`found` has the engine's logits for the last positions but one of each row."""
    places = slice(-1 - found.shape[1], -1)
    expected = original[0](ids).logits[:, places].log_softmax(-1)
    theirs, reported = (
        float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean())
        for logits in (found, ours(ids).logits[:, places])
    )
    print(f"KL in the engine: {theirs:.4f}. As reported: {reported:.4f}.")
    assert theirs == pytest.approx(reported, rel=0.1)


def test_in_llama_cpp_and_ollama(original, out, tmp_path):
    (ours, file), tokenizer = made(original, out, "gguf", "Q4_0"), original[1]
    ids, found = scored_windows(file, TEXT_FILE, 4, WINDOW)
    assert ids[0].tolist() == tokenizer(TEXT_FILE.read_text()).input_ids[:WINDOW]
    assert_loses_as_reported(original, ours, ids, found)
    (tmp_path / "ollama").mkdir()
    with ollama_server(tmp_path / "ollama") as ollama:
        name = ollama.create(file.with_name("Modelfile"))
        assert ollama.rendered(name, CHAT) == tokenizer.apply_chat_template(
            CHAT, tokenize=False, add_generation_prompt=True
        )
        assert typical_difference(ollama, name, ours, tokenizer) < 0.1


def test_in_mlx(original, out):
    (ours, folder), tokenizer = made(original, out, "mlx", "W4A16_ASYM"), original[1]
    ids = torch.tensor([tokenizer(TEXT_FILE.read_text()).input_ids[:WINDOW]])
    (result,) = run_in_mlx([folder], ids, CHAT)
    assert result.get("error") is None
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    assert result["chat"] == chat["input_ids"]
    assert_loses_as_reported(original, ours, ids, result["logits"][:, :-1])
