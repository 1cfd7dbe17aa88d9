"""Reaching a block by running all that comes before it.

It serves any model whose blocks don't simply follow each other: two stacks, or state that passes
from block to block. The blocks that are done stay in memory, packed.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from operator import is_
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from compress.errors import CompressError, first_line
from compress.formats import Weight
from compress.models.blockwise.activations import LABEL, Activations, Sample, tensors_of
from compress.models.blockwise.feed import Feed, HeadInputs
from compress.models.blockwise.model import BlockwiseModel
from compress.models.blockwise.resumable import ResumableInputs
from compress.models.modules.matrices import output_shape
from compress.models.source.kinds import probe_inputs
from compress.models.trace.block_call import FAILURES, Call, StopForward, patched, stand_in_weights
from compress.models.trace.structure import projections

Arrival = tuple[torch.Tensor, Call]  # A block's hidden states, and its other arguments.


@dataclass(frozen=True)
class Route:
    """How the model reaches its blocks.

    Attributes:
        arrivals: What each block gets from a probe, if it is called at all.
        linked: The blocks whose hidden states are the output of the one before.
        alike: Those of them whose other arguments are that one's too.
    """

    arrivals: Mapping[str, Arrival] = field(default_factory=dict)
    linked: frozenset[str] = frozenset()
    alike: frozenset[str] = frozenset()


class PrefixFeed(Feed):
    """Along linked blocks, both models' states are handed on, and so errors are corrected.

    Any other block gets the compressed model's states, as the original's too.
    """

    keeps_blocks = True

    def __init__(
        self,
        model: BlockwiseModel,
        batches: list[Any],
        inputs: ResumableInputs,
        linked: Collection[str],
        alike: Collection[str],
    ) -> None:
        super().__init__(model, batches, inputs)
        self._linked, self._alike = linked, alike
        self._calls: list[Call] = []

    def resume(self, finished: int) -> int:
        """Only a linked block needs its inputs to have been saved."""
        saved, blocks = self.inputs.resume(finished), self.model.structure.blocks
        while saved < finished < len(blocks) and blocks[finished] in self._linked:
            finished -= 1
        return finished

    def start(self, block: int, embedding: Callable[[], Weight | None]) -> None:
        self.model.load_outside(self.model.read(None))

    def calls(self, block: int) -> list[Call]:
        model, inputs = self.model, self.inputs[block]
        name = model.structure.blocks[block]
        if self._calls and name in self._alike:
            return self._calls
        self._calls = []
        for index, batch in enumerate(self.batches):
            hidden, call = arrival_at(model.module, name, batch, model.device)
            if name not in self._linked:
                inputs.original[index] = inputs.compressed[index] = hidden
            self._calls.append(call)
        return self._calls

    def advance(self, block: int, run: Callable[[Activations], None]) -> None:
        blocks = self.model.structure.blocks
        if block + 1 < len(blocks) and blocks[block + 1] in self._linked:
            run(self.inputs[block + 1].compressed)
            self.inputs.mark_ready(block + 1)

    def head_inputs(self, with_error: bool) -> Iterator[HeadInputs]:
        model = self.model
        for batch in self.batches:
            x, _ = arrival_at(model.module, str(model.structure.head), batch, model.device)
            yield x.flatten(0, -2), None


def run_model(model: PreTrainedModel, inputs: Sample, device: torch.device) -> Any:
    options = {"use_cache": False} if model.can_generate() else {}
    given = {name: t.to(device) for name, t in tensors_of(inputs).items() if name != LABEL}
    return model(**given, **options)


def arrival_at(model: PreTrainedModel, name: str, inputs: Sample, device: torch.device) -> Arrival:
    """What the module of this name gets when it is first called."""
    found: list[Arrival] = []

    def take(*args: Any, **kwargs: Any) -> None:
        found.append(_arrival(args, kwargs))
        raise StopForward

    with patched({model.get_submodule(name): take}), suppress(StopForward):
        run_model(model, inputs, device)
    if not found:
        raise CompressError(
            f"the calibration inputs never reach {name}: leave it out with --ignore"
        )
    return found[0]


def trace_route(model: PreTrainedModel, blocks: list[str]) -> Route:
    """Runs the model on a probe. No weight need be loaded."""
    found: dict[str, Arrival] = {}
    received: dict[str, torch.Tensor] = {}
    outputs: dict[
        str, tuple[Any, Any]
    ] = {}  # With a copy, since the model may change one in place.

    def note(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hidden, _call = found.setdefault(name, _arrival(args, kwargs))
        if isinstance(hidden, torch.Tensor):
            received.setdefault(name, hidden.clone())

    def note_output(name: str, _: nn.Module, args: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple | list) else output
        if isinstance(hidden, torch.Tensor):
            outputs.setdefault(name, (hidden, hidden.clone()))

    def zeros(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(output_shape(module, x))

    cheap: dict[nn.Module, Callable[..., Any]] = {
        module: partial(zeros, module) for _, module in projections(model)
    }
    cpu = torch.device("cpu")
    with stand_in_weights(model, cpu), patched(cheap), ExitStack() as hooks:
        for name in blocks:
            block = model.get_submodule(name)
            hooks.enter_context(
                block.register_forward_pre_hook(partial(note, name), with_kwargs=True)
            )
            hooks.enter_context(block.register_forward_hook(partial(note_output, name)))
        try:
            run_model(model, probe_inputs(model), cpu)
        except FAILURES as error:
            raise CompressError(
                f"{type(model).__name__} cannot be traced ({first_line(error)}): "
                "use --entropy alone, which takes any model"
            ) from error
    links = [
        (before, name)
        for before, name in pairwise(blocks)
        if before in outputs and name in found and found[name][0] is outputs[before][0]
        if received[name].allclose(outputs[before][1], equal_nan=True)
    ]
    alike = (name for before, name in links if _is_same(found[before][1], found[name][1]))
    return Route(found, frozenset(name for _, name in links), frozenset(alike))


def _is_same(first: Call, second: Call) -> bool:
    shapes = [(len(call.args), list(call.kwargs), call.name) for call in (first, second)]
    values = [(*call.args, *call.kwargs.values()) for call in (first, second)]
    return shapes[0] == shapes[1] and all(map(is_, *values))


def _arrival(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arrival:
    if args:
        return args[0], Call(args[1:], dict(kwargs))
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return kwargs[name], Call(
        (), {key: value for key, value in kwargs.items() if key != name}, name
    )
