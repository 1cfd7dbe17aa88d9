"""Folding an input's channel scales into the module that feeds it, where that is exact."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from compress.models.trace.block_call import Call, stand_in_weights
from compress.models.trace.stages import Probe, Stage, Unit
from compress.models.trace.structure import is_projection, matrix_of, projections, set_matrix

# The probe's factors reach 2 to this power, so that a clamp on the way shows.
OCTAVES = 7


@dataclass(frozen=True, eq=False)
class Feeder:
    """A norm or a projection whose outputs reach one input linearly, and reach nothing else."""

    name: str  # Within the block.
    sources: torch.Tensor  # For each of the unit's columns, the output that it comes from.
    offset: float = 0.0  # A norm multiplies by its weight plus this.
    mixture: Stage | None = None  # The experts' first stage, if they and their routers read it.

    @property
    def routers(self) -> tuple[str, ...]:
        return tuple((self.mixture and self.mixture.routers) or ())

    def fold(
        self, block: nn.Module, scales: torch.Tensor, dtype_of: Callable[[str], torch.dtype]
    ) -> torch.Tensor:
        """Multiplies the unit's input by about `scales`, and returns the exact factors.

        Columns with one source get one factor, and a vector stays in the dtype that it is stored
        in. Parameters are replaced, because they may share memory with the user's model.
        """
        module, sources = block.get_submodule(self.name), self.sources.to(scales.device)
        logs = scales.new_zeros(_outputs(module))
        factors = logs.scatter_reduce(0, sources, scales.log(), "mean", include_self=False).exp()
        vectors = [(name, p) for name, p in module.named_parameters() if p.ndim == 1]
        for index, (name, old) in enumerate(vectors):
            offset = self.offset if name == "weight" else 0.0
            new = ((old + offset) * factors - offset).to(dtype_of(f"{self.name}.{name}")).float()
            if index == 0:
                exact = (new + offset) / (old + offset)
                usable = exact.isfinite() & (exact > 0)
                new, factors = new.where(usable, old), exact.where(usable, 1.0)
            _set(module, name, new)
        if is_projection(module):
            scale_matrix(module, factors[:, None])
        return factors[sources]


def scale_matrix(module: nn.Module, factors: torch.Tensor) -> None:
    """`factors` broadcast against [outputs, inputs]."""
    set_matrix(module, matrix_of(module) * factors)


def find_feeders(
    block: nn.Module, call: Call, hidden: torch.Tensor, stages: list[Stage]
) -> dict[Unit, Feeder]:
    """Scales each candidate's outputs, and watches what changes. No weight need be loaded."""
    if any(isinstance(module, nn.Conv2d) for _, module in projections(block)):
        return {}  # Its channels are not the last axis, which is what the probe scales.
    probe = Probe(block, call, hidden)
    units = [stage.units[0] for stage in stages if stage.experts is None]
    feeders = {}

    def run() -> dict[str, torch.Tensor]:
        return {"": probe.run(), **dict(probe.calls)}

    with stand_in_weights(block, hidden.device):
        base = run()
        for name, first, offset in _candidates(block, units):
            module = block.get_submodule(name)
            count = _outputs(module) - first
            factors = torch.ones(first + count, device=hidden.device)
            factors[first:] = 2 ** (OCTAVES * torch.arange(1, count + 1) / count)
            with _scaling(module, factors, offset):
                after = run()
            unit = tuple(key for key in base if not base[key].equal(after[key]))
            if unit not in units or unit in feeders:
                continue
            # Each output had a factor of its own, so a column's growth tells its source.
            x, grown = (inputs[unit[0]].flatten(0, -2) for inputs in (base, after))
            steps = (grown.norm(dim=0) / x.norm(dim=0)).log2() * count / OCTAVES
            sources = first + steps.nan_to_num().round().clamp(1, count).long() - 1
            factors[first:] = 1 / factors[first:].flip(0).sqrt()
            with _scaling(module, factors, offset):
                again = run()[unit[0]].flatten(0, -2)
            if _is_scaled(again, x, factors[sources]):
                feeders[unit] = Feeder(name, _one_copy_of(tuple(sources.tolist())), offset)
        for stage in (stage for stage in stages if stage.opens_experts):
            feeders |= _mixture_feeders(block, probe, stage, units)
    for name in dict.fromkeys(stage.experts for stage in stages if stage.experts):
        feeders |= _expert_feeders(name, block.get_submodule(name), hidden.device)
    return feeders


def _mixture_feeders(
    block: nn.Module, probe: Probe, stage: Stage, units: list[Unit]
) -> dict[Unit, Feeder]:
    """The norm before the experts feeds them all, if their routers can take its scales too."""
    routers = [block.get_submodule(name) for name in stage.routers or ()]
    rows = [_outputs(each) for each in routers]
    width, device = matrix_of(block.get_submodule(stage.units[0][0])).shape[1], probe.run().device
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(n, width, generator=generator).to(device) / width**0.5 for n in rows]
    factors = torch.logspace(-2, 2, width, base=2, device=device)

    def run(router_factors: torch.Tensor | float) -> dict[str, torch.Tensor]:
        with ExitStack() as stack:
            for router, weight in zip(routers, weights, strict=True):
                stack.enter_context(_replacing(router, {"weight": weight * router_factors}))
            return {"": probe.run(), **dict(probe.calls), "gates": probe.gates[stage.site]}

    base = run(1.0)
    for name, offset in _norms(block):
        if _outputs(block.get_submodule(name)) != width:
            continue
        with _scaling(block.get_submodule(name), factors, offset):
            after = run(1 / factors)
        fed = {key for key in base if not _is_close(after[key], base[key])}
        shared = [unit for unit in units if fed.issuperset(unit)]
        is_whole = fed == {stage.site, *(name for unit in shared for name in unit)}
        if is_whole and all(_is_scaled(after[key], base[key], factors) for key in fed):
            feeder = Feeder(name, _one_copy_of(tuple(range(width))), offset, stage)
            return dict.fromkeys([*stage.units, *shared], feeder)
    return {}


def _is_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.allclose(b, rtol=1e-3, atol=1e-4)


def _is_scaled(after: torch.Tensor, before: torch.Tensor, factors: torch.Tensor) -> bool:
    return after.shape[-1] == len(factors) and _is_close(after / factors, before)


def _expert_feeders(name: str, experts: Any, device: torch.device) -> dict[Unit, Feeder]:
    """Each expert's first matrix feeds its second, if half its outputs pass the gate linearly."""
    outputs, width = _outputs(experts.up[0]), matrix_of(experts.down[0]).shape[1]
    if outputs != 2 * width or hasattr(experts, f"{experts.fused_names['up']}_bias"):
        return {}
    y = torch.randn(4, outputs, generator=torch.Generator().manual_seed(0)).to(device)
    factors = torch.logspace(-OCTAVES, OCTAVES, width, base=2, device=device)
    scaled = torch.cat([y[:, :width], y[:, width:] * factors], dim=1)
    if not _is_scaled(experts.activate(scaled), experts.activate(y), factors):
        return {}
    sources = _one_copy_of(tuple(range(width, outputs)))
    indices = range(experts.num_experts)
    return {(f"{name}.down.{e}",): Feeder(f"{name}.up.{e}", sources) for e in indices}


@lru_cache(maxsize=16)
def _one_copy_of(sources: tuple[int, ...]) -> torch.Tensor:
    """Blocks are mostly alike, and a plan holds the feeders of them all."""
    return torch.tensor(sources)


def _norms(block: nn.Module) -> Iterator[tuple[str, float]]:
    """Each module that may be a norm, with each offset that it may have."""
    for name, module in block.named_modules():
        shapes = {key: parameter.ndim for key, parameter in module.named_parameters()}
        if shapes in ({"weight": 1}, {"weight": 1, "bias": 1}):
            yield from ((name, offset) for offset in (0.0, 1.0))


def _candidates(block: nn.Module, units: list[Unit]) -> Iterator[tuple[str, int, float]]:
    """A module, the first of its outputs to scale, and a norm's offset."""
    yield from ((name, 0, offset) for name, offset in _norms(block))
    shapes_by_name = {name: matrix_of(module).shape for name, module in projections(block)}
    for unit, following in zip(units, units[1:], strict=False):  # noqa: RUF007
        for name in unit:
            yield name, 0, 0.0
            # Fused projections end with the values, or with the half that is not the gate.
            if (first := shapes_by_name[name][0] - shapes_by_name[following[0]][1]) > 0:
                yield name, first, 0.0


def _scaling(
    module: nn.Module, factors: torch.Tensor, offset: float
) -> AbstractContextManager[Any]:
    if is_projection(module):
        return module.register_forward_hook(lambda _, args, output: output * factors)
    scaled = {name: old * factors for name, old in module.named_parameters()}
    scaled["weight"] += offset * (factors - 1)
    return _replacing(module, scaled)


@contextmanager
def _replacing(module: nn.Module, parameters: dict[str, torch.Tensor]) -> Iterator[None]:
    before = {name: module.get_parameter(name) for name in parameters}
    try:
        for name, value in parameters.items():
            _set(module, name, value)
        yield
    finally:
        for name, old in before.items():
            setattr(module, name, old)


def _outputs(module: nn.Module) -> int:
    return len(matrix_of(module))


def _set(module: nn.Module, name: str, value: torch.Tensor) -> None:
    setattr(module, name, nn.Parameter(value, requires_grad=False))
