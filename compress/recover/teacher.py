"""The original model's outputs. Only one of its blocks is in memory at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from compress.kernels.precision import bf16_attention
from compress.models.blockwise.activations import Activations
from compress.models.blockwise.chain import Trace, enter_blocks


@dataclass(frozen=True)
class Teacher:
    """The original model, and the text to learn it from.

    Attributes:
        held_out: The original, after it has run on the held-out batches.
        fresh: Batches that no solver has seen.
        calibration: Batches that the solvers have already fitted, so training takes them last.
    """

    held_out: Trace
    fresh: list[torch.Tensor]
    calibration: list[torch.Tensor]

    @property
    def batches(self) -> list[torch.Tensor]:
        return self.fresh + self.calibration

    def run_blocks(
        self, batches: list[torch.Tensor], states: Activations, in_bf16: bool = False
    ) -> Iterator[int]:
        """Yields each block's index, once `states` holds its outputs for these batches."""
        model = self.held_out.model
        calls = enter_blocks(model.recorder(), batches, states.device, states)
        for index, name in enumerate(model.structure.blocks):
            model.load(model.read(name))
            block = model.module.get_submodule(name)
            with torch.no_grad(), self._autocast(in_bf16), bf16_attention(model.device, in_bf16):
                for batch, by_block in enumerate(calls):
                    states[batch] = by_block[index](block, states[batch])
            model.unload(name)
            yield index

    def logits(
        self, batches: list[torch.Tensor], folder: Path, in_bf16: bool
    ) -> Iterator[torch.Tensor]:
        """Yields each batch's logits. The weights are read once for all of them."""
        states = Activations(folder, self.held_out.model.device)
        for _ in self.run_blocks(batches, states, in_bf16):
            pass
        for batch, ids in enumerate(batches):
            yield self._logits(ids.to(states.device), states[batch], in_bf16)

    def _logits(self, ids: torch.Tensor, hidden: torch.Tensor, in_bf16: bool) -> torch.Tensor:
        with torch.no_grad(), self._autocast(in_bf16):
            return self.held_out.model.recorder().logits_of(ids, hidden)

    def _autocast(self, enabled: bool) -> torch.autocast:
        return torch.autocast(self.held_out.model.device.type, torch.bfloat16, enabled)
