"""Gathering each stage's statistics, from the original block and the one being compressed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from compress.kernels.precision import calibration_precision
from compress.models.blockwise.activations import Activations, BlockInputs
from compress.models.modules.matrices import matmul_inputs
from compress.models.trace.block_call import Call, StopForward, patched
from compress.models.trace.stages import Stage
from compress.models.trace.structure import matrix_of
from compress.pipeline.distributed import ALONE, Team
from compress.pipeline.layerwise.experts import Observers, RoutedInputs
from compress.pipeline.layerwise.sharing import pool
from compress.pipeline.layerwise.sinks import emphasis_of, restraint_of
from compress.pipeline.layerwise.tail import Tail
from compress.pipeline.plan.parts import ProjectionGroup
from compress.solve import InputProcessing, Profile, Statistics

Listener = Callable[[Any], None]
Listeners = Callable[[int, torch.Tensor], dict[str, Listener]]  # For a batch and its hidden states.
PROFILE_BATCHES = 4


class BlockCalibration:
    """Runs one block on the calibration data, as its stages are compressed one after another.

    Call `profile` and `run_original` first, then `gather` before each stage is compressed, and
    `run_compressed` at the end. Each process has some of the batches, and gets the sums over all.
    """

    def __init__(
        self,
        block: nn.Module,
        stages: list[Stage],
        calls: list[Call],
        inputs: BlockInputs,
        scratch: Path,
        team: Team = ALONE,
    ) -> None:
        self._block = block
        self._stages = stages
        self._calls = calls
        self._inputs = inputs
        self._scratch = scratch
        self._team = team
        self._device = inputs.original.device
        self._corrected: list[Stage] = []
        self._stores: dict[str, Activations] = {}
        self._original_stores = self._stores  # Those that `run_original` has filled.
        self._rescaled: Mapping[str, torch.Tensor] = {}
        # Children whose projections are all compressed: what follows their first output, if known.
        self._finished: dict[str, Any] = {}

    def profile(self, groups: list[ProjectionGroup]) -> dict[ProjectionGroup, Profile]:
        """The sizes of these groups' input channels, before anything in the block is compressed."""
        profiles = {
            site: Profile(group.layout.leaf.columns, self._device, group.fits_to_moments)
            for site, group in {group.site: group for group in groups}.items()
        }
        listeners = {site: profile.add for site, profile in profiles.items()}
        # A few batches show the sizes, unless their tokens are shared out among experts.
        routed = any(stage.experts for stage in self._stages)
        team, count = self._team, sum(self._team.counts(len(self._calls)))
        stride = 1 if routed else max(1, count // PROFILE_BATCHES)
        for batch, rank in (divmod(index, team.size) for index in range(0, count, stride)):
            if groups and rank == team.rank:
                skipping = self._without_experts_from(self._stages[-1])
                with self._listening(listeners, {}), skipping:
                    self._calls[batch](self._block, self._inputs.compressed[batch])
        for profile in profiles.values():
            pool(team, profile)
        return {group: profiles[group.site] for group in groups}

    def run_original(self, corrected: list[Stage], outputs: Activations) -> None:
        """Records what the stages in `corrected` will be corrected towards.

        The noise of fast matmuls is unrelated to the compressed model's, and so averages out.
        """
        # The inputs of an expert's last matrix can't be compared, as the models' tokens differ.
        self._corrected = [s for s in corrected if not s.experts or s.opens_experts or s.gain]
        readers = [stage for stage in self._corrected if not stage.gain]
        writers = self._writers() + [stage for stage in self._corrected if stage.gain]
        for batch, call in enumerate(self._calls):
            hidden = self._inputs.original[batch]
            inputs = {s.site: self._saver("input", s, batch) for s in readers}
            added = {s.site: self._saver("original", s, batch) for s in writers}
            with self._listening(inputs, added):
                outputs[batch] = call(self._block, hidden)

    def reuse_original(
        self, other: "BlockCalibration", rescaled: Mapping[str, torch.Tensor]
    ) -> None:
        """Takes the place of `run_original`, which another calibration of this block has called.

        `rescaled` has, by projection, the factors by which its inputs here exceed those there.
        """
        self._original_stores, self._corrected = other._stores, other._corrected
        self._rescaled = rescaled

    def gather(
        self, stage: Stage, processing: Mapping[ProjectionGroup, InputProcessing]
    ) -> dict[ProjectionGroup, Statistics]:
        """Returns the statistics of these groups' inputs, after any activation quantization."""
        # Groups that see the same inputs share their statistics.
        first: dict[object, ProjectionGroup] = {}
        sharing = {
            group: first.setdefault(group if each.inputs or stage.experts else None, group)
            for group, each in processing.items()
        }
        statistics = {g: Statistics(g.layout.leaf.columns, self._device) for g in first.values()}
        observers = {g.names[0]: (processing[g], each) for g, each in statistics.items()}
        if observers:
            (self._observe_experts if stage.experts else self._observe)(stage, observers)
        for gathered in statistics.values():
            pool(self._team, gathered)
        return {group: statistics[leader] for group, leader in sharing.items()}

    def gather_unrouted(self, stage: Stage) -> Statistics:
        """Returns the statistics of the experts' common input, over all tokens."""
        columns = matrix_of(self._block.get_submodule(stage.units[0][0])).shape[1]
        statistics = Statistics(columns, self._device)

        def observe(batch: int, hidden: torch.Tensor, x: torch.Tensor) -> None:
            x, emphasis, error = _rows(x), emphasis_of(hidden), None
            if stage in self._corrected:
                error = _rows(self._original_input(stage, batch)).sub_(x).mul_(emphasis)
            statistics.add(x * emphasis, error)
            raise StopForward

        index = self._stages.index(stage)
        self._pass(index, lambda batch, hidden: {stage.site: partial(observe, batch, hidden)})
        pool(self._team, statistics)
        return statistics

    def _observe(self, stage: Stage, observers: Observers) -> None:
        def observe(batch: int, hidden: torch.Tensor, x: torch.Tensor) -> None:
            if self._may_end_child(stage):
                self._store("own", stage)[batch] = x
            for processing, statistics in observers.values():
                seen = processing.seen(_rows(x))
                if stage not in self._corrected:
                    statistics.add(seen)
                elif stage.gain:
                    given = self._block.get_submodule(stage.site).forward(seen)
                    statistics.add(seen, None, self._wanted(stage, batch, hidden).sub_(given))
                else:
                    statistics.add(seen, _rows(self._original_input(stage, batch)).sub_(seen))
            raise StopForward

        def listeners(batch: int, hidden: torch.Tensor) -> dict[str, Listener]:
            return {stage.site: partial(observe, batch, hidden)}

        self._pass(self._stages.index(stage), listeners)

    def _observe_experts(self, stage: Stage, observers: Observers) -> None:
        routed, is_corrected = RoutedInputs(observers), stage.gain and stage in self._corrected

        def finish(batch: int, hidden: torch.Tensor, y: torch.Tensor) -> None:
            lacking, emphasis = None, emphasis_of(hidden)
            if stage.gain and is_corrected:
                wanted = self._wanted(stage, batch, hidden)
                # The norms that read a huge state scale its errors down with it.
                emphasis *= restraint_of(_rows(hidden).add(wanted, alpha=stage.gain))
                lacking = wanted.sub_(_rows(y))
            routed.add(lacking, emphasis)
            raise StopForward

        listeners: dict[str, Listener] = {name: partial(routed.see, name) for name in observers}
        experts = self._block.get_submodule(stage.site)
        noting = experts.register_forward_pre_hook(routed.note_routing, with_kwargs=True)
        with noting, nullcontext() if is_corrected else self._without_experts_from(stage):
            self._pass(
                self._stages.index(stage),
                lambda batch, hidden: listeners,
                lambda batch, hidden: {stage.site: partial(finish, batch, hidden)},
            )

    def watch(self, stage: Stage, name: str, listen: Listener) -> None:
        """Shows `listen` the inputs of a module, just before the stage is compressed."""

        def stop(x: torch.Tensor) -> None:
            listen(x)
            raise StopForward

        self._pass(self._stages.index(stage), lambda batch, hidden: {name: stop})

    def run_compressed(self, outputs: Activations) -> None:
        self._pass(len(self._stages), outputs=outputs)

    def _pass(
        self,
        done: int,
        of_inputs: Listeners = lambda batch, hidden: {},
        of_outputs: Listeners = lambda batch, hidden: {},
        outputs: Activations | None = None,
    ) -> None:
        """Runs the compressed model's inputs through the block, with `done` stages compressed."""
        last = outputs is not None
        writers = [s for s in self._writers() if s in self._stages[:done] and not last]
        children = {_child(s) for s in self._stages[:done]} - {
            _child(s) for s in self._stages[done:]
        }
        replayed = dict(self._finished)
        tails = [
            Tail(self._block, stage.site, self._store("own", stage))
            for stage in self._stages[:done]
            if self._has_store("own", stage) and _child(stage) not in replayed
        ]
        for batch, call in enumerate(self._calls):
            hidden = self._inputs.compressed[batch]
            savers = {stage.site: self._saver("compressed", stage, batch) for stage in writers}
            if not last:
                fresh = children - set(replayed) - set(savers)
                savers |= {child: partial(self._save_child, child, batch) for child in fresh}
            replays = {
                self._block.get_submodule(child): partial(self._replay_child, child, batch)
                for child in replayed
            }
            listening = self._listening(
                of_inputs(batch, hidden), savers | of_outputs(batch, hidden)
            )
            with ExitStack() as stack:
                for tail in tails:
                    stack.enter_context(tail.shortcut(batch))
                for context in (listening, patched(replays), suppress(StopForward)):
                    stack.enter_context(context)
                output = call(self._block, hidden)
                if outputs is not None:
                    outputs[batch] = output

    def _without_experts_from(self, stage: Stage) -> AbstractContextManager[None]:
        """A pass can't stop at one expert's input, so the matmuls from this stage on give zeros."""
        later = self._stages[self._stages.index(stage) :] if stage.experts else []
        names = (n for each in later if each.experts for unit in each.units for n in unit)
        modules = map(self._block.get_submodule, names)
        return patched({each: partial(_zeros, len(matrix_of(each))) for each in modules})

    def _may_end_child(self, stage: Stage) -> bool:
        """Whether the stage is the last of several in one child, and is a single plain matmul."""
        siblings = [each for each in self._stages if _child(each) == _child(stage)]
        is_plain = not isinstance(self._block.get_submodule(stage.site), nn.Conv2d)
        return is_plain and siblings[1:][-1:] == [stage] and len(stage.units[0]) == 1

    def _save_child(self, child: str, batch: int, output: Any) -> None:
        """Stores a finished child's output, so that attention need not run for each later stage."""
        first, *rest = (output,) if isinstance(output, torch.Tensor) else output
        if all(item is None for item in rest):
            self._named_store(f"child-{child}")[batch] = first
            self._finished[child] = None if first is output else output[1:]

    def _replay_child(self, child: str, batch: int, *args: Any, **kwargs: Any) -> Any:
        first, rest = self._named_store(f"child-{child}")[batch], self._finished[child]
        return first if rest is None else type(rest)([first, *rest])

    def _writers(self) -> list[Stage]:
        """The stages that add to the residual stream before another that is corrected."""
        last = max((self._stages.index(s) for s in self._corrected if s.gain), default=0)
        return [stage for stage in self._stages[:last] if stage.gain]

    def _original_input(self, stage: Stage, batch: int) -> torch.Tensor:
        x = self._recorded("input", stage)[batch]
        factors = self._rescaled.get(stage.units[0][0])
        return x if factors is None else x.mul_(factors)

    def _wanted(self, stage: Stage, batch: int, hidden: torch.Tensor) -> torch.Tensor:
        """The outputs with which a writer would make the residual stream the original's."""
        assert stage.gain
        wanted = _rows(self._recorded("original", stage)[batch])
        drift = _rows(self._drift(stage, batch, hidden))
        return wanted.addcmul_(drift, restraint_of(drift), value=1 / stage.gain)

    def _drift(self, stage: Stage, batch: int, hidden: torch.Tensor) -> torch.Tensor:
        """The original's residual stream minus ours, where the stage's output joins it."""
        drift = self._inputs.original[batch].sub_(hidden)
        for earlier in self._stages[: self._stages.index(stage)]:
            if earlier.gain:
                missed = (
                    self._recorded("original", earlier)[batch]
                    - self._store("compressed", earlier)[batch]
                )
                drift.add_(missed.view_as(drift), alpha=earlier.gain)
        return drift

    def _store(self, kind: str, stage: Stage) -> Activations:
        return self._named_store(f"{kind}-{self._stages.index(stage)}")

    def _has_store(self, kind: str, stage: Stage) -> bool:
        return f"{kind}-{self._stages.index(stage)}" in self._stores

    def _recorded(self, kind: str, stage: Stage) -> Activations:
        return self._original_stores[f"{kind}-{self._stages.index(stage)}"]

    def _named_store(self, name: str) -> Activations:
        return self._stores.setdefault(name, Activations(self._scratch / name, self._device))

    def _saver(self, kind: str, stage: Stage, batch: int) -> Listener:
        return partial(self._store(kind, stage).__setitem__, batch)

    @contextmanager
    def _listening(
        self, inputs: Mapping[str, Listener], outputs: Mapping[str, Listener]
    ) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, listen in inputs.items():
                module, hook = self._block.get_submodule(name), partial(_show_input, listen)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            for name, listen in outputs.items():
                hook = partial(lambda listen, _, args, output: listen(output), listen)
                hooks.enter_context(self._block.get_submodule(name).register_forward_hook(hook))
            with calibration_precision(self._device):
                yield


def _show_input(listen: Listener, module: nn.Module, args: Any, kwargs: Any) -> None:
    listen(matmul_inputs(module, next(iter((*args, *kwargs.values())))))


def _zeros(width: int, x: torch.Tensor) -> torch.Tensor:
    return x.new_zeros((*x.shape[:-1], width))


def _child(stage: Stage) -> str:
    return stage.site.partition(".")[0]


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])
