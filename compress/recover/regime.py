"""The hook by which a method changes how the whole model is trained."""

from collections.abc import Callable

import torch

from compress.recover.student import Trainable


class Regime:
    """By itself it changes nothing. `done` is the fraction of the training that is over."""

    decay_from = 0.0  # The learning rate holds until this fraction is done, and then falls to 0.

    def start(self, trainable: Trainable) -> None:
        """Sees what is trained, before the first step."""

    def before_step(self, step: int, done: float) -> None:
        """Sets the model up for one step."""

    def penalty(self, done: float) -> torch.Tensor | float:
        """What it adds to a step's loss."""
        return 0.0

    def after_step(self) -> None:
        """Sees the model once the optimizer has changed it."""

    def held_out_kl(self, measure: Callable[[], float]) -> float:
        """The KL that judges the model. `measure` gives that of the model as it stands."""
        return measure()

    def cost(self) -> float:
        """What counts against the model besides that KL."""
        return 0.0
