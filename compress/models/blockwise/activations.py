"""Batches of samples, and where their hidden states are kept between blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from compress.util.memory import free_memory

# Enough for fast matmuls, and few enough that temporaries stay in the allocator's own memory.
BATCH_TOKENS = 1024
MEDIA_BATCH = 4
HOST = torch.device("cpu")
HOST_RESERVE = 8 << 30  # For reading the source and writing shards.

# A sequence of a language model's tokens, or another model's inputs by name. It has no batch axis.
Sample = torch.Tensor | dict[str, torch.Tensor]
LABEL = "label"  # A sample's class, which is no input. It is negative if there is none.


def tensors_of(sample: Sample) -> dict[str, torch.Tensor]:
    return sample if isinstance(sample, dict) else {"input_ids": sample}


def is_pictured(sample: Sample) -> bool:
    """Whether it is a text with an image. Each such sample is a batch of its own."""
    return tensors_of(sample).keys() >= {"input_ids", "pixel_values"}


def in_batches(samples: Sequence[Sample]) -> list[Any]:
    """Collates samples into batches. Only those of one shape share one, so nothing is padded."""
    if samples and is_pictured(samples[0]):
        return [each | {"input_ids": each["input_ids"][None]} for each in map(tensors_of, samples)]
    batches = []
    for _, group in groupby(samples, key=lambda s: [t.shape for t in tensors_of(s).values()]):
        alike = list(group)
        ids = tensors_of(alike[0]).get("input_ids")
        size = MEDIA_BATCH if ids is None else max(1, BATCH_TOKENS // len(ids))
        batches += [default_collate(alike[at : at + size]) for at in range(0, len(alike), size)]
    return batches


class Activations:
    """One tensor for each batch. Reading one gives a copy on `device`.

    A GPU's tensors stay there while half of its memory is free, then go to host memory, and only
    then to `folder`. A CPU's always go to `folder`, whose files the system caches if it has room.
    """

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder = folder
        self.device = device
        self._in_memory: dict[int, torch.Tensor] = {}

    def __setitem__(self, batch: int, tensor: torch.Tensor) -> None:
        self._in_memory.pop(batch, None)
        if place := _memory_for(tensor):
            kept = tensor.to(place, copy=True, memory_format=torch.contiguous_format)
            self._in_memory[batch] = kept
        else:
            self._write(batch, tensor)

    def __getitem__(self, batch: int) -> torch.Tensor:
        if batch in self._in_memory:
            return self._in_memory[batch].to(self.device, copy=True)
        return torch.from_numpy(np.load(self._path(batch), allow_pickle=False)).to(self.device)

    @property
    def is_on_disk(self) -> bool:
        return not self._in_memory

    def save(self) -> None:
        """Writes what is in memory to the folder as well."""
        for batch, tensor in self._in_memory.items():
            self._write(batch, tensor)

    def _write(self, batch: int, tensor: torch.Tensor) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        # Writing over the last block's file is several times faster than filling fresh pages.
        path = self._path(batch)
        with path.open("r+b" if path.exists() else "wb", buffering=0) as file:
            np.save(file, tensor.cpu().contiguous().numpy(), allow_pickle=False)

    def _path(self, batch: int) -> Path:
        return self.folder / f"{batch}.npy"


def room_in_memory(device: torch.device) -> int:
    """Returns the bytes of hidden states that a run on this device can keep off the disk."""
    if device.type != "cuda":
        return 0
    return max(0, _room_on_gpu(device)) + max(0, _room_on_host())


def _memory_for(tensor: torch.Tensor) -> torch.device | None:
    if not tensor.is_cuda:
        return None
    if tensor.nbytes < _room_on_gpu(tensor.device):
        return tensor.device
    return HOST if tensor.nbytes < _room_on_host() else None


def _room_on_gpu(device: torch.device) -> int:
    _, total = torch.cuda.mem_get_info(device)
    return free_memory(device) - total // 2


def _room_on_host() -> int:
    return free_memory(HOST) - HOST_RESERVE


@dataclass(frozen=True)
class BlockInputs:
    """What enters a block: in the original model, and in the model compressed so far."""

    original: Activations
    compressed: Activations
