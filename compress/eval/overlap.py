"""Whether a checkpoint was calibrated on the text that scores it.

Checkpoints get published, so the trace of the text is kept in this user's cache and not in them.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from compress.checkpoint.manifest import Manifest
from compress.errors import CompressError
from compress.text.documents import TextSource, paths_of
from compress.util.files import write_whole
from compress.util.store import cache_root, digest

RUN = 32  # Tokens. Unrelated texts rarely share a run this long.
CHANCE = 0.01  # The fraction of runs that boilerplate may explain.
OPENING = 1 << 20  # Bytes, by which a file is known.


def remember_calibration(manifest: Manifest, source: TextSource | None, samples: list[Any]) -> None:
    if not samples or not isinstance(samples[0], torch.Tensor):  # Images are never scored.
        return
    with suppress(OSError, CompressError):  # A read-only cache only costs the warning.
        _note(manifest).parent.mkdir(parents=True, exist_ok=True)
        write_whole(
            _note(manifest), np.append(_file_hash(source, "train"), _hashes(samples)).tobytes()
        )


def was_calibrated_on(manifest: Manifest, source: TextSource | None, windows: torch.Tensor) -> bool:
    """Whether the passages or the file are the same. Samples of one file may not overlap."""
    with suppress(OSError, ValueError, IndexError):
        note = np.fromfile(_note(manifest), np.int64)
        file, seen, scored = note[0], note[1:], _hashes(windows)
        shared = int(np.isin(seen, scored).sum())
        is_same_file = file != 0 and file == _file_hash(source, "test")
        return bool(is_same_file) or shared > CHANCE * min(len(seen), len(scored))
    return False


def _file_hash(source: TextSource | None, split: str) -> int:
    """A hash of the start of the source's first file, or zero if it has no file."""
    for path in paths_of(source, split)[:1]:
        with path.open("rb") as file:
            return int.from_bytes(hashlib.sha256(file.read(OPENING)).digest()[:7])
    return 0


def _hashes(sequences: Iterable[torch.Tensor]) -> np.ndarray:
    powers = np.full(RUN, 1_000_003, np.int64).cumprod()
    runs = [np.convolve(s.cpu().numpy(), powers, "valid") for s in sequences if len(s) >= RUN]
    return np.unique(np.concatenate([np.empty(0, np.int64), *runs]))


def _note(manifest: Manifest) -> Path:
    return cache_root() / "calibrations" / digest(sorted(manifest.shards.items()))
