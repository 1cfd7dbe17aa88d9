"""Each guide's own commands and programs, in order, on a tiny model."""

import json
import re
import shlex
from functools import partial
from pathlib import Path

import openai
import pytest
import tiny
import transformers
from starlette.testclient import TestClient

import compress

GUIDES = sorted((Path(__file__).parents[2] / "docs/guides").glob("*.md"))
BLOCK = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)
COMMAND = re.compile(r"^(?:torchrun .* -m )?compress (.*)$", re.MULTILINE)
# What makes a command quick, and keeps it off the network.
FLAGS = {
    "run": "--samples 8 --seq-len 64",
    "release": "--samples 8 --seq-len 64 --text texts.jsonl --windows 1",
    "eval": "--text queries.jsonl --windows 2 --seq-len 64 --no-speed",
    "generate": "--max-new-tokens 4",
    "serve": "--port 0",
}
SIZES = {"4GB": "100kB", "7GB": "4MB", "8192": "256"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides")
    tiny.model("qwen3").save_pretrained(folder / "decoder")
    tiny.tokenizer_with_merges().save_pretrained(folder / "decoder")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=tiny.VOCABULARY, num_hidden_layers=1, **sizes)
    transformers.set_seed(0)
    tiny.save(folder / "embedder", transformers.BertModel(config))
    return {
        "Qwen/Qwen3-8B": folder / "decoder",
        "sentence-transformers/all-MiniLM-L6-v2": folder / "embedder",
    }


@pytest.fixture
def _in_a_users_folder(tmp_path, monkeypatch):
    def serve(app, listener):
        client = TestClient(app, "http://127.0.0.1:8000")
        clients.append(client.__enter__())
        monkeypatch.setattr(openai, "OpenAI", partial(openai.OpenAI, http_client=client))

    clients = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("compress.serve.api.server.run_server", serve)
    monkeypatch.setattr(compress, "evaluate", partial(compress.evaluate, windows=2, seq_len=64))
    for seed, name in enumerate(("chats", "texts", "queries")):
        rows = (json.dumps({"text": text}) for text in tiny.texts(24, 60, seed))
        Path(f"{name}.jsonl").write_text("\n".join(rows))
    yield
    for client in clients:
        client.__exit__(None, None, None)


@pytest.mark.usefixtures("_in_a_users_folder")
@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_runs(guide, models, cli):
    for language, code in BLOCK.findall(guide.read_text("utf-8")):
        if language == "python":
            exec(code, {})
        for line in COMMAND.findall(code):
            words = [(models | SIZES).get(word, word) for word in shlex.split(line)]
            is_embedders_eval = words[:2] == ["eval", "mini"]  # It needs all of its examples.
            flags = [] if is_embedders_eval else FLAGS.get(words[0], "").split()
            status, _, problem = cli(*words, *flags)
            assert status == 0, f"compress {line}: {problem}"
    assert list(Path().glob("*/compression_report.json"))
