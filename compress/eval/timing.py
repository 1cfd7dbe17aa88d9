"""Timing one model. Run as a program, it does so in a process of its own."""

import json
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel
from transformers.generation import BaseStreamer

from compress.checkpoint.caches import generate_with
from compress.errors import CompressError
from compress.eval import roofline
from compress.eval.energy import start_meter
from compress.eval.subjects import open_stored
from compress.eval.throughput import RandomInputs
from compress.models.source.kinds import continues_text
from compress.runtime.encoder_forward import set_token_pruning

WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Workload:
    """What to time, and where."""

    prompt_tokens: int = 256
    new_tokens: int = 64
    batch_size: int = 1
    threads: int = 0  # 0 leaves torch's own number.
    repeats: int = 3
    device: str = "cpu"
    trust_remote_code: bool = False
    kv: str | None = None  # With none, the checkpoint's own choice.
    prune_tokens: float | None = None


class _Clock(BaseStreamer):
    """Notes when the prompt goes in, and when each new token comes out."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def rates(model: PreTrainedModel, workload: Workload) -> tuple[float, float]:
    """Generates once, and returns the prefill and decode rates in tokens a second."""
    shape = (workload.batch_size, workload.prompt_tokens)
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0)).to(
        model.device
    )
    clock = _Clock()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=workload.new_tokens,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        pad_token_id=0,
        streamer=clock,
    )
    start, first, *rest = clock.times
    return ids.numel() / (first - start), len(ids) * len(rest) / (rest[-1] - first)


def measure(model: str, workload: Workload, base: str | None = None) -> dict[str, Any]:
    """One run's figures, under the names that a Speed or a Throughput has."""
    if workload.threads:
        torch.set_num_threads(workload.threads)
    device = torch.device(workload.device)
    subject = open_stored(model, workload.trust_remote_code, base)
    before, _ = _memory(device)
    started = time.perf_counter()
    loaded = subject.load(None, device)
    if workload.kv is not None:
        generate_with(loaded, workload.kv)
    if workload.prune_tokens is not None:
        set_token_pruning(loaded, workload.prune_tokens)
    load_seconds = time.perf_counter() - started
    sizes = workload.batch_size, workload.prompt_tokens, workload.new_tokens
    figures: dict[str, Any] = {"load_seconds": load_seconds}
    if continues_text(loaded):
        figures |= _generating(loaded, workload)
    else:
        figures |= RandomInputs(loaded, *sizes).timed()
    resident, peak = _memory(device)
    if "prefill" in figures:  # It takes memory of its own, and so comes last.
        figures |= roofline.utilization(loaded, *sizes, figures["prefill"], figures["decode"])
    return figures | {
        "resident_memory": resident,
        "peak_memory": peak,
        "added_memory": peak - before,
    }


def _generating(model: PreTrainedModel, workload: Workload) -> dict[str, float | None]:
    rates(model, replace(workload, new_tokens=min(WARM_UP_TOKENS, workload.new_tokens)))
    meter = start_meter(torch.device(workload.device))
    prefill, decode = rates(model, workload)
    joules = meter()
    return {
        "prefill": prefill,
        "decode": decode,
        "first_token_seconds": workload.batch_size * workload.prompt_tokens / prefill,
        "joules_per_token": joules and joules / (workload.batch_size * workload.new_tokens),
    }


def _memory(device: torch.device) -> tuple[int, int]:
    """The bytes in use now, and at their peak."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss, peak_memory()


def peak_memory() -> int:
    """The most that this process has had resident."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # getrusage would count the parent's peak too.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    try:
        print(json.dumps(measure(sys.argv[1], Workload(**json.loads(sys.argv[2])), *sys.argv[3:])))
    except CompressError as error:
        sys.exit(str(error))
