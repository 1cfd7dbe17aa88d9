"""What errors in a matrix's outputs cost, as gradients show it.

To second order, an error E adds ½ Σₜ (gₜᵀ E xₜ)² to the model's KL, over the tokens t. For most
tokens that is near ½ tr(G E H Eᵀ), with G the Fisher information at the outputs. Attention sinks
are the exception. Every later token reads their values, so their gradients are thousands of times
the usual, and their inputs are unlike any other's. They are kept apart, and added to H.
"""

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import normalize

from compress.kernels.moments import add_moments, mirror_upper

SINK_RATIO = 100.0  # Of a sink's squared gradient, to that of the token at the 90th percentile.
MOST_SINKS = 8  # In a batch.
# Of G's diagonal. It stands for all that the product of two factors misses.
DAMPING = 0.4
SCARCITY = 7.5  # As for H, more of the median is added where there are few tokens for each row.
# Every row's weight gets this fraction of the mean: a short text says little of what it lacks.
ROW_FLOOR = 0.1


@dataclass(frozen=True)
class OutputFisher:
    """The result for one matrix.

    Attributes:
        rows: G's diagonal, without the sinks.
        matrix: G up to a factor, if it was measured.
        sinks: S [count, columns], such that H + SᵀS weighs the sinks as their gradients do.
        tokens: How many were measured.
    """

    rows: torch.Tensor
    matrix: torch.Tensor | None
    sinks: torch.Tensor
    tokens: int

    def with_scaled_inputs(self, scales: torch.Tensor | None) -> "OutputFisher":
        return self if scales is None else replace(self, sinks=self.sinks * scales)


def floored(rows: torch.Tensor, floor: float = ROW_FLOOR) -> torch.Tensor:
    """G's diagonal, drawn towards its mean."""
    return ((rows + floor * rows.mean()) / (1 + floor)).clamp(min=1e-20)


def damped(matrix: torch.Tensor, tokens: int, damping: float = DAMPING) -> torch.Tensor:
    """A G that was measured on this many tokens, with a larger diagonal."""
    diagonal = matrix.diagonal()
    floor = (1 / 8 + SCARCITY * len(diagonal) / tokens) * diagonal[diagonal > 0].median()
    return matrix.diagonal_scatter(diagonal + damping * (diagonal + floor))


class FisherSums:
    """Gathers one matrix's gradients, over a known number of batches."""

    def __init__(
        self, shape: tuple[int, ...], batches: int, with_matrix: bool, device: torch.device
    ) -> None:
        rows, columns = shape
        self._squares = torch.zeros(rows, device=device)
        self._moment = torch.zeros(rows, rows, device=device) if with_matrix else None
        self._sinks = torch.zeros(batches, MOST_SINKS, columns, device=device)

    def add(self, batch: int, x: torch.Tensor | None, gradients: torch.Tensor) -> None:
        """Takes the inputs, if sinks are to be looked for, and the gradients at the outputs."""
        gradients = gradients.flatten(0, -2)
        squares = gradients.square()
        if x is not None:
            sizes = squares.sum(1)
            largest, tokens = sizes.topk(min(MOST_SINKS, len(sizes)))
            tokens = tokens[largest > SINK_RATIO * sizes.quantile(0.9).clamp(min=1e-30)]
            squares[tokens] = 0
            weights = sizes[tokens] / squares.sum(1).mean().clamp(min=1e-30)
            self._sinks[batch, : len(tokens)] = x.flatten(0, -2)[tokens] * weights[:, None].sqrt()
        self._squares += squares.sum(0)
        if self._moment is not None:  # All tokens count alike, or a few would swamp it.
            add_moments(self._moment, normalize(gradients, eps=1e-30))

    def sums(self) -> list[torch.Tensor]:
        """What processes add together before `finish`."""
        return [each for each in (self._squares, self._moment, self._sinks) if each is not None]

    def finish(self, tokens: int) -> OutputFisher:
        moment, sinks = self._moment, self._sinks.flatten(0, 1)
        if moment is not None and moment.diagonal().max() > 0:
            mirror_upper(moment.div_(moment.diagonal().max()))
        else:
            moment = None
        sinks = sinks[sinks.any(1)] / tokens**0.5
        return OutputFisher(self._squares / tokens, moment, sinks, tokens)
