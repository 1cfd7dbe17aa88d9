"""SlimFit (Ardakani et al., 2023): each step trains only the matrices that changed most last time.

A frozen matrix keeps neither its input nor its decoded values for the backward pass. The paper also
quantizes the other saved activations, which ours leaves as they are.

Paper: https://arxiv.org/abs/2305.18513
"""

import random

import torch
from torch.nn.utils import parameters_to_vector

from compress.recover.regime import Regime
from compress.recover.student import Trainable
from compress.recover.tunable import Tunable

UNTRIED = 1e9  # Scores start above this, so that every matrix gets a turn.


class Freezing(Regime):
    def __init__(self, frozen: float) -> None:
        self._frozen = frozen
        self._scores: dict[Tunable, float] = {}
        self._before: dict[Tunable, torch.Tensor] = {}

    def start(self, trainable: Trainable) -> None:
        draw, matrices = random.Random(0), trainable.weights.values()
        self._scores = {each: UNTRIED * (1 + draw.random()) for each in matrices if each.offsets}

    def before_step(self, step: int, done: float) -> None:
        ranked = sorted(self._scores, key=self._scores.__getitem__, reverse=True)
        count = max(1, round((1 - self._frozen) * len(ranked)))
        for place, matrix in enumerate(ranked):
            for offset in matrix.offsets.values():
                offset.requires_grad_(place < count)
        self._before = {matrix: _changes(matrix) for matrix in ranked[:count]}

    def after_step(self) -> None:
        for matrix, before in self._before.items():
            self._scores[matrix] = float((_changes(matrix) - before).abs().mean())
        self._before = {}


def _changes(matrix: Tunable) -> torch.Tensor:
    """They are already relative to each tensor's size."""
    return parameters_to_vector(offset.change.detach() for offset in matrix.offsets.values())
