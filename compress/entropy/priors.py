"""The generalized Gaussian, whose density falls as exp(−|w/s|^ν). Weights follow it closely.

ν is 2 for a Gaussian and 1 for a Laplacian. The lower it is, the more entropy coding saves.
"""

import math

import torch
from scipy.optimize import brentq

LOWEST, HIGHEST = 0.1, 10.0


def shape_of(values: torch.Tensor) -> float:
    """Estimates ν from mean(w²) / mean(|w|)² = Γ(1/ν) Γ(3/ν) / Γ(2/ν)²."""

    def log_ratio(nu: float) -> float:
        return math.lgamma(1 / nu) + math.lgamma(3 / nu) - 2 * math.lgamma(2 / nu)

    ratio = (values.double().square().mean() / values.double().abs().mean() ** 2).nan_to_num(1e9)
    found = float(ratio.log().clamp(log_ratio(HIGHEST), log_ratio(LOWEST)))
    return float(brentq(lambda nu: log_ratio(nu) - found, LOWEST, HIGHEST))


def scale_of(values: torch.Tensor, nu: float) -> float:
    """The s that gives the values their mean magnitude."""
    return float(values.abs().mean()) * math.exp(math.lgamma(1 / nu) - math.lgamma(2 / nu))
