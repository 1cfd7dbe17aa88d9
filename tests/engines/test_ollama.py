import re

import chat_templates
import pytest
import torch
from engines import families
from engines.families import CHAT
from engines.ollama import ollama_server, typical_difference

import compress

LARGEST_DIFFERENCE = 0.03  # In the log-probabilities of the likeliest tokens.
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Finds it", "parameters": CITY}}
    for name in ("weather", "time")
]
CALL = {"id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RESULT = {"role": "tool", "content": "Rain", "tool_call_id": "abcdefghi"}
CALLING = [*CHAT, {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]}, RESULT, RESULT]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def created(ollama, model, tokenizer, out):
    compress.run(model, out, tokenizer=tokenizer, scheme="Q8_0", effort="fast", export_to="gguf")
    file = compress.export(out, out.parent / "export", format="gguf")
    return ollama.create(file.with_name("Modelfile"))


@pytest.mark.parametrize("family", families.SETTINGS)
def test_each_family(family, ollama, out):
    tokenizer = families.tokenizer(family)
    name = created(ollama, families.model(family), tokenizer, out)
    model = compress.load(out, dtype=torch.float32, expand=True)
    # Ollama's own engine slides a window of one token more.
    if family in ("gemma3_text", "gemma4_text", "gpt_oss"):
        model.config.sliding_window += 1
    assert typical_difference(ollama, name, model, tokenizer) < LARGEST_DIFFERENCE


@pytest.mark.parametrize("template", ["CHATML", "INSTRUCTIONS", "DATED"])
def test_a_chat_is_written_as_jinja_writes_it(template, ollama, out):
    tokenizer = families.tokenizer()
    tokenizer.chat_template = getattr(chat_templates, template)
    name = created(ollama, families.model("llama", max_position_embeddings=2048), tokenizer, out)

    def expected(chat, **options):
        return tokenizer.apply_chat_template(chat, tokenize=False, **options)

    for chat in (CHAT, CHAT[1:], CHAT[:2], CHAT[1:2]):
        assert ollama.rendered(name, chat) == expected(chat)
    if template == "CHATML":
        assert ollama.rendered(name, CHAT, think=False) == expected(CHAT, enable_thinking=False)
    for chat in (CHAT, CALLING) if template != "DATED" else ():
        compact = re.sub(r'(?<=["}\]][:,]) ', "", expected(chat, tools=TOOLS))  # As Go writes JSON.
        assert re.sub(r'(?<=["}\]][:,]) ', "", ollama.rendered(name, chat, tools=TOOLS)) == compact


def test_a_system_message_opens_the_first_turn_if_it_has_no_role(ollama, out):
    tokenizer = families.tokenizer()
    tokenizer.chat_template = chat_templates.NO_SYSTEM
    name = created(ollama, families.model("llama"), tokenizer, out)
    assert ollama.rendered(name, CHAT[:2]).startswith("<user>Be brief.\n\nWill it rain?</s>")
