#!/usr/bin/env python
"""The CPU speeds in docs/performance.md. Each figure is a ratio of runs taken in turns.

    python scripts/speed_table.py --llama-bench PROGRAM [PART ...]

llama-bench must be built for this CPU, as packaged builds may lack vector instructions:

    cmake -B build -DCMAKE_BUILD_TYPE=Release
    cmake --build build --target llama-bench

Checkpoints and GGUF files are rounded without data, and are kept in --folder for the next run.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import speeds
import torch
from real_shapes import SHAPES, save_random_model
from speeds import Pair, Speed

import compress
from compress.checkpoint.caches import generate_with
from compress.eval.timing import Workload, rates
from compress.runtime.sampling import Sampling
from compress.serve.assistant import Assistant, Drafting
from compress.serve.conversation import Conversation, Message
from compress.serve.reply import Order

DENSE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The model, our scheme and llama.cpp's.
PAIRS = [
    *((model, "W4A16", "Q4_0") for model in (MIXTURE, *SHAPES, DENSE)),
    (DENSE, "Q4_K_M", "Q4_K_M"),
]
WORK = Workload(prompt_tokens=256, new_tokens=48)
PHASES, RATE = ("prefill", "decode"), "tokens/s"
REPLY_TOKENS = 128
PROMPTS = {
    "prose": "Tell me about the history of the bicycle.",
    "new code": "Write a Python function that merges two sorted lists.",
    "edited code": """Add type annotations to this function, and show the whole of it.

def moving_average(values, window):
    if window <= 0:
        raise ValueError("the window must be positive")
    averages = []
    for start in range(len(values) - window + 1):
        chunk = values[start : start + window]
        averages.append(sum(chunk) / window)
    return averages
""",
}

Run = Callable[[], Sequence[float]]


class Bench:
    """Each public method is a part of the benchmark."""

    def __init__(self, given: argparse.Namespace) -> None:
        self._given, self._folder = given, given.folder

    def files(self) -> Iterator[Speed]:
        """Times nothing, and makes what the other parts need."""
        self._checkpoint(SMALL)
        for model, ours, theirs in PAIRS:
            self._checkpoint(model, ours)
            self._gguf(model, theirs)
        yield from ()

    def engines(self) -> Iterator[Speed]:
        for name, ours, theirs in PAIRS:
            if self._given.only in f"{name} {ours}":
                peer = partial(self._llama_cpp, self._gguf(name, theirs))
                model = _warm(self._checkpoint(name, ours))
                turns = self._in_turns(partial(rates, model, WORK), peer)
                for phase, pairs in zip(PHASES, turns, strict=True):
                    names = f"{Path(name).name}, `{ours}`: {phase}", f"`{theirs}`"
                    yield Speed.measured("engines", *names, RATE, pairs, self._given.version)

    def batch(self) -> Iterator[Speed]:
        model, work = _warm(self._checkpoint(DENSE)), replace(WORK, prompt_tokens=32)
        runs = (partial(rates, model, replace(work, batch_size=count)) for count in (8, 1))
        _, decode = self._in_turns(*runs)
        yield Speed.measured("decoding", "Eight sequences at once", "One", RATE, decode)

    def cache(self) -> Iterator[Speed]:
        packed, plain = (_warm(self._checkpoint(DENSE)) for _ in range(2))
        generate_with(packed, "int4")
        for tokens in (1024, 4096):
            work = replace(WORK, prompt_tokens=tokens)
            runs = (partial(rates, model, work) for model in (packed, plain))
            for phase, pairs in zip(PHASES, self._in_turns(*runs), strict=True):
                what = f"`--kv int4` at {tokens:,} tokens: {phase}"
                yield Speed.measured("cache-speed", what, "16 bits", RATE, pairs)

    def draft(self) -> Iterator[Speed]:
        large, small = (str(self._checkpoint(model)) for model in (DENSE, SMALL))
        alone, drafted = Assistant.open(large), Assistant.open(large, Drafting(small))
        for kind, prompt in PROMPTS.items():
            runs = (partial(_reply_rate, each, prompt) for each in (drafted, alone))
            what, (pairs,) = f"With the 135M as a draft: {kind}", self._in_turns(*runs)
            yield Speed.measured("decoding", what, "No draft", RATE, pairs)

    def start(self) -> Iterator[Speed]:
        generate = "generate", self._checkpoint(DENSE), "Hello", "--max-new-tokens", "2"
        commands = ("-m", "compress", *generate), ("-c", "import torch; print()")
        runs = [partial(_seconds_to_output, *words) for words in commands]
        runs[0]()
        what, (pairs,) = "`compress generate`, to its first token", self._in_turns(*runs)
        yield Speed.measured("decoding", what, "`import torch`", "s", pairs)

    def _in_turns(self, ours: Run, other: Run) -> list[Sequence[Pair]]:
        """For each figure that the runs give, its pairs."""
        turns = [zip(ours(), other(), strict=True) for _ in range(self._given.turns)]
        return list(zip(*turns, strict=True))

    def _checkpoint(self, model: str, scheme: str = "W4A16") -> Path:
        path = self._folder / f"{Path(model).name}-{scheme}"
        if not path.exists():
            source = self._folder / model if model in SHAPES else model
            if model in SHAPES and not Path(source).exists():
                save_random_model(model, Path(source))
            step = {"scheme": scheme, "method": "rtn"}
            if model != SMALL and (model, scheme) != (DENSE, "W4A16"):  # Their text isn't read.
                step["options"] = {"scale_search": False}
            recipe = {"steps": [step]}
            compress.run(source, path, recipe=recipe, export_to="gguf" if "Q" in scheme else None)
        return path

    def _gguf(self, model: str, scheme: str) -> Path:
        path = self._folder / f"{Path(model).name}-{scheme}.gguf"
        if not path.exists():
            compress.export(self._checkpoint(model, scheme), path, format="gguf")
        return path

    def _llama_cpp(self, gguf: Path) -> tuple[float, float]:
        """Its decode starts after the prompt, as ours does."""

        def rate(*flags: object) -> float:
            words = self._given.llama_bench, "-m", gguf, "-t", torch.get_num_threads(), *flags
            printed = subprocess.check_output([*map(str, words), "-r", "1", "-o", "json"])
            return json.loads(printed)[0]["avg_ts"]

        prompt, new = WORK.prompt_tokens, WORK.new_tokens
        return rate("-p", prompt, "-n", 0), rate("-p", 0, "-n", new, "-d", prompt)


def _warm(checkpoint: Path) -> torch.nn.Module:
    model = compress.load(checkpoint)
    rates(model, Workload(8, 2))
    return model


def _reply_rate(assistant: Assistant, text: str) -> list[float]:
    """Greedy tokens a second, from the first on."""
    prompt = assistant.prompter.chat(Conversation([Message("user", [text])]), is_parsed=False)
    times: list[float] = []
    order = Order(prompt, Sampling(REPLY_TOKENS, temperature=0))
    reply = assistant.reply(order, lambda _: times.append(time.perf_counter()))
    return [(reply.tokens - 1) / (times[-1] - times[0])]


def _seconds_to_output(*words: object) -> list[float]:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-u", *map(str, words)], stdout=subprocess.PIPE) as run:
        assert run.stdout
        if not run.stdout.read(1):
            sys.exit(f"{words} printed nothing.")
        seconds = time.perf_counter() - started
        run.stdout.read()
    return [seconds]


def main() -> None:
    parts = [name for name in vars(Bench) if not name.startswith("_")]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    parser.add_argument("--llama-bench", default="llama-bench")
    parser.add_argument("--folder", type=Path, default=Path("build/speed"))
    parser.add_argument("--only", default="", help="a word in the name of a model or a scheme")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--version", default="", help="llama.cpp's, for the record")
    speeds.add_record_flag(parser)
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")

    bench = Bench(given)
    for part in given.parts or parts:
        speeds.report(getattr(bench, part)(), given.record)


if __name__ == "__main__":
    main()
