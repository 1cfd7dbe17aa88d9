"""Peak memory and time of one long `forward` of a low-rank checkpoint, plain and streamed.

python scripts/streamed_memory.py CHECKPOINT [--tokens 4096]    # on Linux
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import compress
from compress.eval.timing import peak_memory


@torch.no_grad()
def measure(checkpoint: str, tokens: int, streamed: bool) -> tuple[int, float]:
    """The growth of the peak over the loaded model, and the seconds."""
    model = compress.load(checkpoint, dtype=torch.float32, streamed=streamed)
    ids = torch.randint(model.config.vocab_size, (1, tokens))
    model(ids[:, :8])
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of loading.
    before, started = peak_memory(), time.perf_counter()
    model(ids, use_cache=False, logits_to_keep=1)
    return peak_memory() - before, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    print("| | Added peak, MB | Seconds |\n|---|--:|--:|")
    for name, streamed in (("Plain", False), ("Streamed", True)):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            job = fresh.submit(measure, options.checkpoint, options.tokens, streamed)
            added, seconds = job.result()
        print(f"| {name} | {added / 1e6:.0f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
