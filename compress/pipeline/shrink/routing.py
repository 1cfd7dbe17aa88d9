"""What a choice of experts is made from: their use, and the layer's output on some tokens."""

from functools import partial
from typing import Any

import torch
from torch import nn

from compress.kernels.precision import fast_matmuls
from compress.models.modules.mixture import Mixture
from compress.models.trace.block_call import StopForward
from compress.models.trace.stages import Stage
from compress.pipeline.layerwise.sinks import FIRST_TOKEN_WEIGHT
from compress.pipeline.layerwise.statistics import BlockCalibration
from compress.prune.experts import Experts, Usage

SEARCH_TOKENS = 1024  # That a choice of experts is scored on.


class Routing:
    """Runs the calibration batches through one layer's router, with all of its experts."""

    def __init__(
        self,
        mixture: Mixture,
        stage: Stage,
        calibration: BlockCalibration,
        batches: list[torch.Tensor],
    ) -> None:
        self._mixture = mixture
        self._stride, self._texts = len(batches), sum(map(len, batches))
        self._sample: list[torch.Tensor] = []
        device = next(mixture.module.parameters()).device
        self.usage = Usage(*torch.zeros(3, mixture.count, device=device))
        calibration.watch(stage, mixture.prefix, self._see)
        self._expected = self._output()

    def error(self, trial: Experts) -> float:
        """Leaves the layer with these experts, and gives the error of its output."""
        self._mixture.keep(trial.kept, trial.mix)
        return float((self._output() - self._expected).square().sum())

    def _see(self, x: torch.Tensor) -> None:
        self._sample.append(x.flatten(0, -2)[:: self._stride])
        count = partial(self._count, x.shape[-2])
        with self._mixture.experts.register_forward_pre_hook(count, with_kwargs=True):
            self._mixture.module.forward(x)

    def _count(self, length: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        x, chosen, gates = [*args, *kwargs.values()][:3]
        mixture, usage = self._mixture, self.usage
        for expert in range(mixture.count):
            tokens, rank = torch.where(chosen == expert)
            sizes = gates[tokens, rank] * mixture.experts.run(expert, x[tokens]).norm(dim=1)
            first = sizes[tokens % length == 0]
            usage.tokens[expert] += len(tokens)
            usage.output[expert] += sizes.sum()
            usage.opening[expert] += FIRST_TOKEN_WEIGHT * first.sum() / self._texts
        raise StopForward

    @fast_matmuls()
    def _output(self) -> torch.Tensor:
        y = self._mixture.module(torch.cat(self._sample)[None, :SEARCH_TOKENS])
        return y if isinstance(y, torch.Tensor) else y[0]
