"""Starting a kernel, with settings from a table, so that the first call never tunes."""

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90.
    processors: int


class Settings(NamedTuple):
    tokens: int
    rows: int
    warps: int
    stages: int
    programs: int  # For each multiprocessor. The inner dimension is split until there are as many.


# By the most tokens. They follow from the sizes of registers and shared memory, and are not tuned.
SETTINGS = {
    1: Settings(tokens=8, rows=64, warps=4, stages=4, programs=6),
    16: Settings(tokens=16, rows=64, warps=4, stages=4, programs=5),
    32: Settings(tokens=32, rows=64, warps=4, stages=3, programs=3),
    64: Settings(tokens=64, rows=64, warps=4, stages=3, programs=2),
}
PROMPTS = Settings(tokens=64, rows=128, warps=8, stages=3, programs=1)
# For bytes on both sides, by the least capability. sm_86 and sm_89 have the least shared memory.
BYTE_PROMPTS = {90: Settings(256, 128, 8, 3, 1), 0: Settings(128, 128, 8, 3, 1)}
# From here on, decoding a slab of rows once costs less than decoding each tile for every 64 tokens.
DECODED_FROM = 256


def settings_for(tokens: int, gpu: Gpu, is_plain_bytes: bool = False) -> Settings:
    if fitting := [settings for most, settings in SETTINGS.items() if tokens <= most]:
        return fitting[0]
    if is_plain_bytes:
        return BYTE_PROMPTS[90 if gpu.capability in (90, 100) else 0]
    return PROMPTS


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # The interpreter stands for an A100.
        return Gpu(80, 108)
    facts = torch.cuda.get_device_properties(device)
    return Gpu(10 * facts.major + facts.minor, facts.multi_processor_count)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **fixed: Any) -> None:
    """On the device of its first argument, which need not be the current one, and its stream."""
    x = args[0]
    # With no limit named, ptxas spills a few registers to fit one more program.
    fixed["maxnreg"] = min(255, 2048 // fixed.get("num_warps", 4))
    if all(grid):
        with torch.cuda.device(x.device) if x.is_cuda else nullcontext():
            kernel[grid](*args, **fixed)
