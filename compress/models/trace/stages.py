"""The order in which a block's projections are calibrated, found by tracing it."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from compress.models.modules.convolution import Window
from compress.models.modules.experts import SplitExperts
from compress.models.modules.matrices import output_shape
from compress.models.trace.block_call import Call, patched, stand_in_weights
from compress.models.trace.structure import projections

# Names within a block, of the projections that read one input.
Unit = tuple[str, ...]


@dataclass(frozen=True)
class Stage:
    """Units that don't depend on each other, and so are calibrated in one pass."""

    units: tuple[Unit, ...]
    # The experts module, if its tokens are routed to the units. Otherwise there is one unit.
    experts: str | None = None
    # The factor with which the unit's output joins the residual stream, if it does so linearly.
    gain: float | None = None


def find_stages(block: nn.Module, call: Call, hidden: torch.Tensor) -> list[Stage]:
    """The projections that the block calls as modules. Their weights need not be loaded."""
    probe = Probe(block, call, hidden)
    with stand_in_weights(block, hidden.device):
        base = probe.run()
        calls = list(probe.calls)
        passes_input = _gain(probe.run(bumped="") - base, probe.bumps[""]) == 1

        # A module that is called twice has no single input, and stays as it is.
        once = [(name, x) for name, x in calls if [n for n, _ in calls].count(name) == 1]
        units: dict[object, list[str]] = {}
        for name, x in once:
            module = block.get_submodule(name)
            window = Window.of(module) if isinstance(module, nn.Conv2d) else None
            units.setdefault((id(x), window), []).append(name)

        stages = []
        for first, *others in units.values():
            module = block.get_submodule(first)
            if isinstance(module, SplitExperts):
                stages += _expert_stages(first, module)
                if not others:
                    continue
                first, *others = others
            gain = None
            if passes_input and not others and not isinstance(module, nn.Conv2d):
                gain = _gain(probe.run(bumped=first) - base, probe.bumps[first])
            stages.append(Stage(((first, *others),), gain=gain))
    return stages


def _expert_stages(name: str, experts: SplitExperts) -> list[Stage]:
    indices = range(experts.num_experts)
    return [
        Stage(tuple((f"{name}.{side}.{index}",) for index in indices), experts=name)
        for side in experts.fused_names
    ]


class Probe:
    """Runs a block with fixed random outputs in place of its projections'.

    Bumping one of them then shows only its direct path to the block's output.
    """

    def __init__(self, block: nn.Module, call: Call, hidden: torch.Tensor) -> None:
        self._block, self._call, self._hidden = block, call, hidden
        self.calls: list[tuple[str, torch.Tensor]] = []
        self.bumps: dict[str, torch.Tensor] = {}
        experts = {n: m for n, m in block.named_modules() if isinstance(m, SplitExperts)}
        self._forwards = {
            module: partial(self._output, name, module) for name, module in projections(block)
        } | {module: partial(self._output, name, None) for name, module in experts.items()}

    def run(self, bumped: str | None = None) -> torch.Tensor:
        """The block's output. The name "" bumps its input."""
        self.calls.clear()
        self._bumped = bumped
        self._generator = torch.Generator().manual_seed(0)
        with patched(self._forwards):
            return self._call(self._block, self._random("", self._hidden.shape))

    def _output(
        self, name: str, projection: nn.Module | None, *args: torch.Tensor, **kwargs: torch.Tensor
    ) -> torch.Tensor:
        x = next(iter((*args, *kwargs.values())))
        # Experts get an id of their own, as their projections see only some of the tokens.
        self.calls.append((name, x.view_as(x) if projection is None else x))
        return self._random(name, x.shape if projection is None else output_shape(projection, x))

    def _random(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        value, bump = torch.randn((2, *shape), generator=self._generator).to(self._hidden)
        self.bumps[name] = bump
        return value + bump if name == self._bumped else value


def _gain(change: torch.Tensor, bump: torch.Tensor) -> float | None:
    if change.numel() != bump.numel():
        return None
    change, bump = change.flatten(), bump.flatten()
    gain = float(change @ bump / (bump @ bump))
    is_linear = abs(gain) > 1e-3 and (change - gain * bump).norm() < 1e-3 * change.norm()
    return float(f"{gain:.4g}") if is_linear else None
