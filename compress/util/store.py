"""What the original computed, kept so that the next evaluation skips it."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load, save

from compress.util.files import write_whole

KEPT_SECONDS = 30 * 24 * 3600  # Since the last use.


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def cache_root() -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "compress"


@dataclass(frozen=True)
class Cache:
    """Results on disk, by key. An entry that is damaged counts as absent."""

    folder: Path

    def remember(self, key: object, compute: Callable[[], Any]) -> Any:
        """Returns the stored value, or computes and stores it. JSON must be able to hold it."""
        if (stored := self.recall(key)) is not None:
            return stored
        content = json.dumps(compute()).encode()
        write_whole(self.folder / f"{digest(key)}.json", content)
        return json.loads(content)

    def recall(self, key: object) -> Any:
        """The stored value, or None."""
        with suppress(OSError, ValueError):
            return json.loads((self.folder / f"{digest(key)}.json").read_bytes())
        return None

    def states(self, window: torch.Tensor) -> torch.Tensor | None:
        with suppress(OSError, SafetensorError):
            return load(self._path(window).read_bytes())["states"]
        return None

    def keep_states(self, window: torch.Tensor, states: torch.Tensor) -> None:
        write_whole(self._path(window), save({"states": states.cpu().contiguous()}))

    def _path(self, window: torch.Tensor) -> Path:
        return self.folder / f"{digest(window.tolist())}.safetensors"


@contextmanager
def open_cache(*identity: object) -> Iterator[Cache]:
    """Opens the cache of the model that `identity` describes, and drops those long unused.

    It is temporary if the user's cache is read-only, or if the first part of `identity` is None.
    """
    folder = cache_root() / "baselines" / digest(*identity)
    if identity[0] is not None and _prepare(folder):
        yield Cache(folder)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            yield Cache(Path(temporary))


def _prepare(folder: Path) -> bool:
    """Returns whether the folder can be written."""
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        for other in folder.parent.iterdir():
            if other.stat().st_mtime < time.time() - KEPT_SECONDS:
                shutil.rmtree(other)
    return os.access(folder, os.W_OK)
