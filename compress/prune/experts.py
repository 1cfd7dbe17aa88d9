"""Choosing the experts of one layer that stay."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

SWAPS, MERGES = 32, 16  # Tries of EEP's two searches.
NOISE, CHANGED_SHARE = 0.065, 0.25


@dataclass(frozen=True)
class Usage:
    tokens: torch.Tensor  # [experts]: how many were routed to each,
    output: torch.Tensor  # and the sum over them of gate · ‖output‖.


@dataclass(frozen=True)
class Experts:
    kept: torch.Tensor  # Their routers' rows stay.
    mix: torch.Tensor | None = None  # [kept, experts]: each one's weights, as a sum of the old.


# The error of the layer's output on a sample of tokens.
Error = Callable[[Experts], float]


def frequency(usage: Usage, count: int, error: Error) -> Experts:
    return Experts(usage.tokens.topk(count).indices.sort().values)


def reap(usage: Usage, count: int, error: Error) -> Experts:
    """Lasby et al., 2025. The mean over an expert's own tokens spares rare specialists."""
    return Experts((usage.output / usage.tokens.clamp(min=1)).topk(count).indices.sort().values)


def eep(usage: Usage, count: int, error: Error) -> Experts:
    """Liu et al., 2024: a search by mutation, first for the experts and then for their merging.

    It is scored by the layer's own error, and starts from the best of the one-shot choices.
    """
    total, draw = len(usage.tokens), random.Random(0)
    starts = [method(usage, count, error) for method in (reap, frequency)]
    starts.append(Experts(usage.output.topk(count).indices.sort().values))
    least, best = min(((error(start), start) for start in starts), key=lambda pair: pair[0])
    rank = usage.output.argsort().argsort().tolist()
    for attempt in range(SWAPS + MERGES):
        kept = best.kept.tolist()
        if attempt < SWAPS:
            # Weak experts leave, and strong ones return, more often than the others.
            leaving = min(draw.choices(kept, k=4), key=rank.__getitem__)
            gone = [expert for expert in range(total) if expert not in kept]
            coming = max(draw.choices(gone, k=2), key=rank.__getitem__)
            trial = Experts(best.kept.new_tensor(sorted({*kept, coming} - {leaving})))
        else:
            mix = torch.eye(total)[kept] if best.mix is None else best.mix.clone()
            noise = [draw.gauss(0, NOISE) * (draw.random() < CHANGED_SHARE) for _ in range(total)]
            mix[draw.randrange(count)] += torch.tensor(noise)
            trial = Experts(best.kept, mix)
        if (found := error(trial)) < least:
            least, best = found, trial
    return best


EXPERTS: dict[str, Callable[[Usage, int, Error], Experts]] = {
    "reap": reap,
    "eep": eep,
    "frequency": frequency,
}
