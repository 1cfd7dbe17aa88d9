"""The figures of a report, under the names that they have in JSON."""

import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from pydantic import BaseModel

from compress.kernels import cpu


class TaskScore(BaseModel):
    """`difference` is the model's score minus the original's, on the same questions."""

    task: str
    metric: str
    score: float | None
    questions: int
    higher_is_better: bool = True
    difference: float | None = None
    confidence_interval: tuple[float, float] | None = None  # 95%.
    within_noise: bool | None = None
    flipped: float | None = None  # The fraction of answers that went from right to wrong, or back.


class Sample(BaseModel):
    prompt: str
    original: str
    model: str
    shared_tokens: int


class Generations(BaseModel):
    """How far greedy continuations follow the original's."""

    prompts: int
    new_tokens: int
    median_shared_tokens: float  # Before the first one that differs from the original's.
    identical: float  # The fraction of prompts.
    samples: list[Sample]


class Speed(BaseModel):
    """Medians over the repeats. Rates are tokens a second, over the whole batch."""

    batch_size: int
    prompt_tokens: int
    new_tokens: int
    threads: int
    repeats: int
    kv: str | None = None
    prefill: float
    decode: float
    first_token_seconds: float
    load_seconds: float
    resident_memory: int  # Of the process or the GPU, after generating.
    peak_memory: int
    added_memory: int  # The part of the peak which loading and generating added.
    joules_per_token: float | None = None  # Of the CPU packages or the GPU, for each new token.
    machine_bandwidth: float | None = None  # Bytes a second, of plain reads on these threads.
    machine_arithmetic: float | None = None  # INT8 operations a second, between registers.
    bandwidth_fraction: float | None = None  # Of that bandwidth, which decode reached.
    arithmetic_fraction: float | None = None  # Of that arithmetic, which prefill reached.
    spread: dict[str, tuple[float, float]]  # Each figure's least and greatest.


class Throughput(BaseModel):
    """The speed of a model that doesn't continue text, as medians over the repeats."""

    batch_size: int
    inputs: str  # What they were, in words.
    threads: int
    repeats: int
    inputs_per_second: float
    batch_seconds: float
    load_seconds: float
    resident_memory: int
    peak_memory: int
    added_memory: int
    spread: dict[str, tuple[float, float]]


class Retrieval(BaseModel):
    """Fractions of right answers. The second question follows the first, on the same cache."""

    length: int
    depth: float  # Where the first answer lies: 0 is the start of the text.
    trials: int
    first: float
    second: float
    ordinary_first: float  # Of the same model, with its ordinary cache.
    ordinary_second: float


class CacheScore(BaseModel):
    spec: str
    bits_per_value: float  # At the end of a window, over what an ordinary cache would hold.
    retrieval: list[Retrieval]


class Score(BaseModel):
    """One model. A figure that was not measured is None, and `error` says what went wrong."""

    name: str
    kind: str | None = None
    weight_bytes: int | None = None
    error: str | None = None
    kl: float | None = None  # KL(original ‖ this model), in nats a token.
    kl_stderr: float | None = None
    kl_median: float | None = None
    kl_median_stderr: float | None = None
    kl_p99: float | None = None
    kl_p99_stderr: float | None = None
    perplexity: float | None = None
    perplexity_stderr: float | None = None
    top1_agreement: float | None = None
    top1_agreement_stderr: float | None = None
    kv: CacheScore | None = None
    tasks: list[TaskScore] = []
    generations: Generations | None = None
    speed: list[Speed] = []
    throughput: list[Throughput] = []
    layer_errors: dict[str, float] = {}  # Worst first.


class Protocol(BaseModel):
    """What was scored, and how. Reports compare only if their tokens are the same."""

    name: str
    text: str
    windows: int
    window: int
    stride: int
    tokens_sha256: str
    noise_floor_windows: int
    decoded_tokens: int | None = None  # With a quantized KV cache, a window's last ones are scored.
    dtype: str = "float32"
    limit: int | None = None  # Questions of each task.
    num_fewshot: int | None = None


class Hardware(BaseModel):
    device: str
    cpu: str
    cpu_kernels: str | None
    threads: int
    memory: int
    gpu: str | None
    system: str

    def __str__(self) -> str:
        kernels = self.cpu_kernels or "reference"
        threads = f"{self.threads} threads" if self.threads > 1 else "1 thread"
        return self.gpu or f"{self.cpu}, {threads}, {kernels} kernels"


def hardware(device: torch.device, threads: int = 0) -> Hardware:
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
        )
    return Hardware(
        device=device.type,
        cpu=name,
        cpu_kernels=cpu.instruction_set(),
        threads=threads or torch.get_num_threads(),
        memory=psutil.virtual_memory().total,
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        system=f"{platform.system()} {platform.machine()}",
    )


def versions(*extras: str) -> dict[str, str]:
    names = ("compress-toolkit", "torch", "transformers", *extras)
    return {name: version(name) for name in names} | {"python": platform.python_version()}
