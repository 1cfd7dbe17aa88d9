"""How much memory a run may still take, and how much it keeps for itself."""

import ctypes
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
LARGEST_REUSED, MOST_KEPT = 32 << 20, 128 << 20
CGROUP = Path("/sys/fs/cgroup")
# The files of a limit, of the usage and of the statistics, and the statistic of the page cache,
# in versions 2 and 1 of Linux's control groups.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ("active_file", "inactive_file")),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated on a device, within the container's limit if any."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    return min([psutil.virtual_memory().available, *_room_in_container()])


def reuse_freed_memory() -> None:
    """Has glibc keep some for the next tensors, or page faults take a quarter of a forward pass.

    It can't be undone, so it is only for a process of our own.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED)
        mallopt(M_TRIM_THRESHOLD, MOST_KEPT)


def return_freed_memory() -> None:
    """glibc keeps what is freed between things that stay, which can be most of a process."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _room_in_container() -> list[int]:
    """The page cache counts as free, because the kernel gives it up before it kills."""
    rooms = []
    for limit, usage, statistics, page_cache in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # There is no such group, or its limit reads "max".
            room = int((CGROUP / limit).read_text()) - int((CGROUP / usage).read_text())
            counts = dict(line.split() for line in (CGROUP / statistics).read_text().splitlines())
            rooms.append(room + sum(int(counts.get(name, 0)) for name in page_cache))
    return rooms
