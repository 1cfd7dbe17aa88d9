"""Once-for-All (Cai et al., 2020): each step trains one of a model's nested sizes.

The paper adds smaller sizes in stages, and varies the depth too. Ours draws evenly from the widths.

Paper: https://arxiv.org/abs/1908.09791
"""

import random
from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch
from torch import nn
from torch.nn.functional import pad

from compress.models.modules.nesting import NestedMlp, Nesting
from compress.recover.regime import Regime
from compress.recover.student import Trainable


class SampledWidths(Regime):
    """The units past a size's width are masked where they are read."""

    def __init__(self, model: nn.Module, nesting: Nesting) -> None:
        self._nesting, self._size = nesting, 0
        self._mask_in(model.get_submodule)

    def start(self, trainable: Trainable) -> None:
        self._mask_in(trainable.weights.__getitem__)  # These now stand in for the modules.

    def before_step(self, step: int, done: float) -> None:
        self._size = random.Random(step).randrange(self._nesting.sizes)

    def held_out_kl(self, measure: Callable[[], float]) -> float:
        """The mean over the smallest size, a middle one and the whole."""
        last, found = self._nesting.sizes - 1, []
        for size in (last, last // 2, 0):
            self._size = size
            found.append(measure())
        return fmean(found)

    def _mask_in(self, module_named: Callable[[str], nn.Module]) -> None:
        for mlp in self._nesting.mlps:
            module_named(mlp.consumer).register_forward_pre_hook(partial(self._masked, mlp))

    def _masked(self, mlp: NestedMlp, _: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        width = mlp.widths[self._size]
        return pad(args[0][..., :width], (0, args[0].shape[-1] - width))
