"""BackSlash (Wu et al., 2025): training with a penalty on the bits that entropy coding will spend.

Under a generalized Gaussian prior, a code c takes |c/s|^ν nats, and a constant. The paper trains
weights from scratch, and ours trains the integer codes of a finished model.

Paper: https://arxiv.org/abs/2504.16968
"""

import math

import torch

from compress.entropy.priors import scale_of, shape_of
from compress.errors import CompressError
from compress.recover.regime import Regime
from compress.recover.student import Trainable

EPSILON = 0.25  # In codes. Below ν = 1, the slope at 0 would be infinite.
LAST_PENALISED = 0.9  # The training ends without it.


class RatePenalty(Regime):
    """`worth` is the KL that saving one bit on every weight is worth."""

    def __init__(self, worth: float) -> None:
        self._worth = worth

    def start(self, trainable: Trainable) -> None:
        self._matrices = list(trainable.weights.values())
        codes = self._codes()
        if not codes:
            raise CompressError("rate_penalty trains integer codes: use a scheme such as W4A16")
        self._count = sum(each.numel() for each in codes)
        self._priors = [(nu := shape_of(each), max(EPSILON, scale_of(each, nu))) for each in codes]

    def penalty(self, done: float) -> torch.Tensor | float:
        if done >= LAST_PENALISED:
            return 0.0
        nats = sum(
            (((codes.abs() + EPSILON) / scale) ** nu).sum()
            for codes, (nu, scale) in zip(self._codes(), self._priors, strict=True)
        )
        return self._worth * nats / math.log(2) / self._count

    def cost(self) -> float:
        """The worth of the codes' entropy, by their true counts."""
        tallies = (codes.round().unique(return_counts=True)[1] for codes in self._codes())
        bits = sum(float((counts * (counts.sum() / counts).log2()).sum()) for counts in tallies)
        return self._worth * bits / self._count

    def _codes(self) -> list[torch.Tensor]:
        return [codes for matrix in self._matrices for codes in matrix.centred_codes()]
