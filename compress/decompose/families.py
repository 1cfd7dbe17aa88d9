"""What the planner and the driver ask of any family of decompositions."""

import math

import numpy as np

from compress.decompose.factors import NETWORKS, Factors, SolveFactor, ladder
from compress.decompose.networks import loss_of, network
from compress.decompose.svd import low_rank, spectrum
from compress.formats import Weight
from compress.solve import Problem

LOW_RANK = "svd"
SAMPLED_SIZES = (0.5, 0.85)  # A network is fitted at these fractions, and its loss interpolated.


def factorize(problem: Problem, factors: Factors, solve: SolveFactor) -> Weight:
    """Fits factors of this shape. `solve` gives each factor its stored form."""
    if factors.family in NETWORKS:
        return network(problem, factors, solve)
    return low_rank(problem, factors.rank, solve)


def ladder_losses(family: str, problem: Problem, has_rivals: bool = False) -> list[float]:
    """The loss of each shape in the family's `ladder`.

    A guess must not beat a rival family's true loss. So with rivals, a network's shapes that were
    not fitted get the loss of having no matrix at all.
    """
    shape = problem.weight.shape
    options = ladder(family, *shape)
    if family not in NETWORKS or not options:
        return list(spectrum(problem)[[factors.rank for factors in options]].tolist())
    sizes = np.array([factors.numbers(*shape) / shape.numel() for factors in options])
    low, high = (int(np.abs(sizes - size).argmin()) for size in SAMPLED_SIZES)
    logs = [math.log(loss_of(problem, options[at]) + 1e-30) for at in (low, high)]
    if has_rivals:
        fitted, nothing = dict(zip((low, high), logs, strict=True)), float(spectrum(problem)[0])
        return [math.exp(fitted[at]) if at in fitted else nothing for at in range(len(options))]
    slope = min(-1.0, (logs[1] - logs[0]) / max(sizes[high] - sizes[low], 1e-3))
    return list(np.exp(logs[1] + slope * (sizes - sizes[high])).tolist())
