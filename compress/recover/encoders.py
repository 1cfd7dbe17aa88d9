"""Distillation of a model that doesn't continue text, on its predictions, features and labels.

The losses and their weights are those of GPUSQ-ViT (Yu et al., 2023,
https://arxiv.org/abs/2305.10727), here in one stage, after both pruning and quantization.
"""

import random
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from compress.kernels.precision import fast_matmuls
from compress.models.blockwise.activations import LABEL
from compress.models.heads import Predictions, by_position
from compress.models.modules.matrices import matmul_outputs
from compress.models.trace.structure import matrix_of, projections
from compress.models.whole import WholeOriginal
from compress.recipe import Recover
from compress.recover.memory import TrainingMemory, training_memory
from compress.recover.student import Student
from compress.recover.training import Loss, Timer, Training

FEATURE_WEIGHT, LABEL_WEIGHT = 0.5, 0.1  # Beside that of the predictions, which is 1.


class EncoderDistillation(Training):
    """The original runs beside the student, in one piece.

    `fresh` are batches that no solver has seen, and so they come before those of `calibration`.
    """

    def __init__(
        self,
        student: Student,
        original: WholeOriginal,
        blocks: list[str],
        fresh: list[Any],
        calibration: list[Any],
        step: Recover,
        folder: Path,
    ) -> None:
        super().__init__(student, blocks, len(calibration), step, folder)
        self._original = original
        draw = random.Random(0)  # Texts come in the order of their lengths.
        self._batches = [b for each in (fresh, calibration) for b in draw.sample(each, len(each))]

    def _tune_blocks(self) -> None:
        """The loss on features takes the place of this stage."""

    def _whole_loss(self, first: int, total: int, timed: Timer) -> Loss:
        return lambda step: self._loss(self._batches[step % len(self._batches)])

    def _loss(self, batch: Any) -> torch.Tensor:
        with torch.no_grad():
            expected, targets = self._run(self._original.model, batch)
        found, features = self._run(self._student.model, batch)
        # Relative at each position, or the few with huge states would be all that counts.
        errors = [
            ((features[name] - target).square().sum(-1) / (target.square().sum(-1) + 1e-12)).mean()
            for name, target in targets.items()
        ]
        loss = found.loss_from(expected).mean() + FEATURE_WEIGHT * sum(errors) / max(1, len(errors))
        if LABEL in batch and (batch[LABEL] >= 0).any():
            labels = batch[LABEL].to(self._device)
            loss = loss + LABEL_WEIGHT * cross_entropy(found.values[:, 0], labels, ignore_index=-1)
        return loss

    def _run(self, model: PreTrainedModel, batch: Any) -> tuple[Predictions, dict[str, Any]]:
        """Also gives each block's output, as [examples, positions, width]."""
        features = {}

        def keep(name: str, _: object, args: object, output: Any) -> None:
            hidden = output if isinstance(output, torch.Tensor) else output[0]
            features[name] = by_position(hidden).clone()  # The model may go on in place.

        with ExitStack() as hooks:
            for name in self._blocks:
                block = model.get_submodule(name)
                hooks.enter_context(block.register_forward_hook(partial(keep, name)))
            return self._original.predict(model, batch), features

    def _memory(self) -> TrainingMemory:
        """The activations are counted on the largest batch."""
        model = self._original.model
        modules = {
            name: module
            for block in self._blocks
            for name, module in projections(model.get_submodule(block), f"{block}.")
        }
        rows: list[int] = []

        def count(module: torch.nn.Module, _: object, y: torch.Tensor) -> None:
            rows.append(matmul_outputs(module, y).shape[:-1].numel())

        with ExitStack() as hooks, torch.no_grad():
            for module in modules.values():
                hooks.enter_context(module.register_forward_hook(count))
            largest = max(self._batches, key=lambda batch: sum(map(torch.numel, batch.values())))
            predictions = self._original.predict(model, largest)
        tokens = max(1, sum(rows) // max(1, len(rows)))
        return training_memory(
            {name: matrix_of(module).shape for name, module in modules.items()},
            self._blocks,
            tokens=tokens,
            vocabulary=predictions.values.numel() // tokens,
            trained_values=self._student.trained_values(),
            packed_bytes=self._student.packed_bytes(),
            frozen=self._step.frozen,
        )

    def _held_out_kl(self) -> float:
        with fast_matmuls():
            return self._original.mean_loss(self._student.model)
