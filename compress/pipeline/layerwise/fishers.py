"""A backward pass through the original, which measures the Fisher information at each output."""

import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from compress.display import progress
from compress.kernels.precision import calibration_precision
from compress.models.blockwise.activations import Activations
from compress.models.blockwise.chain import Trace
from compress.models.blockwise.model import BlockwiseModel
from compress.models.source.kinds import continues_text
from compress.pipeline.distributed import Team
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.needs import gradient_tokens
from compress.pipeline.plan.parts import Part
from compress.pipeline.plan.plan import Plan
from compress.solve.fisher import FisherSums, OutputFisher

# For each block, its matrices and the module at whose output each is measured.
Sites = dict[str, dict[str, str]]


class Fishers:
    """Measures the matrices in `sites`. What it finds is kept as hidden states are."""

    def __init__(
        self, index: ModelIndex, sites: Sites, device: torch.device, team: Team, folder: Path
    ) -> None:
        self._index, self._sites, self._device = index, sites, device
        self._team, self._folder = team, folder
        self._rows, self._matrices, self._sinks = (
            Activations(folder / name, device) for name in ("rows", "matrices", "sinks")
        )
        self._slots: dict[str, int] = {}  # By site.
        self._whole: set[str] = set()  # The sites that have all of G.
        self._tokens = 0

    @staticmethod
    def for_plan(plan: Plan, team: Team, folder: Path) -> "Fishers":
        sites = {str(part.block): _sites(part) for part in plan.parts[1:]}
        return Fishers(plan.index, sites, plan.job.device, team, folder)

    def of(self, block: str) -> dict[str, OutputFisher]:
        """Those of a block's matrices that were measured."""
        sites = {name: site for name, site in self._sites[block].items() if site in self._slots}
        found = {site: self._read(site) for site in set(sites.values())}
        return {name: found[site] for name, site in sites.items()}

    def measure(self, model: BlockwiseModel, batches: list[Any], first_block: int) -> None:
        """Takes the first of all processes' batches. Blocks before `first_block` are left out."""
        index, device, team = self._index, self._device, self._team
        blocks = index.structure.blocks
        is_text = continues_text(index.source.model) and all(map(torch.is_tensor, batches))
        is_wanted = any(self._sites[block] for block in blocks[first_block:])
        if not (batches and is_wanted and is_text and index.is_chain and index.structure.head):
            return
        tokens = gradient_tokens(index, device)
        batches = batches[: max(team.size, math.ceil(tokens / batches[0].numel()))]
        self._tokens = sum(batch.numel() for batch in batches)
        self._folder.mkdir(parents=True, exist_ok=True)
        with (
            model.working_on(device),
            TemporaryDirectory(dir=self._folder) as states,
            progress("Measuring gradients", 3 * len(blocks) - 2 * first_block) as advance,
        ):
            mine = batches[team.rank :: team.size]
            trace = Trace(model, mine, Path(states), kept=len(blocks) + 1, with_head=False)
            with calibration_precision(device):
                for _ in trace.run_blocks():
                    advance(1)
            gradients = _last_gradients(trace)
            for block in reversed(range(first_block, len(blocks))):
                sums = self._empty_sums(blocks[block], len(batches))
                self._back_through(trace, block, gradients, sums)
                for site, each in sums.items():
                    team.reduce(each.sums())
                    self._keep(site, each.finish(self._tokens))
                advance(2)

    def _empty_sums(self, block: str, batches: int) -> dict[str, FisherSums]:
        index, sums = self._index, {}
        for site, name in {site: name for name, site in self._sites[block].items()}.items():
            is_whole = index.takes_row_feedback(block, name.removeprefix(f"{block}."))
            sums[site] = FisherSums(index.shape(name), batches, is_whole, self._device)
        return sums

    def _back_through(
        self, trace: Trace, index: int, gradients: list[torch.Tensor], sums: dict[str, FisherSums]
    ) -> None:
        """Turns the gradients at a block's output into those at its input."""
        model, team = trace.model, self._team
        name = model.structure.blocks[index]

        def watch(site: str, _: object, args: Any, output: torch.Tensor) -> None:
            x = args[0].detach() if site in model.shapes else None
            if output.requires_grad:
                output.register_hook(partial(sums[site].add, team.rank + team.size * batch, x))

        model.load(model.read(name))
        with ExitStack() as hooks, torch.enable_grad(), calibration_precision(model.device):
            for site in sums:
                module = model.module.get_submodule(site)
                hooks.enter_context(module.register_forward_hook(partial(watch, site)))
            for batch, call in enumerate(trace.calls(index)):
                hidden = trace.before(index)[batch].requires_grad_()
                output = call(model.module.get_submodule(name), hidden)
                (gradients[batch],) = torch.autograd.grad(output, hidden, gradients[batch])
        model.unload(name)

    def _keep(self, site: str, fisher: OutputFisher) -> None:
        if not (
            fisher.rows.any() and fisher.rows.isfinite().all() and fisher.sinks.isfinite().all()
        ):
            return
        slot = self._slots[site] = len(self._slots)
        self._rows[slot], self._sinks[slot] = fisher.rows, fisher.sinks
        if fisher.matrix is not None:
            self._matrices[slot] = fisher.matrix.half()
            self._whole.add(site)

    def _read(self, site: str) -> OutputFisher:
        slot = self._slots[site]
        matrix = self._matrices[slot].float() if site in self._whole else None
        return OutputFisher(self._rows[slot], matrix, self._sinks[slot], self._tokens)


def _sites(part: Part) -> dict[str, str]:
    """For each matrix that has use for it, the module at whose output G is measured.

    An expert sees too few tokens. So their last matrices take G from the sum of all, and their
    first ones go without.
    """
    routed = {unit[0]: stage for stage in part.stages if stage.experts for unit in stage.units}
    last = {stage.experts: stage for stage in part.stages}
    sites = {}
    for group in (group for group in part.groups if group.treatment.weighs_outputs):
        for name in group.names:
            if (stage := routed.get(name)) is None:
                sites[name] = name
            elif stage is last[stage.experts]:
                sites[name] = str(stage.experts)
    return {f"{part.block}.{name}": f"{part.block}.{site}" for name, site in sites.items()}


def _last_gradients(trace: Trace) -> list[torch.Tensor]:
    """Those at the last block's output, for a loss that sets each next token against another.

    They vary in the same directions as those of the model's own loss, and need no logits.
    """
    model, structure = trace.model, trace.model.structure
    name, record = str(structure.head), model.recorder()
    stored = f"{structure.embedding if structure.tied else name}.weight"
    head = model.source.weights.read([stored])[stored]
    gradients: list[torch.Tensor] = []
    for batch, ids in enumerate(trace.batches):
        following = ids.roll(-1, 1).flatten()
        others = following[torch.randperm(len(following), generator=torch.Generator())]
        hidden = trace.last(batch).requires_grad_()
        with torch.enable_grad():
            x = record.input_of(name, ids.to(hidden.device), hidden)
        gradients += torch.autograd.grad(x, hidden, head[following].to(x) - head[others].to(x))
    return gradients
