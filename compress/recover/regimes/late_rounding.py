"""Compute-Optimal QAT (Dremov et al., 2025): train unrounded, and round as the rate starts to fall.

The paper's law for the best moment is for runs with far more tokens than parameters, so here it is
an option. Our codes start from the solver's, not from the weights before rounding.

Paper: https://arxiv.org/abs/2509.22935
"""

from compress.recover.regime import Regime
from compress.recover.student import Trainable


class LateRounding(Regime):
    def __init__(self, unrounded: float) -> None:
        self.decay_from = unrounded

    def start(self, trainable: Trainable) -> None:
        self._matrices = trainable.weights.values()

    def before_step(self, step: int, done: float) -> None:
        for matrix in self._matrices:
            matrix.rounds_codes = done >= self.decay_from
