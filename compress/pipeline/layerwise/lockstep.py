"""Carrying out several plans for one model in step, so that they share each block's calibration.

One plan leads, and is carried out as it would be alone. The others take from it:

- A follower takes the original's activations, and the sizes of the input channels. It runs its own
  compressed model, and so corrects its own errors, as it would alone.
- A borrower takes the leader's Hessians too. It runs nothing, and only solves.

Each plan folds other channel scales into the block, so what is shared is rescaled on the way.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from compress.formats import Tensors
from compress.models.blockwise.activations import Activations, BlockInputs
from compress.models.blockwise.model import BlockwiseModel
from compress.models.blockwise.resumable import ResumableInputs
from compress.models.trace.stages import Stage
from compress.pipeline.layerwise.driver import Compressor, run_in_step
from compress.pipeline.layerwise.fishers import Fishers
from compress.pipeline.layerwise.inputs import needs_profile
from compress.pipeline.layerwise.sharing import Solved
from compress.pipeline.layerwise.statistics import BlockCalibration
from compress.pipeline.plan.parts import Part, ProjectionGroup
from compress.pipeline.plan.plan import Plan
from compress.pipeline.plan.treatment import TYPICAL_PEAK, Treatment
from compress.pipeline.workspace import Workspace
from compress.solve import Layout, Profile, Statistics

# From this many bits a weight, so little is lost that correcting it is not worth a pass.
BORROWING_BITS = 5.0


@dataclass(frozen=True, eq=False)
class Task:
    """A plan, with its calibration batches and the workspace that its shards go to."""

    plan: Plan
    batches: list[Any]
    workspace: Workspace

    @property
    def rounds_inputs(self) -> bool:
        return any(layout.inputs for part in self.plan.parts for layout in part.layouts.values())

    def can_borrow(self, least_bits: float) -> bool:
        is_exact_enough = self.plan.bits_per_weight >= least_bits and not self.rounds_inputs
        return is_exact_enough and bool(self.batches)


@dataclass(frozen=True)
class Crew:
    """Tasks that go through the blocks together."""

    leader: Task
    followers: Sequence[Task] = ()
    borrowers: Sequence[Task] = ()

    def run(self) -> None:
        leader, device = self.leader, self.leader.plan.job.device
        shared = _Shared(leader.workspace.scratch / "hessians", device, bool(self.borrowers))
        inputs = ResumableInputs(leader.workspace.inputs_folder, device, saves_always=True)
        with ExitStack() as stack:

            def model(task: Task) -> BlockwiseModel:
                made = BlockwiseModel(task.plan.index.source)
                return stack.enter_context(made.working_on(device))

            members: list[Compressor] = [_Leader(model(leader), leader, shared, inputs)]
            for task in self.followers:
                its_inputs = _FollowingInputs(task.workspace, inputs, device)
                members.append(_Follower(model(task), task, shared, its_inputs))
            members += [_Borrower(model(task), task, shared) for task in self.borrowers]
            run_in_step(members)


def crews(tasks: Sequence[Task], borrowing_bits: float) -> Iterator[Crew]:
    """Puts together the tasks that calibrate the same matrices."""
    alike: dict[object, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: task.plan.bits_per_weight):
        needs = [(n, bool(t.error_correction)) for n, t in _calibrated(task.plan).items()]
        alike.setdefault(frozenset(needs), []).append(task)
    for group in alike.values():
        borrowers = [task for task in group if task.can_borrow(borrowing_bits)]
        running = [task for task in group if task not in borrowers]
        # The most exact of those that run lends its Hessians, if they are of unrounded inputs.
        lenders = [task for task in running if not task.rounds_inputs]
        leader = lenders[-1] if lenders else borrowers.pop(0) if borrowers else running[-1]
        others = [task for task in running if task is not leader]
        if leader.plan.index.is_chain:
            yield Crew(leader, others, borrowers)
        else:  # Each that runs keeps its whole model in memory.
            yield Crew(leader, (), borrowers)
            yield from map(Crew, others)


def _calibrated(plan: Plan) -> dict[str, Treatment]:
    return {name: each for name, each in plan.assignment.items() if each.needs_hessian}


@dataclass(frozen=True)
class _Moment:
    """Where an input's XᵀX is kept, which is without channel scales."""

    slot: int
    tokens: int
    diagonal: torch.Tensor


class _Shared:
    """What the leader has computed for the current part."""

    original: BlockCalibration
    profiles: dict[tuple[str, bool], Profile]  # By site, and by whether they have moments.
    folded: Tensors
    fishers: Fishers

    def __init__(self, folder: Path, device: torch.device, has_borrowers: bool) -> None:
        self.has_borrowers = has_borrowers
        self.ends: dict[object, Solved] = {}
        self._store = Activations(folder, device)
        self._moments: dict[str, _Moment] = {}

    def start_part(self) -> None:
        self._moments.clear()
        self.ends.clear()

    def keep(self, names: list[str], statistics: Statistics, scales: torch.Tensor | None) -> None:
        moment = statistics.sums()[0]
        if scales is not None:
            moment = (moment / scales).div_(scales[:, None])
        slot = len(self._moments)
        self._store[slot] = moment
        kept = _Moment(slot, statistics.tokens, moment.diagonal().clone())
        self._moments |= dict.fromkeys(names, kept)

    def statistics(self, name: str, scales: torch.Tensor | None = None) -> Statistics:
        kept = self._moments[name]
        statistics = Statistics(len(kept.diagonal), self._store.device)
        statistics.tokens = kept.tokens
        moment = statistics.sums()[0].copy_(self._store[kept.slot])
        if scales is not None:
            moment.mul_(scales).mul_(scales[:, None])
        return statistics

    def profile(self, name: str, with_moments: bool) -> Profile:
        """That of one token, whose channels have the input's root mean squares."""
        kept = self._moments[name]
        profile = Profile(len(kept.diagonal), self._store.device)
        profile.add((kept.diagonal / max(kept.tokens, 1)).sqrt())
        profile.peaks *= TYPICAL_PEAK
        if with_moments:
            profile.statistics = self.statistics(name)
        return profile


class _Member(Compressor):
    """An embedding or a head that takes no correction is solved once for each format."""

    def __init__(
        self,
        model: BlockwiseModel,
        task: Task,
        shared: _Shared,
        inputs: ResumableInputs | None = None,
    ) -> None:
        super().__init__(
            model, task.plan, task.batches if inputs else [], task.workspace, inputs=inputs
        )
        self._shared = shared

    def _measure_outputs(self, done: int) -> None:
        self._fishers = self._shared.fishers

    def _solve_end(
        self,
        name: str,
        matrix: torch.Tensor,
        treatment: Treatment,
        layout: Layout,
        statistics: Statistics | None = None,
    ) -> Solved:
        step = treatment.quantize
        if step is None or (statistics and len(statistics.sums()) > 1):
            return super()._solve_end(name, matrix, treatment, layout, statistics)
        key = name, layout, step.method, repr(step.options), self._plan.lookup_weight
        if key not in self._shared.ends:
            self._shared.ends[key] = super()._solve_end(name, matrix, treatment, layout, statistics)
        return self._shared.ends[key]


class _Leader(_Member):
    def _measure_outputs(self, done: int) -> None:
        self._fishers.measure(self._model, self._batches, done)
        self._shared.fishers = self._fishers

    def _compress_block(self, index: int, part: Part) -> None:
        self._shared.start_part()
        super()._compress_block(index, part)

    def _compress_outside(self, part: Part) -> None:
        self._shared.start_part()
        super()._compress_outside(part)

    def _profile(
        self, calibration: BlockCalibration, groups: list[ProjectionGroup]
    ) -> dict[ProjectionGroup, Profile]:
        profiles = super()._profile(calibration, groups)
        self._shared.profiles = {(g.site, g.fits_to_moments): p for g, p in profiles.items()}
        return profiles

    def _run_original(
        self,
        calibration: BlockCalibration,
        corrected: list[Stage],
        outputs: Activations,
        folded: Tensors,
    ) -> None:
        super()._run_original(calibration, corrected, outputs, folded)
        self._shared.original, self._shared.folded = calibration, folded

    def _offer(self, statistics: dict[ProjectionGroup, Statistics], folded: Tensors) -> None:
        readers: dict[Statistics, list[str]] = {}
        for group, each in statistics.items():
            readers.setdefault(each, []).extend(group.names)
        for each, names in readers.items() if self._shared.has_borrowers else ():
            self._shared.keep(names, each, folded.get(names[0]))

    def _offer_unrouted(self, stage: Stage, statistics: Statistics, folded: Tensors) -> None:
        if self._shared.has_borrowers:
            self._shared.keep([stage.site], statistics, folded.get(stage.units[0][0]))

    def _head_statistics(self, name: str, outside: Tensors) -> Statistics | None:
        if statistics := super()._head_statistics(name, outside):
            self._shared.keep([name], statistics, None)
        return statistics


class _Follower(_Member):
    def _profile(
        self, calibration: BlockCalibration, groups: list[ProjectionGroup]
    ) -> dict[ProjectionGroup, Profile]:
        theirs = self._shared.profiles
        taken = {g: theirs[key] for g in groups if (key := (g.site, g.fits_to_moments)) in theirs}
        return taken | super()._profile(calibration, [g for g in groups if g not in taken])

    def _run_original(
        self,
        calibration: BlockCalibration,
        corrected: list[Stage],
        outputs: Activations,
        folded: Tensors,
    ) -> None:
        theirs = self._shared.folded
        rescaled = folded | {name: folded.get(name, 1) / scales for name, scales in theirs.items()}
        calibration.reuse_original(self._shared.original, rescaled)

    def _head_statistics(self, name: str, outside: Tensors) -> Statistics | None:
        if self._plan.assignment[name].error_correction:
            return super()._head_statistics(name, outside)
        return self._shared.statistics(name)


class _Borrower(_Member):
    def _solve_block(self, index: int, part: Part) -> tuple[dict[str, Solved], Tensors]:
        shared, groups = self._shared, part.groups
        sites = {group.site: group.fits_to_moments for group in groups if needs_profile(group)}
        by_site = {site: shared.profile(site, with_moments) for site, with_moments in sites.items()}
        profiles = {group: by_site[group.site] for group in filter(needs_profile, groups)}
        processing, changed, folded = self._prepare_inputs(part, profiles)
        solved: dict[str, Solved] = {}
        for group in groups:
            name, statistics = group.names[0], {}
            if group.treatment.needs_hessian:
                statistics[group] = shared.statistics(name, folded.get(name))
            solved |= self._solve(part, [group], processing, statistics)
        return solved, changed

    def _head_statistics(self, name: str, outside: Tensors) -> Statistics | None:
        return self._shared.statistics(name)


class _FollowingInputs(ResumableInputs):
    """A follower's own hidden states, beside those of the original that the leader keeps."""

    def __init__(self, workspace: Workspace, leader: ResumableInputs, device: torch.device) -> None:
        super().__init__(workspace.inputs_folder, device, saves_always=True)
        self._leader = leader

    def __getitem__(self, block: int) -> BlockInputs:
        return BlockInputs(self._leader[block].original, super().__getitem__(block).compressed)
