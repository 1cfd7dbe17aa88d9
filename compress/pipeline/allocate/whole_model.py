"""The sensitivity analysis of a model that doesn't continue text.

Its blocks need form no chain, so it runs in one piece. The loss is that of `models/heads.py`.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from compress.display import progress
from compress.errors import naming_overflow
from compress.kernels.precision import fast_matmuls
from compress.models.blockwise.activations import in_batches
from compress.models.modules.matrices import matmul_inputs, matmul_outputs
from compress.models.trace.structure import matrix_of
from compress.models.whole import WholeOriginal
from compress.pipeline.allocate.sensitivity import (
    TOKENS,
    Findings,
    Measure,
    Sensitivity,
    remembered,
)
from compress.pipeline.distributed import Team
from compress.pipeline.plan.index import ModelIndex
from compress.solve import Statistics

MEDIA_BATCHES = 8
HESSIAN_BYTES = 2 << 30  # Those that don't fit in this are gathered in another pass.

Unit = tuple[str, ...]  # The full names of projections that read one input.


def analyse_whole(
    index: ModelIndex, samples: list[Any], measure: Measure, device: torch.device, team: Team
) -> Sensitivity:
    """Has the leader analyse the model on some of the samples, or recalls the result."""
    batches = in_batches(samples)  # Texts come in the order of their lengths.
    tokens = sum(batch["input_ids"].numel() for batch in batches if "input_ids" in batch)
    stride = tokens // TOKENS[device.type] if tokens else len(batches) // MEDIA_BATCHES
    batches = batches[:: max(1, stride)]

    def analyse() -> dict[str, Any]:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            found = _Analysis(index, batches, measure, device).run() if team.leads else None
        return dict(team.gather(found)[0])

    data = hashlib.sha256()
    for tensor in (tensor for batch in batches for tensor in batch.values()):
        data.update(repr(tensor.shape).encode() + tensor.numpy().tobytes())
    return remembered(index, (data.hexdigest(), device.type, measure.key), analyse, team)


class _Analysis:
    """Backpropagates a drawn gradient of the predictions through the original, batch by batch."""

    def __init__(
        self, index: ModelIndex, batches: list[Any], measure: Measure, device: torch.device
    ) -> None:
        self._index = index
        self._batches = batches
        self._findings = Findings(index.structure, measure)
        self._original = WholeOriginal.of(index.source, device)
        self._model = self._original.model
        self._squares: dict[str, torch.Tensor] = {}  # Of the gradient, by output or by word.
        self._positions = 0  # Of the predictions, whose mean is the loss.

    def run(self) -> dict[str, Any]:
        """Returns the fields of a `Sensitivity`, as JSON can hold them."""
        structure, rounds = self._index.structure, list(self._rounds())
        with progress("Analysing sensitivity", (len(rounds) + 1) * len(self._batches)) as advance:
            head_inputs = self._backward(advance)
            for units in rounds:
                for unit, statistics in self._forward(units, advance).items():
                    with naming_overflow(unit[0]):
                        statistics.finish_for_prediction()
                        for name in unit:
                            problem = statistics.problem(self._matrix(name), correction=0)
                            self._findings.record(name, problem, self._rows(name))
        ends = {name: self._rows(name) for name in (structure.embedding, structure.head) if name}
        self._findings.record_ends(
            self._matrix,
            ends.get(structure.embedding or ""),
            ends.get(structure.head or ""),
            head_inputs,
        )
        return self._findings.fields(blocks=[])

    def _rounds(self) -> Iterator[list[Unit]]:
        """Sets of units whose Hessians are held together."""
        units: list[Unit] = []
        for block, stages in self._index.stages.items():
            units += [tuple(f"{block}.{n}" for n in unit) for s in stages for unit in s.units]
            if sum(4 * self._index.shape(unit[0])[1] ** 2 for unit in units) > HESSIAN_BYTES:
                yield units
                units = []
        if units:
            yield units

    def _backward(self, advance: Callable[[int], None]) -> Statistics | None:
        """Sums the squared gradients, and returns the statistics of the head's inputs."""
        structure, model = self._index.structure, self._model
        head = structure.head
        statistics = Statistics(self._matrix(head).shape[1], model.device) if head else None
        with ExitStack() as hooks, torch.enable_grad(), fast_matmuls():
            for name in [*self._index.projections, *filter(None, [head])]:
                hook = partial(self._watch_rows, name)
                hooks.enter_context(model.get_submodule(name).register_forward_hook(hook))
            for name in filter(None, (structure.embedding, *structure.twins)):
                hooks.enter_context(
                    model.get_submodule(name).register_forward_hook(self._watch_words)
                )
            if head and statistics:
                add = partial(_add_inputs, statistics)
                hooks.enter_context(model.get_submodule(head).register_forward_hook(add))
            for batch in self._batches:
                predictions = self._original.predict(model, batch)
                self._positions += predictions.values.shape[:2].numel()
                predictions.values.backward(predictions.drawn_gradient())
                advance(1)
        return statistics

    def _forward(self, units: list[Unit], advance: Callable[[int], None]) -> dict[Unit, Statistics]:
        model = self._model
        inputs = {unit: Statistics(self._index.shape(unit[0])[1], model.device) for unit in units}
        with ExitStack() as hooks, torch.no_grad(), fast_matmuls():
            for unit, statistics in inputs.items():
                hook = partial(_add_inputs, statistics)
                hooks.enter_context(model.get_submodule(unit[0]).register_forward_hook(hook))
            for batch in self._batches:
                self._original.predict(model, batch)
                advance(1)
        return inputs

    def _watch_rows(self, name: str, module: nn.Module, _: object, y: torch.Tensor) -> torch.Tensor:
        def add(gradient: torch.Tensor) -> None:
            self._sums(name).add_(matmul_outputs(module, gradient).flatten(0, -2).square().sum(0))

        return _watched(y, add)

    def _watch_words(self, _: nn.Module, args: Any, y: torch.Tensor) -> torch.Tensor:
        structure = self._index.structure

        def add(gradient: torch.Tensor) -> None:
            sizes = (gradient * structure.embedding_gain).square().mean(-1).flatten()
            self._sums(str(structure.embedding)).index_add_(0, args[0].flatten(), sizes)

        return _watched(y, add)

    def _sums(self, name: str) -> torch.Tensor:
        if name not in self._squares:
            self._squares[name] = torch.zeros(len(self._matrix(name)), device=self._model.device)
        return self._squares[name]

    def _rows(self, name: str) -> torch.Tensor:
        return self._sums(name) / max(1, self._positions)

    def _matrix(self, name: str) -> torch.Tensor:
        return matrix_of(self._model.get_submodule(name)).detach()


def _watched(y: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> torch.Tensor:
    """No weight takes a gradient, so the graph starts here. The model may change the copy."""
    y.requires_grad_().register_hook(hook)
    return y.clone()


def _add_inputs(statistics: Statistics, module: nn.Module, args: Any, _: object) -> None:
    statistics.add(matmul_inputs(module, args[0].detach()).flatten(0, -2))
