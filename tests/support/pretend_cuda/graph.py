"""CUDA graphs on the pretend GPU.

As with real ones, a replay repeats the recorded calls on the same memory and with the same Python
numbers, and a capture changes no tensor.
"""

from contextlib import contextmanager

import torch

from pretend_cuda.mode import tensors_in


class Graph:
    _gpu = None  # Each pretend GPU makes a subclass.

    def __init__(self):
        self._calls = []
        self._before = {}

    def capture_begin(self, *args, **kwargs):
        self._gpu.capture = self
        # Kernels also write through tables of addresses, so any memory on the GPU may change.
        with torch._C.DisableTorchFunction():
            self._before = {id(s): (s, s.clone()) for s in list(self._gpu.storages.values())}

    def record(self, call, inputs):
        """Makes the call, because only that gives its outputs' shapes. `capture_end` undoes it."""
        for storage in (tensor.untyped_storage() for tensor in inputs):
            if id(storage) not in self._before:
                self._before[id(storage)] = storage, storage.clone()
        result = call()
        self._calls.append((call, tensors_in(result)))
        return result

    def capture_end(self):
        self._gpu.capture = None
        self._gpu.counts["captures"] += 1
        with torch._C.DisableTorchFunction():
            for storage, contents in self._before.values():
                storage.copy_(contents)
        self._before.clear()

    def replay(self):
        self._gpu.counts["replays"] += 1
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for call, outputs in self._calls:
                for output, value in zip(outputs, tensors_in(call()), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)

    def pool(self):
        return 0, 0


@contextmanager
def capturing(graph, *args, **kwargs):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()
