"""How large each input channel is, and the scales that even them out."""

from dataclasses import dataclass

import torch

# Scales stay within this factor of their geometric mean, so that FP16 neighbours can take them.
WIDEST_SCALE = 64.0


@dataclass(frozen=True)
class Channels:
    """A matrix that is about to be quantized, and the sizes of its inputs."""

    weight: torch.Tensor  # [rows, columns]
    energy: torch.Tensor  # [columns]: the inputs' mean squares
    peaks: torch.Tensor  # [columns]: their largest magnitudes

    def scaled(self, scales: torch.Tensor) -> "Channels":
        """With the inputs multiplied by `scales`, and the weight divided."""
        return Channels(self.weight / scales, self.energy * scales**2, self.peaks * scales.abs())

    def weight_energy(self) -> torch.Tensor:
        return self.weight.norm(dim=0).square() / len(self.weight)


class Profile:
    """Gathers the sizes of one input's channels."""

    def __init__(self, columns: int, device: torch.device) -> None:
        self.tokens = 0
        self._squares, self.peaks = torch.zeros(2, columns, device=device)

    def add(self, x: torch.Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        self.tokens += len(x)
        self._squares += x.square().sum(0)
        self.peaks = self.peaks.maximum(x.abs().amax(0))

    def sums(self) -> list[torch.Tensor]:
        return [self._squares]

    def channels(self, weight: torch.Tensor) -> Channels:
        """An input that no token reached is taken to be flat."""
        if not self._squares.isfinite().all():
            raise FloatingPointError("its inputs are not finite")
        if not self._squares.any():
            return Channels(weight, torch.ones_like(self.peaks), torch.ones_like(self.peaks))
        return Channels(weight, self._squares / self.tokens, self.peaks)


def balancing_scales(channels: Channels, strength: float) -> torch.Tensor:
    """At 0.5, each channel ends up as large in the inputs as in the weight."""
    return ratio_scales(channels.weight_energy(), strength / 2, channels.energy, strength / 2)


def ratio_scales(above: torch.Tensor, a: float, below: torch.Tensor, b: float) -> torch.Tensor:
    """above^a / below^b, about 1 in the mean. Dead channels count as small ones."""

    def logarithm(sizes: torch.Tensor) -> torch.Tensor:
        live = sizes[sizes > 0]
        return (sizes / live.median()).clamp(min=0.01).log() if len(live) else sizes

    logs = a * logarithm(above) - b * logarithm(below)
    return (logs - logs.mean()).exp().clamp(1 / WIDEST_SCALE, WIDEST_SCALE)
