"""Distillation of each block, then of the whole model. Only what helps on held-out text is kept.

The two stages are those of EfficientQAT (Chen et al., 2024, https://arxiv.org/abs/2407.11062).
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from compress.display import progress
from compress.formats import Tensors
from compress.kernels.precision import fast_matmuls
from compress.models.blockwise.activations import Activations
from compress.models.blockwise.chain import Trace, enter_blocks
from compress.models.trace.block_call import Recorder
from compress.recipe import Recover
from compress.recover.loss import divergence
from compress.recover.memory import TrainingMemory, training_memory
from compress.recover.student import Student
from compress.recover.teacher import Teacher
from compress.recover.training import Loss, Timer, Training
from compress.util.memory import free_memory

# The most time that blocks get, if the whole model is tuned afterwards. Solvers leave them little.
BLOCKS_FRACTION = 0.05
TEACHER_BATCHES = 32  # The most that one reading of the original's weights serves.


def kl_from(original: torch.Tensor, model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    """Returns the KL of the model's predictions for `ids` from the logits `original`."""
    return divergence(original, model(ids.to(original.device), use_cache=False).logits)


@torch.no_grad()
def mean_kl(teacher: Trace, model: torch.nn.Module) -> float:
    """Returns the model's KL per token, over the batches that the teacher has run on."""
    total = sum(
        ids.numel() * float(kl_from(teacher.logits(batch), model, ids))
        for batch, ids in enumerate(teacher.batches)
    )
    return total / sum(ids.numel() for ids in teacher.batches)


class Distillation(Training):
    """Trains a language model.

    `origins` has, for each of the student's blocks, the teacher's block that it came from.
    """

    def __init__(
        self, student: Student, teacher: Teacher, step: Recover, folder: Path, origins: list[int]
    ) -> None:
        blocks = teacher.held_out.model.structure.blocks[: len(origins)]
        super().__init__(student, blocks, len(teacher.calibration), step, folder)
        self._teacher = teacher
        self._origins = origins

    def _tune_blocks(self) -> None:
        student, names, origins = self._student, self._blocks, self._origins
        fits = self._memory().checkpointed <= free_memory(self._device)
        is_last_stage = not (self._step.epochs and fits)
        batches = self._teacher.batches[: self._epoch] + self._teacher.held_out.batches
        states = Activations(self._folder / "student", self._device)
        targets = Activations(self._folder / "targets", self._device)
        calls = enter_blocks(Recorder(student.model, names), batches, states.device, states)
        tuned: Tensors = {}
        before: Tensors = {}
        begun = self._time_used()

        def output(index: int, batch: int) -> torch.Tensor:
            return calls[batch][index](student.model.get_submodule(names[index]), states[batch])

        def loss(index: int, batch: int) -> torch.Tensor:
            # Relative for each token, or the few with huge states would be all that counts.
            target = targets[batch]
            error = (output(index, batch) - target).square().sum(-1)
            return (error / (target.square().sum(-1) + 1e-12)).mean()

        with progress("Tuning the blocks", len(names)) as advance, fast_matmuls():
            for origin in self._teacher.run_blocks(batches, targets):
                if origin not in origins:
                    continue
                index = origins.index(origin)
                found = self._tune_block(f"{names[index]}.", partial(loss, index))
                tuned |= found
                before |= student.load(found)
                for batch in range(len(batches)):
                    states[batch] = output(index, batch)
                advance(1)
                # Later blocks were fitted to the untuned ones, so half a pass gains little.
                whole_pass = (self._time_used() - begun) * len(names) / (index + 1)
                if self._time_used() >= 1 or (whole_pass > BLOCKS_FRACTION and not is_last_stage):
                    break
        if not self._keep_if_better(tuned):
            student.load(before)

    def _tune_block(self, prefix: str, loss: Loss) -> Tensors:
        held_out = range(self._epoch, self._epoch + len(self._teacher.held_out.batches))
        with self._student.training(prefix, self._in_bf16) as trainable:
            start = sum(float(loss(batch)) for batch in held_out)
            for _ in self._steps(trainable, loss, 0, self._epoch, lambda: 0.0):
                pass
            helped = sum(float(loss(batch)) for batch in held_out) < start
            return self._student.stored(trainable) if helped else {}

    def _whole_loss(self, first: int, total: int, timed: Timer) -> Loss:
        targets = self._teacher_logits(first, total, timed)
        return lambda step: kl_from(next(targets), self._student.model, self._batch(step))

    def _batch(self, step: int) -> torch.Tensor:
        batches = self._teacher.batches
        return batches[step % len(batches)]

    def _teacher_logits(self, first: int, total: int, timed: Timer) -> Iterator[torch.Tensor]:
        """Yields those of each step. The teacher runs no further ahead than the time will last."""
        step = first
        while step < total:
            fraction = max(timed(), 1e-9)
            affordable = int((step - first) * (1 - fraction) / fraction)
            stop = min(total, step + max(1, min(TEACHER_BATCHES, affordable)))
            batches = [self._batch(later) for later in range(step, stop)]
            yield from self._teacher.logits(batches, self._folder / "targets", self._in_bf16)
            step = stop

    def _memory(self) -> TrainingMemory:
        return training_memory(
            self._teacher.held_out.model.shapes,
            self._blocks,
            tokens=max(ids.numel() for ids in self._teacher.batches),
            vocabulary=self._student.model.config.get_text_config().vocab_size,
            trained_values=self._student.trained_values(),
            packed_bytes=self._student.packed_bytes(),
            frozen=self._step.frozen,
        )

    def _held_out_kl(self) -> float:
        with fast_matmuls():
            return mean_kl(self._teacher.held_out, self._student.model)
