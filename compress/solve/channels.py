"""How large each input channel is, and the scales that even them out."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from compress.solve.feedback import Feedback
from compress.solve.statistics import Statistics

# Scales stay within this factor of their geometric mean, so that FP16 neighbours can take them.
WIDEST_SCALE = 64.0
ROUNDS = 10
SAMPLED_ROWS = 512
# Each channel and row gets this share of the usual: a short text says little of what it lacks.
ENERGY_FLOOR, ROW_FLOOR = 0.2, 0.2
# An ordinary block's largest input has about this many times the usual energy.
USUAL_PEAK = 9.0


@dataclass(frozen=True)
class Channels:
    """A matrix that is about to be quantized, and the sizes of its inputs."""

    weight: torch.Tensor  # [rows, columns]
    energy: torch.Tensor  # [columns]: the inputs' mean squares
    peaks: torch.Tensor  # [columns]: their largest magnitudes
    # [columns]: the part of the energy that error feedback can't make up for, if that is known.
    unexplained: torch.Tensor | None = None
    rows: torch.Tensor | None = None  # [rows]: what an error in each costs, if that is known.

    def scaled(self, scales: torch.Tensor) -> "Channels":
        """With the inputs multiplied by `scales`, and the weight divided."""
        return Channels(self.weight / scales, self.energy * scales**2, self.peaks * scales.abs())

    def weight_energy(self) -> torch.Tensor:
        sums = [rows.square().sum(0) for rows in self.weight.split(SAMPLED_ROWS)]  # In the cache.
        return torch.stack(sums).sum(0) / len(self.weight)


class Profile:
    """Gathers the sizes of one input's channels."""

    def __init__(self, columns: int, device: torch.device, with_moments: bool = False) -> None:
        self.tokens = 0
        self._squares, self.peaks = torch.zeros(2, columns, device=device)
        self.statistics = Statistics(columns, device) if with_moments else None

    def add(self, x: torch.Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        self.tokens += len(x)
        self._squares += x.square().sum(0)
        self.peaks = self.peaks.maximum(x.abs().amax(0))
        if self.statistics:
            self.statistics.add(x)

    def sums(self) -> list[torch.Tensor]:
        return [self._squares]

    def channels(self, weight: torch.Tensor) -> Channels:
        """An input that no token reached is taken to be flat."""
        if not self._squares.isfinite().all():
            raise FloatingPointError("its inputs are not finite")
        if not self._squares.any():
            return Channels(weight, torch.ones_like(self.peaks), torch.ones_like(self.peaks))
        unexplained = None
        if self.statistics:
            self.statistics.finish()
            unexplained = Feedback(self.statistics.problem(weight, correction=0)).importance()
        return Channels(weight, self._squares / self.tokens, self.peaks, unexplained)


def balancing_scales(channels: Channels, strength: float) -> torch.Tensor:
    """At 0.5, each channel ends up as large in the inputs as in the weight."""
    return ratio_scales(channels.weight_energy(), strength / 2, channels.energy, strength / 2)


def fitted_scales(channels: Channels, group_size: int, input_noise: float = 0.0) -> torch.Tensor:
    """The scales at which rounding in groups, with error feedback, loses least.

    A group's step follows its largest weight, and its loss is the squared step times its columns'
    unexplained energy. At the optimum, each column has as large a share in setting the step as it
    has in that energy. A high norm stands in for the largest, so that the shares are smooth.

    `input_noise` is for an engine that rounds the inputs. An outlier channel then sets the step of
    its neighbours, however easy it is to predict, so that fraction of its energy counts too.
    """
    energy = channels.energy if channels.unexplained is None else channels.unexplained
    energy = energy + ENERGY_FLOOR * energy[energy > 0].median()
    outlying = channels.energy - USUAL_PEAK * channels.energy.median()
    energy = energy + input_noise * outlying.clamp(min=0)
    costs = channels.weight.new_ones(len(channels.weight))
    if channels.rows is not None:
        costs = channels.rows / channels.rows.mean() + ROW_FLOOR
    weight, costs = _sampled_rows(channels.weight, costs)
    width = min(group_size, weight.shape[1])

    def in_groups(values: torch.Tensor) -> torch.Tensor:
        return pad(values, (0, -values.shape[-1] % width)).unflatten(-1, (-1, width))

    scales = ratio_scales(channels.weight_energy(), 0.25, energy, 0.14)
    for _ in range(ROUNDS):
        squares = in_groups((weight / scales).square_())
        peaks = squares.amax(2, keepdim=True).clamp(min=1e-30)
        powers = squares.div_(peaks).clamp_(min=1e-6).square_().square_()
        setting = powers.mul_(costs[:, None, None] * peaks / powers.sum(2, True) ** 0.75).sum(0)
        losing = in_groups(energy * scales**2)
        ratios = setting / setting.sum(1, True) / (losing / losing.sum(1, True))
        scales = scales * ratios.flatten()[: len(scales)].nan_to_num(1).clamp(1e-3, 1e3) ** 0.1
    return (scales / scales.log().mean().exp()).clamp(1 / WIDEST_SCALE, WIDEST_SCALE)


def _sampled_rows(weight: torch.Tensor, costs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows with most at stake, and some of the others that stand for the rest."""
    if len(weight) <= 2 * SAMPLED_ROWS:
        return weight, costs
    order = (costs * weight.abs().amax(1).square()).argsort(descending=True, stable=True)
    stride = (len(order) - 1) // SAMPLED_ROWS
    first, others = order[:SAMPLED_ROWS], order[SAMPLED_ROWS::stride]
    return weight[torch.cat([first, others])], torch.cat([costs[first], stride * costs[others]])


def ratio_scales(above: torch.Tensor, a: float, below: torch.Tensor, b: float) -> torch.Tensor:
    """above^a / below^b, about 1 in the mean. Dead channels count as small ones."""

    def logarithm(sizes: torch.Tensor) -> torch.Tensor:
        live = sizes[sizes > 0]
        return (sizes / live.median()).clamp(min=0.01).log() if len(live) else sizes

    logs = a * logarithm(above) - b * logarithm(below)
    return (logs - logs.mean()).exp().clamp(1 / WIDEST_SCALE, WIDEST_SCALE)
