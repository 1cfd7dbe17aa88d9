"""Choosing the device to work on."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from compress.display import log
from compress.errors import CompressError


def choose_device(name: str | torch.device | None) -> torch.device:
    """With no name, a GPU if there is one."""
    if name is None or name == "auto":
        if torch.cuda.is_available() and not find_spec("triton"):
            log.warning("Without Triton, packed weights are slow on the GPU: pip install triton.")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise CompressError(f"unknown device {str(name)!r}: choose cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise CompressError(
            f"torch finds no GPU {device}: use --device cpu, or a CUDA build of torch"
        )
    if device.type == "cuda" and not find_spec("triton"):
        raise CompressError("the GPU kernels need Triton: pip install triton, or use --device cpu")
    return device


class OutOfMemory(CompressError, torch.OutOfMemoryError):
    """What has been finished is still good."""


@contextmanager
def naming_lack_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        if isinstance(error, OutOfMemory):
            raise
        raise OutOfMemory(f"the GPU ran out of memory: {remedy}") from error
