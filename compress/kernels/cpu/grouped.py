"""A mixture's experts, in one call."""

from collections.abc import Sequence

import torch

from compress.kernels.base import Grouped
from compress.kernels.cpu.extension import NativeKernel, native


class NativeGrouped(Grouped):
    def __init__(self, experts: Sequence[NativeKernel]) -> None:
        super().__init__(experts)
        self._linear = native.GroupedLinear([expert.linear for expert in experts])

    def multiply(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        y = torch.empty(len(x), self.rows, dtype=torch.float32, device="cpu")
        inputs, threads = x.float().contiguous().numpy(), torch.get_num_threads()
        self._linear.multiply(inputs, chosen.contiguous().numpy(), y.numpy(), threads)
        return y
