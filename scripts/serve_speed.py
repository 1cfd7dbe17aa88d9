#!/usr/bin/env python
"""Times `compress serve` beside llama-server, in turns, on the same mixed prompts.

llama-server must be built for this CPU, since packaged builds may lack vector instructions:

    cmake -B build -DCMAKE_BUILD_TYPE=Release
    cmake --build build --target llama-server

Rates are generated tokens over the whole time, so reading the prompts counts against them.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import httpx
import speeds
import torch
from speeds import Pair, Speed
from transformers import PreTrainedModel

import compress

CLIENTS = 8
PEER, RATE = "llama-server", "tokens/s"
SHAPES = [(16, 128), (48, 64), (96, 96), (224, 96)]  # The tokens of a prompt and of its reply.
HISTORY_TOKENS = 2000
WORDS = "the river rose in spring and many fields were lost before any help could come".split()  # noqa: SIM905
PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "city": {"type": "string"}}
PEOPLE = {
    "type": "array",
    "minItems": 50,
    "items": {"properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}


class Timing(NamedTuple):
    text: str
    tokens: int
    first_token: float  # Seconds.
    total: float


@contextmanager
def running(command: list[Any], **environment: str) -> Iterator[tuple[httpx.Client, int]]:
    """Starts a server on a free port, and gives a client of it and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--port", port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(words, env=os.environ | environment, **quiet) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while not _is_healthy(client):
                if process.poll() is not None:
                    sys.exit(f"This failed, so run it to see why: {' '.join(words)}")
                time.sleep(0.2)
            yield client, process.pid
        finally:
            process.kill()


def _is_healthy(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").status_code == 200
    return False


def timed(client: httpx.Client, **asked: Any) -> Timing:
    """Streams one greedy reply."""
    path = "/v1/chat/completions" if "messages" in asked else "/v1/completions"
    asked |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    started, first, text, tokens = time.perf_counter(), 0.0, "", 0
    with client.stream("POST", path, json=asked) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                for choice in chunk["choices"]:
                    text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                if text and not first:
                    first = time.perf_counter() - started
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    return Timing(text, tokens, first, time.perf_counter() - started)


def prompts(cycles: int, draw: random.Random) -> list[tuple[list[int], int]]:
    """Random tokens, so that no cache helps, each with the length of its reply."""
    return [(draw.choices(range(1000, 20_000), k=read), new) for read, new in SHAPES * cycles]


def throughput(client: httpx.Client, work: list[tuple[list[int], int]], clients: int) -> float:
    def complete(prompt: list[int], new: int) -> int:
        return timed(client, prompt=prompt, max_tokens=new, ignore_eos=True).tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(complete, *zip(*work, strict=True)))
    return tokens / (time.perf_counter() - started)


def generate_throughput(model: PreTrainedModel, work: list[tuple[list[int], int]]) -> float:
    started = time.perf_counter()
    for prompt, new in work:
        model.generate(
            torch.tensor([prompt]), max_new_tokens=new, do_sample=False, eos_token_id=None
        )
    return sum(new for _, new in work) / (time.perf_counter() - started)


def turns(client: httpx.Client, draw: random.Random) -> tuple[float, float]:
    """The seconds to the first token of a conversation's first turn, and of its second."""
    text = " ".join(draw.choices(WORDS, k=HISTORY_TOKENS))
    messages = [{"role": "user", "content": f"{text}\n\nWhat is this about?"}]
    first = timed(client, messages=messages, max_tokens=32)
    messages.append({"role": "assistant", "content": first.text})
    messages.append({"role": "user", "content": "Thank you. Now say that again in fewer words."})
    return first.first_token, timed(client, messages=messages, max_tokens=4).first_token


def decode_rate(client: httpx.Client, **asked: Any) -> float:
    messages = [{"role": "user", "content": "List 50 people in JSON, with name, age and city."}]
    reply = timed(client, messages=messages, max_tokens=96, **asked)
    return (reply.tokens - 1) / (reply.total - reply.first_token)


def one_round(
    ours: httpx.Client, peer: httpx.Client | None, model: PreTrainedModel, draw: random.Random
) -> dict[tuple[str, str, str], Pair]:
    """The figures, by what is timed, what it is held against, and their unit."""
    few, many = prompts(1, draw), prompts(4, draw)
    direct = generate_throughput(model, few)
    alone, together = throughput(ours, few, 1), throughput(ours, many, CLIENTS)
    figures = {("8 clients", "One client", RATE): (together, alone)}
    if peer is not None:
        figures["8 clients", PEER, RATE] = together, throughput(peer, many, CLIENTS)
    figures["One client", "`model.generate`", RATE] = alone, direct
    first, second = turns(ours, draw)
    figures["The first token of a second turn", "The first turn", "s"] = second, first
    format = {"type": "json_schema", "json_schema": {"name": "people", "schema": PEOPLE}}
    rates = decode_rate(ours, response_format=format), decode_rate(ours, ignore_eos=True)
    return figures | {("Decoding under a schema", "Free decoding", RATE): rates}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("--llama-server", help="the program; without it, only we are timed")
    parser.add_argument("--gguf", help="the same model for it")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--version", default="", help="llama.cpp's, for the record")
    speeds.add_record_flag(parser)
    given = parser.parse_args()
    if bool(given.llama_server) != bool(given.gguf):
        parser.error("give both --llama-server and --gguf, or neither")

    torch.set_num_threads(given.threads)
    draw, peer = random.Random(0), None
    with ExitStack() as stack:
        command = [sys.executable, "-m", "compress", "serve", given.checkpoint, "--device", "cpu"]
        ours, _ = stack.enter_context(running(command, OMP_NUM_THREADS=str(given.threads)))
        if given.llama_server:
            command = [given.llama_server, "--model", given.gguf, "--threads", given.threads]
            command += ["--parallel", CLIENTS, "--ctx-size", 512 * CLIENTS]
            peer, _ = stack.enter_context(running(command))
        model, warm_up = compress.load(given.checkpoint), [([1000] * 8, 4)]
        generate_throughput(model, warm_up)
        for client in filter(None, (ours, peer)):
            throughput(client, warm_up, 1)
        rounds = [one_round(ours, peer, model, draw) for _ in range(given.rounds)]
    for names in rounds[0]:
        pairs, version = [each[names] for each in rounds], given.version if PEER in names else ""
        speeds.report([Speed.measured("serving", *names, pairs, version)], given.record)


if __name__ == "__main__":
    main()
