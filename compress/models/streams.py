"""The windows' hidden states, kept on disk so that memory doesn't follow their number."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

# Enough for fast products, and few enough that temporaries stay in the allocator's own memory.
BATCH_TOKENS = 1024


def in_batches(windows: list[torch.Tensor]) -> list[torch.Tensor]:
    """Only windows of one length share a batch, so nothing is padded."""
    return [
        batch
        for length, alike in groupby(windows, key=len)
        for batch in torch.stack(list(alike)).split(max(1, BATCH_TOKENS // length))
    ]


@dataclass(frozen=True)
class Tape:
    """One tensor for each batch."""

    folder: Path
    device: torch.device

    def __setitem__(self, batch: int, tensor: torch.Tensor) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        # Writing over the last block's file is several times faster than filling fresh pages.
        with self._path(batch).open("r+b" if self._path(batch).exists() else "wb") as file:
            np.save(file, tensor.cpu().numpy(), allow_pickle=False)

    def __getitem__(self, batch: int) -> torch.Tensor:
        return torch.from_numpy(np.load(self._path(batch), allow_pickle=False)).to(self.device)

    def _path(self, batch: int) -> Path:
        return self.folder / f"{batch}.npy"


@dataclass(frozen=True)
class Streams:
    """What enters a block: in the original model, and in the model compressed so far."""

    original: Tape
    compressed: Tape

    @staticmethod
    def at(folder: Path, device: torch.device) -> "Streams":
        return Streams(Tape(folder / "original", device), Tape(folder / "compressed", device))
