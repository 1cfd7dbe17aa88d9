import json
import os
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from compress.cli.common import Device, Json, Kv, LayerCast, Model, TrustRemoteCode
from compress.display import log, printable
from compress.errors import CompressError
from compress.runtime.sampling import Sampling
from compress.serve.assistant import Assistant, Drafting
from compress.serve.conversation import Conversation, Message
from compress.serve.prompts import Prompt
from compress.serve.reply import Order
from compress.serve.tokens import TooLong

Base = Annotated[
    str | None, Option(metavar="MODEL", help="For an adapter, another base than it names.")
]
Draft = Annotated[
    str | None,
    Option(
        metavar="MODEL",
        help="What guesses tokens: a small model, mtp for this one's own head, or lookup.",
    ),
]
DraftDevice = Annotated[
    str | None, Option(metavar="DEVICE", help="Where the small model runs. Default: --device.")
]


def command(
    model: Model,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]")] = None,
    max_new_tokens: Annotated[int, Option(min=1, metavar="N", help="The longest reply.")] = 256,
    temperature: Annotated[
        float | None, Option(min=0, metavar="X", help="0 is greedy. Default: the model's own.")
    ] = None,
    base: Base = None,
    draft: Draft = None,
    draft_device: DraftDevice = None,
    kv: Kv = None,
    layercast: LayerCast = False,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Answer a prompt, through the model's chat template if it has one. Without a prompt, chat."""
    if prompt is not None and not prompt.strip():
        raise CompressError("the prompt is empty: give some text")
    drafting = Drafting.of(draft, draft_device)
    assistant = Assistant.open(model, drafting, device, trust_remote_code, kv, base, layercast)
    sampling = Sampling(max_new_tokens, temperature)
    if prompt is None:
        _chat(assistant, sampling, as_json)
        return
    text = os.fsencode(prompt).decode(errors="replace")
    if assistant.prompter.can_chat:
        _say(assistant, _prompt(assistant, [Message("user", [text])]), sampling, as_json)
    else:
        _say(assistant, assistant.prompter.text(text), sampling, as_json)


def _prompt(assistant: Assistant, messages: list[Message]) -> Prompt:
    return assistant.prompter.chat(Conversation(messages), is_parsed=False)


def _say(assistant: Assistant, prompt: Prompt, sampling: Sampling, as_json: bool) -> str:
    def show(text: str) -> None:
        if not as_json:
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)

    reply = assistant.reply(Order(prompt, sampling), show)
    result = {
        "text": reply.whole.text,
        "tokens": reply.tokens,
        "finish_reason": reply.finish_reason,
    }
    print(json.dumps(result) if as_json else "", flush=True)
    return reply.whole.text


def _chat(assistant: Assistant, sampling: Sampling, as_json: bool) -> None:
    _prompt(assistant, [Message("user", ["Hello"])])  # Fails now if it can't chat.
    history: list[Message] = []
    for line in _lines():
        try:
            turns, prompt = _fitted(assistant, [*history, Message("user", [line])])
            reply = _say(assistant, prompt, sampling, as_json)
            history = [*turns, Message("assistant", [reply])]
        except TooLong as error:
            log.error("error: %s", error)
        except KeyboardInterrupt:
            log.info("\nStopped. That turn is forgotten.")


def _fitted(assistant: Assistant, turns: list[Message]) -> tuple[list[Message], Prompt]:
    """Forgets the oldest turns, until a quarter of the context is left for the reply."""
    start = len(turns) - 1
    prompt = _prompt(assistant, turns[start:])
    for earlier in range(0, start, 2):
        try:
            longer = _prompt(assistant, turns[earlier:])
        except TooLong:
            continue
        if len(longer.ids) <= 0.75 * assistant.context:
            start, prompt = earlier, longer
            break
    if start:
        log.info("The context is full, so the earliest turns are forgotten.")
    return turns[start:], prompt


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        log.info("Ctrl-C stops a reply, and Ctrl-D ends the chat.")
    while True:
        print("> " if typed else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if text := line.decode("utf-8-sig", errors="replace").strip():
            yield text
