"""Choosing the experts of one layer that stay."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

SWAPS, MERGES = 32, 16  # Tries of EEP's two searches.
NOISE = 0.065  # The standard deviation of a mutation of the merging coefficients.
MUTATION_RATE = 0.25


@dataclass(frozen=True)
class Usage:
    """How much the calibration tokens used each expert of a layer."""

    tokens: torch.Tensor  # [experts]: how many tokens were routed to each.
    output: torch.Tensor  # [experts]: the sum of gate · ‖output‖ over those tokens.
    opening: torch.Tensor  # [experts]: its mean over all first tokens, times their weight.


@dataclass(frozen=True)
class Experts:
    """The experts that stay, and how the others are merged into them."""

    kept: torch.Tensor  # Their indices, which are also the router's rows that stay.
    mix: torch.Tensor | None = None  # [kept, experts]: each one's weights, as a sum of the old.


# The error of the layer's output on a sample of tokens.
Error = Callable[[Experts], float]


def frequency(usage: Usage, count: int, error: Error) -> Experts:
    """Keeps the experts that got the most tokens."""
    return Experts(usage.tokens.topk(count).indices.sort().values)


def reap(usage: Usage, count: int, error: Error) -> Experts:
    """Keeps the experts with the largest mean gated output, which spares rare specialists.

    Ours also spares those that first tokens need, or these would fail to become attention sinks.

    REAP (Lasby et al., 2025): https://arxiv.org/abs/2510.13999
    """
    scores = usage.output / usage.tokens.clamp(min=1) + usage.opening
    return Experts(scores.topk(count).indices.sort().values)


def eep(usage: Usage, count: int, error: Error) -> Experts:
    """Searches by mutation, first for the experts to keep and then for how to merge the others.

    It is scored by the layer's own error, and starts from the best of the one-shot choices.

    EEP (Liu et al., 2024): https://arxiv.org/abs/2407.00945
    """
    total = len(usage.tokens)
    draw = random.Random(0)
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
            draws = [(draw.gauss(0, NOISE), draw.random()) for _ in range(total)]
            noise = [change if chance < MUTATION_RATE else 0.0 for change, chance in draws]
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
