"""GemFilter (Shi et al., 2024), https://arxiv.org/abs/2409.17422.

It evicts nothing. It runs the first prompt as far as a middle layer, and the model then reads only
the tokens that were chosen there, numbered afresh.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn.functional import avg_pool1d

from compress.errors import CompressError
from compress.formats import Tensors
from compress.kv.cache import QuantizedKVCache
from compress.kv.forward import Inputs, chunks
from compress.kv.registry import CachedTokens, CachePolicy, register_cache
from compress.kv.state import LayerPlan
from compress.models.trace.block_call import StopForward

USUAL_DEPTH = 0.6
SMOOTHED_OVER = 5


@register_cache("gemfilter")
class GemFilter(CachePolicy):
    """Shortens the prompt to the tokens that its last one looks at in a middle layer."""

    reads_queries: ClassVar[bool] = True

    layer: int | None = Field(default=None, ge=0)

    def scores(self, cached: CachedTokens, tables: Tensors) -> torch.Tensor:
        """One choice serves all heads."""
        logits = (cached.queries[:, :, -1] @ cached.keys.mT).sum((0, 1))[None]
        smooth = avg_pool1d(logits, SMOOTHED_OVER, 1, SMOOTHED_OVER // 2, count_include_pad=False)
        return smooth.expand_as(cached.tokens)

    def fit(self, plans: list[LayerPlan], decoder: nn.Module) -> list[LayerPlan]:
        super().fit(plans, decoder)
        self._filter_layer(plans)
        return plans

    def rewrite(self, inputs: Inputs, cache: QuantizedKVCache) -> Inputs:
        past = cache.get_seq_length()
        positions = inputs.positions(past)
        if past or all(self.budget_for(n) >= n for n in inputs.real.sum(1).tolist()):
            shifts = positions.new_tensor([[row.position_shift] for row in cache.rows])
            return _at_positions(inputs, positions + shifts)
        kept = self._chosen(inputs, cache)
        width = int(kept.sum(1).max())
        for row, count, last in zip(cache.rows, kept.sum(1), positions[:, -1], strict=True):
            row.gaps = list(range(kept.shape[1] - width))
            row.position_shift = int(count) - int(last) - 1
        shorter = replace(inputs, real=kept).columns(np.argsort(kept, kind="stable")[:, -width:])
        renumbered = torch.from_numpy(shorter.real.cumsum(1) - 1).clamp(min=0)
        return _at_positions(shorter, renumbered.to(positions))

    def _filter_layer(self, plans: list[LayerPlan]) -> int:
        full = [index for index, plan in enumerate(plans) if plan.window is None]
        if self.layer is None:
            return min(full, key=lambda index: abs(index - USUAL_DEPTH * len(plans)))
        if self.layer not in full:
            raise CompressError(f"it has no layer {self.layer} that sees the whole prompt")
        return self.layer

    def _chosen(self, inputs: Inputs, cache: QuantizedKVCache) -> np.ndarray:
        """Marks the tokens to keep, as [sequences, tokens]."""
        factory, plans = cache.factory, list(cache.factory.plans)
        index = self._filter_layer(plans)
        plans[index] = replace(plans[index], kept_queries=1)
        scratch = QuantizedKVCache(factory, cache.spec, plans)
        scratch.expect(len(inputs.real))
        with factory.attention_modules[index].register_forward_hook(_stop):
            for chunk, to_come in chunks(inputs):
                with suppress(StopForward):
                    factory.forward.run(chunk, scratch, to_come)
        kept = np.zeros_like(inputs.real)
        states = scratch.attention_layers[index].states
        for marks, real, state in zip(kept, inputs.real, states, strict=True):
            if real.any():
                _, cached = state.cached_tokens()
                selection = self.select(cached, self.budget_for(cached.length), {})
                marks[real] = selection.kept[0].cpu().numpy()
        return kept


def _at_positions(inputs: Inputs, positions: torch.Tensor) -> Inputs:
    return replace(inputs, per_token=inputs.per_token | {"position_ids": positions})


def _stop(*_: Any) -> None:
    raise StopForward
