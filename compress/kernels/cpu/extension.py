"""The compiled module, and what all kernels built on it share."""

import mmap
import threading
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch

from compress.kernels.base import Kernel

native: Any
try:
    native = import_module("compress.kernels.cpu._native")
except ModuleNotFoundError:
    native = None

HUGE_PAGE = 2 << 20


def huge_pages(nbytes: int) -> memoryview:
    """At least this many zeros, on huge pages where the system has them."""
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return memoryview(bytearray(nbytes))
    region = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may be built without them.
        region.madvise(mmap.MADV_HUGEPAGE)
    address = torch.frombuffer(region, dtype=torch.uint8).data_ptr()
    return memoryview(region)[-address % HUGE_PAGE :]


class Arena:
    """Lays weights end to end on huge pages, which read much faster than small ones.

    A region goes back to the system when the last weight in it is freed.
    """

    def __init__(self, region: int) -> None:
        self._region = region
        self._lock = threading.Lock()
        self._free = memoryview(b"")

    def allocate(self, nbytes: int, copies: int = 1) -> torch.Tensor:
        """Bytes of zero. If they need a new region, it has room for `copies` of this size."""
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.zeros(nbytes, dtype=torch.uint8)
        with self._lock:
            if nbytes > len(self._free):
                self._free = huge_pages(max(copies * (nbytes + 64), self._region))
            memory = torch.frombuffer(self._free, dtype=torch.uint8, count=nbytes)
            self._free = self._free[nbytes + -nbytes % 64 :]
        return memory


allocate = Arena(32 * HUGE_PAGE).allocate


def on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, for a matrix that kernels read where it lies."""
    return allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)


class NativeKernel(Kernel):
    """A weight that the compiled module holds as `linear`."""

    linear: Any

    @property
    def name(self) -> str:  # type: ignore[override]
        return str(native.current_isa())

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.empty(x.shape[0], self.format.rows, dtype=torch.float32, device="cpu")
        self.linear.multiply(x.float().contiguous().numpy(), y.numpy(), torch.get_num_threads())
        return y

    def lookup(self, rows: torch.Tensor) -> torch.Tensor:
        values = torch.empty(len(rows), self.format.columns, dtype=torch.float32, device="cpu")
        indices = rows.long().contiguous().numpy()
        self.linear.decode_rows(indices, values.numpy(), torch.get_num_threads())
        return values

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.stored(),)
