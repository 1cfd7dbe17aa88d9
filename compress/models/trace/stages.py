"""The order in which a block's projections are calibrated, found by tracing it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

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
    # The factor with which the stage's output joins the residual stream, if it does so linearly.
    gain: float | None = None
    # For the experts' first matrices, the plain ones that read the same input.
    routers: tuple[str, ...] | None = None

    @property
    def site(self) -> str:
        """The module whose input or output is the stage's, for all tokens."""
        return self.experts or self.units[0][0]

    @property
    def opens_experts(self) -> bool:
        return self.routers is not None


def find_stages(block: nn.Module, call: Call, hidden: torch.Tensor) -> list[Stage]:
    """The projections that the block calls as modules. Their weights need not be loaded."""
    probe = Probe(block, call, hidden)
    with stand_in_weights(block, hidden.device):
        base = probe.run()
        calls, plain = list(probe.calls), dict(probe.plain_calls)
        passes_input = _gain(probe.run(bumped="") - base, probe.bumps[""]) == 1

        # A module that is called twice has no single input, and stays as it is.
        once = [(name, x) for name, x in calls if [n for n, _ in calls].count(name) == 1]
        units: dict[object, list[str]] = {}
        for name, x in once:
            module = block.get_submodule(name)
            window = Window.of(module) if isinstance(module, nn.Conv2d) else None
            units.setdefault((id(x), window), []).append(name)

        def gain_of(name: str) -> float | None:
            if not passes_input or isinstance(block.get_submodule(name), nn.Conv2d):
                return None
            return _gain(probe.run(bumped=name) - base, probe.bumps[name])

        stages = []
        for first, *others in units.values():
            module = block.get_submodule(first)
            if isinstance(module, SplitExperts):
                x = dict(calls)[first].flatten()
                routers = tuple(name for name, seen in plain.items() if seen.flatten().equal(x))
                up, down = (_units(first, side, module) for side in module.fused_names)
                stages += [Stage(up, first, routers=routers), Stage(down, first, gain_of(first))]
                if not others:
                    continue
                first, *others = others
            stages.append(Stage(((first, *others),), gain=None if others else gain_of(first)))
    return stages


def _units(name: str, side: str, experts: SplitExperts) -> tuple[Unit, ...]:
    return tuple((f"{name}.{side}.{index}",) for index in range(experts.num_experts))


class Probe:
    """Runs a block with fixed random outputs in place of its projections'.

    Bumping one of them then shows only its direct path to the block's output.

    Attributes:
        calls: The last run's projections and experts, each with its input.
        plain_calls: The same for the matrices that are no projections, such as routers.
        gates: The router's weights for each experts module.
        bumps: What a bump adds to each output.
    """

    def __init__(self, block: nn.Module, call: Call, hidden: torch.Tensor) -> None:
        self._block, self._call, self._hidden = block, call, hidden
        self.calls: list[tuple[str, torch.Tensor]] = []
        self.plain_calls: list[tuple[str, torch.Tensor]] = []
        self.gates: dict[str, torch.Tensor] = {}
        self.bumps: dict[str, torch.Tensor] = {}
        experts = {n: m for n, m in block.named_modules() if isinstance(m, SplitExperts)}
        self._forwards = {
            module: partial(self._output, name, module) for name, module in projections(block)
        } | {module: partial(self._output, name, None) for name, module in experts.items()}
        for name, module in block.named_modules() if experts else ():
            weight = module._parameters.get("weight")
            if module not in self._forwards and weight is not None and weight.ndim == 2:
                self._forwards[module] = partial(self._plain, name, module.forward)

    def run(self, bumped: str | None = None) -> torch.Tensor:
        """The block's output. The name "" bumps its input."""
        self.calls.clear()
        self.plain_calls.clear()
        self._bumped = bumped
        self._generator = torch.Generator().manual_seed(0)
        with patched(self._forwards):
            return self._call(self._block, self._random("", self._hidden.shape))

    def _output(
        self, name: str, projection: nn.Module | None, *args: torch.Tensor, **kwargs: torch.Tensor
    ) -> torch.Tensor:
        x, *routing = *args, *kwargs.values()
        if projection is None:
            self.gates[name] = routing[1]
        # Experts get an id of their own, as their projections see only some of the tokens.
        self.calls.append((name, x.view_as(x) if projection is None else x))
        return self._random(name, x.shape if projection is None else output_shape(projection, x))

    def _plain(self, name: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.plain_calls.append((name, next(iter((*args, *kwargs.values())))))
        return forward(*args, **kwargs)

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
