"""Peak memory and time of one long `forward` of a low-rank checkpoint, plain and streamed.

python scripts/streamed_memory.py CHECKPOINT [--tokens 4096]    # on Linux
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import speeds
import torch
from speeds import Speed

import compress
from compress.eval.timing import peak_memory

TURNS = 3


@torch.no_grad()
def measure(checkpoint: str, tokens: int, streamed: bool) -> tuple[float, float]:
    """The megabytes that the peak grows by over the loaded model, and the seconds."""
    model = compress.load(checkpoint, dtype=torch.float32, streamed=streamed)
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    model(ids[:, :8])
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
    before, started = peak_memory(), time.perf_counter()
    model(ids, use_cache=False, logits_to_keep=1)
    return (peak_memory() - before) / 1e6, time.perf_counter() - started


def in_a_fresh_process(checkpoint: str, tokens: int, streamed: bool) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        return fresh.submit(measure, checkpoint, tokens, streamed).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--tokens", type=int, default=4096)
    speeds.add_record_flag(parser)
    given = parser.parse_args()
    run = partial(in_a_fresh_process, given.checkpoint, given.tokens)
    turns = [zip(run(streamed=True), run(streamed=False), strict=True) for _ in range(TURNS)]
    figures = ("Added peak memory", "MB"), ("The time of a pass", "s")
    for (what, unit), pairs in zip(figures, zip(*turns, strict=True), strict=True):
        speed = Speed.measured("streamed", what, "Not streamed", unit, pairs)
        speeds.report([speed], given.record)


if __name__ == "__main__":
    main()
