"""The loop that every distillation shares: its time, its rate, its checks and its resumption."""

import gc
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from compress.checkpoint.report import Recovery
from compress.display import log, progress, size
from compress.formats import Tensors
from compress.kernels.precision import bf16_attention, fast_matmuls, has_bf16_matmuls
from compress.recipe import Recover
from compress.recover.memory import TrainingMemory
from compress.recover.regime import Regime
from compress.recover.regimes import regimes_for
from compress.recover.student import Student, Trainable
from compress.util.files import write_whole
from compress.util.memory import free_memory

RATE_AT_UNIT_KL = 4e-3
TRAINING_FRACTION = 0.97  # The rest of the time is for the last check.
CHECKS = 8
WARM_UP = 0.05
KL_THAT_HIDES_BF16 = 0.05

Loss = Callable[[int], torch.Tensor]  # That of a step.
Timer = Callable[[], float]  # Gives the fraction of the time that is spent.


class Training(ABC):
    """Trains a student as a recipe's step says. Only what helps on held-out data is kept.

    Args:
        student: The compressed model.
        blocks: The names of its blocks.
        epoch: The batches in one epoch.
        step: The recipe's settings.
        folder: Where it saves what it resumes from.
    """

    def __init__(
        self, student: Student, blocks: list[str], epoch: int, step: Recover, folder: Path
    ) -> None:
        self._student = student
        self._blocks = blocks
        self._epoch = epoch
        self._step = step
        self._folder = folder
        self._device: torch.device = student.model.device
        self._tuned: Tensors = {}
        self._regimes = regimes_for(step, student.model)
        self._state: Recovery

    def run(self) -> tuple[Tensors, Recovery]:
        """Returns the tensors that were improved, and a record for the report."""
        self._started = time.monotonic()
        if not self._resume():
            kl = self._judged_kl()
            self._state = Recovery(kl_before=kl, kl=kl)
            if self._step.blocks and self._time_used() < 1:
                self._tune_blocks()
            self._save()
        self._tune_whole()
        if not self._tuned:
            self._state.notes.append("Training did not help, so the untrained model is kept.")
        return self._tuned, self._state

    @abstractmethod
    def _tune_blocks(self) -> None:
        """Tunes each block alone, before the whole model."""

    @abstractmethod
    def _whole_loss(self, first: int, total: int, timed: Timer) -> Loss:
        """The whole model's loss, which is asked for at each step from `first` on, in turn."""

    @abstractmethod
    def _memory(self) -> TrainingMemory: ...

    @abstractmethod
    def _held_out_kl(self) -> float: ...

    @property
    def _rate(self) -> float:
        kl = min(1, max(0, self._state.kl))
        return self._step.learning_rate or RATE_AT_UNIT_KL * math.sqrt(kl)

    @property
    def _in_bf16(self) -> bool:
        """Whether training multiplies in BF16. The held-out checks never do."""
        return self._state.kl_before > KL_THAT_HIDES_BF16 and has_bf16_matmuls(self._device)

    def _time_used(self) -> float:
        """Returns the fraction of the time budget that is spent."""
        return (time.monotonic() - self._started) / (60 * self._step.minutes)

    def _tune_whole(self) -> None:
        student, state = self._student, self._state
        total = self._step.epochs * self._epoch
        if state.steps >= total or self._time_used() >= 1:
            return
        gc.collect()  # The blocks' stage leaves cycles that hold hidden states.
        needed = self._memory()
        free = free_memory(self._device)
        if needed.checkpointed > free:
            state.notes.append("The whole model was not tuned, for lack of memory.")
            log.warning(
                "Tuning the whole model takes %s more memory, and %s is free, so it is left out.",
                size(needed.checkpointed),
                size(free),
            )
            return
        checkpointed = self._blocks if needed.plain > free else []
        used = self._time_used()
        checks = 0

        def timed() -> float:
            left = TRAINING_FRACTION - used
            return (self._time_used() - used) / left if left > 0 else 1.0

        whole_loss = self._whole_loss(state.steps, total, timed)

        def loss(step: int) -> torch.Tensor:
            # A block that runs again in the backward pass would do so outside this context.
            with bf16_attention(self._device, self._in_bf16 and not checkpointed):
                return whole_loss(step)

        with (
            student.training("", self._in_bf16, checkpointed) as trainable,
            progress("Distilling", CHECKS) as advance,
            fast_matmuls(),
        ):
            for regime in self._regimes:
                regime.start(trainable)
            state.cost = self._cost() if state.cost is None else state.cost
            for done in self._steps(trainable, loss, state.steps, total, timed, self._regimes):
                state.steps += 1
                if int(done * CHECKS) > checks:
                    advance(min(CHECKS, int(done * CHECKS)) - checks)
                    checks = int(done * CHECKS)
                    self._keep_if_better(student.stored(trainable), self._cost())
                    self._save()

    def _steps(
        self,
        trainable: Trainable,
        loss: Loss,
        first: int,
        total: int,
        timed: Timer,
        regimes: Sequence[Regime] = (),
    ) -> Iterator[float]:
        """After each step, yields the fraction that is done: of the steps, or of the time."""
        parameters = trainable.parameters
        optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.95), eps=1e-12, fused=True)
        rate = self._rate
        done = first / total
        decay = 1 - max((regime.decay_from for regime in regimes), default=0)
        for matrix in trainable.weights.values():
            matrix.pace_codes(total * (1 - 2 * decay / 3))  # The sum of the squared rates.
        for step in range(first, total):
            for regime in regimes:
                regime.before_step(step, done)
            with torch.enable_grad():
                (loss(step) + sum(regime.penalty(done) for regime in regimes)).backward()
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            if not torch.nn.utils.get_total_norm(gradients).isfinite():
                self._state.notes[:] = ["A loss turned NaN, so the last good state is kept."]
                yield 1.0
                return
            del gradients
            rise = min(1, (step - first + 1) / (WARM_UP * min(total, 100)))
            optimizer.param_groups[0]["lr"] = rate * rise * min(1, (1 - done) / decay)
            optimizer.step()
            optimizer.zero_grad()
            for regime in regimes:
                regime.after_step()
            yield (done := max((step + 1) / total, timed()))
            if done >= 1:
                return

    def _judged_kl(self) -> float:
        measure: Callable[[], float] = self._held_out_kl
        for regime in self._regimes:
            measure = partial(regime.held_out_kl, measure)
        return measure()

    def _cost(self) -> float:
        return sum(regime.cost() for regime in self._regimes)

    def _keep_if_better(self, tensors: Tensors, cost: float | None = None) -> bool:
        """Keeps the tensors that the student is running with, if they lower the held-out KL.

        With a regime's `cost`, it is the sum of the two that must fall.
        """
        kl = self._judged_kl()
        log.info("The held-out KL is %.4g, from %.4g.", kl, self._state.kl_before)
        is_better = kl + (cost or 0) < self._state.kl + (self._state.cost or 0) and all(
            t.float().isfinite().all() for t in tensors.values()
        )
        if is_better:
            self._tuned |= tensors
            self._state.kl, self._state.cost = kl, cost
        return is_better

    def _save(self) -> None:
        self._state.seconds = time.monotonic() - self._started
        record = torch.tensor(list(self._state.model_dump_json().encode()), dtype=torch.uint8)
        write_whole(self._folder / "tuned.safetensors", save(self._tuned | {"": record}))

    def _resume(self) -> bool:
        """Loads the best state so far, if there is one. The optimizer's moments start afresh."""
        if not (self._folder / "tuned.safetensors").exists():
            return False
        self._tuned = load_file(self._folder / "tuned.safetensors", backend="pread")
        self._state = Recovery.model_validate_json(self._tuned.pop("").numpy().tobytes())
        self._started -= self._state.seconds
        self._student.load(self._tuned)
        log.info("Resuming the distillation after %d steps.", self._state.steps)
        return True
