"""What calibration does for a mixture's experts, each of which sees only some of the tokens.

The two models route a token differently, so an expert has no original to be corrected towards. The
experts as a whole do: their common input, and the sum of their outputs.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from compress.kernels.linalg import product
from compress.models.trace.structure import matrix_of, set_matrix
from compress.pipeline.layerwise.sinks import restraint_of
from compress.solve import InputProcessing, Statistics

Observers = Mapping[str, tuple[InputProcessing, Statistics]]  # By projection.
# For each column. More would hide what is particular to an expert.
BORROWED_TOKENS = 0.5


class RoutedInputs:
    """Collects the inputs of one matrix in each expert, a batch at a time."""

    def __init__(self, observers: Observers) -> None:
        self._observers = observers
        self._inputs: dict[str, torch.Tensor] = {}

    def note_routing(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._chosen, self._gates = [*args, *kwargs.values()][1:3]

    def see(self, name: str, x: torch.Tensor) -> None:
        self._inputs[name] = x

    def add(self, lacking: torch.Tensor | None, emphasis: torch.Tensor) -> None:
        """Adds the batch to the statistics. A token counts by its gate times its `emphasis`.

        `lacking` is what the sum of the experts' outputs lacks. Each takes a share of that, so
        together they never make up for more than all of it.
        """
        if lacking is not None:
            lacking = lacking * restraint_of(lacking * emphasis.clamp(max=1))
        gates = self._gates.float()
        shares = gates.square() / gates.square().sum(1, keepdim=True).clamp(min=1e-30)
        gates, shares = gates * emphasis, shares * emphasis
        for name, (processing, statistics) in self._observers.items():
            tokens, rank = torch.where(self._chosen == int(name.rpartition(".")[2]))
            if len(tokens):
                x = processing.seen(self._inputs.pop(name)) * gates[tokens, rank, None]
            else:  # It still gets the same sums as in any other process.
                x = gates.new_empty(0, statistics.columns)
            share = None if lacking is None else lacking[tokens] * shares[tokens, rank, None]
            statistics.add(x, output_error=share)


def correct_readers(readers: Collection[nn.Module], inputs: Statistics, strength: float) -> None:
    """Makes up for the error in an input, by one linear map that all of its readers take."""
    inputs.finish()
    identity = torch.eye(inputs.columns, device=inputs.sums()[0].device)
    change = (inputs.problem(identity, strength).weight - identity).T.contiguous()
    for module in readers:
        set_matrix(module, matrix_of(module) + product(matrix_of(module), change))


def share_tokens(experts: Collection[Statistics], tokens: int) -> None:
    """Gives each expert some tokens like the others', so that a rare one has data too.

    `tokens` is the number that were routed to them.
    """
    first = next(iter(experts))
    mean = torch.zeros_like(first.sums()[0])
    for each in experts:
        mean += each.sums()[0]
    mean /= max(1, sum(each.tokens for each in experts))
    count = min(tokens, int(BORROWED_TOKENS * first.columns))
    for each in experts:
        each.sums()[0].add_(mean, alpha=count)
        each.tokens += count
