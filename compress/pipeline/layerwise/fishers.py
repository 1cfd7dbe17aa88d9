"""A backward pass through the original, which measures the Fisher information at each output."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from compress.display import progress
from compress.kernels.moments import mirror_upper
from compress.kernels.precision import calibration_precision
from compress.models.blockwise.activations import HOST, Activations
from compress.models.blockwise.chain import Trace
from compress.models.blockwise.model import BlockwiseModel
from compress.models.source.kinds import continues_text
from compress.pipeline.distributed import Team
from compress.pipeline.plan.parts import Part
from compress.pipeline.plan.plan import Plan
from compress.solve.rows import OutputFisher, add_gradients

FEWEST_TOKENS = 4096
TOKENS_PER_CHANNEL = {"cpu": 4, "cuda": 8}  # Of the residual stream.


class Fishers:
    """Measures the matrices of a plan that use it, and keeps the results in `folder`."""

    def __init__(self, plan: Plan, team: Team, folder: Path) -> None:
        self._plan, self._team, self._folder = plan, team, folder
        self._store = Activations(folder / "matrices", HOST)
        self._slots: dict[str, int] = {}
        self._rows: dict[str, torch.Tensor] = {}

    def of(self, part: Part) -> dict[str, OutputFisher]:
        """Those of a block's matrices that were measured."""
        sites = {name: site for name, site in _sites(part).items() if site in self._rows}
        found = {site: self._read(site) for site in set(sites.values())}
        return {name: found[site] for name, site in sites.items()}

    def _read(self, name: str) -> OutputFisher:
        device = self._plan.job.device
        matrix = self._store[self._slots[name]].to(device).float() if name in self._slots else None
        return OutputFisher(self._rows[name].to(device), matrix)

    def measure(self, model: BlockwiseModel, batches: list[Any], first_block: int) -> None:
        """Takes the first of all processes' batches. Blocks before `first_block` are left out."""
        index, device, team = self._plan.index, self._plan.job.device, self._team
        parts = self._plan.parts[1:]
        is_text = continues_text(index.source.model) and all(map(torch.is_tensor, batches))
        is_wanted = any(map(_sites, parts[first_block:]))
        if not (batches and is_wanted and is_text and index.is_chain and index.structure.head):
            return
        tokens = max(FEWEST_TOKENS, TOKENS_PER_CHANNEL[device.type] * index.width)
        count = max(team.size, -(-tokens // batches[0].numel()))
        mine = batches[team.rank : count : team.size]
        self._folder.mkdir(parents=True, exist_ok=True)
        with (
            model.working_on(device),
            TemporaryDirectory(dir=self._folder) as states,
            progress("Measuring the outputs", 3 * len(parts) - 2 * first_block) as advance,
        ):
            trace = Trace(model, mine, Path(states), kept=len(parts) + 1, with_head=False)
            with calibration_precision(device):
                for _ in trace.run_blocks():
                    advance(1)
            gradients = _last_gradients(trace)
            for block in reversed(range(first_block, len(parts))):
                self._back_through(trace, block, gradients)
                advance(2)

    def _back_through(self, trace: Trace, index: int, gradients: list[torch.Tensor]) -> None:
        """Turns the gradients at a block's output into those at its input."""
        model, part = trace.model, self._plan.parts[index + 1]
        prefix = str(part.block)
        shapes = {site: model.shapes[name] for name, site in _sites(part).items()}
        zeros = partial(torch.zeros, device=model.device)
        squares = {site: zeros(rows) for site, (rows, _) in shapes.items()}
        whole = {
            site
            for name, site in _sites(part).items()
            if self._plan.index.takes_row_feedback(prefix, name.removeprefix(f"{prefix}."))
        }
        moments = {site: zeros(2 * rows.shape) for site, rows in squares.items() if site in whole}

        def add(name: str, gradient: torch.Tensor) -> None:
            by_token = gradient.flatten(0, -2)
            squares[name] += by_token.square().sum(0)
            if name in moments:
                add_gradients(moments[name], by_token)

        def watch(name: str, _: object, args: Any, output: torch.Tensor) -> None:
            if output.requires_grad:
                output.register_hook(partial(add, name))

        model.load(model.read(part.block))
        block = model.module.get_submodule(prefix)
        with ExitStack() as hooks, torch.enable_grad(), calibration_precision(model.device):
            for name in shapes:
                module = model.module.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(partial(watch, name)))
            for batch, call in enumerate(trace.calls(index)):
                hidden = trace.before(index)[batch].requires_grad_()
                output = call(block, hidden)
                (gradients[batch],) = torch.autograd.grad(output, hidden, gradients[batch])
        model.unload(prefix)
        self._team.reduce([*squares.values(), *moments.values()])
        self._keep(squares, moments)

    def _keep(
        self, squares: Mapping[str, torch.Tensor], moments: Mapping[str, torch.Tensor]
    ) -> None:
        for name, rows in squares.items():
            if not (rows.isfinite().all() and rows.any()):
                continue
            self._rows[name] = rows.cpu()
            if (moment := moments.get(name)) is not None:
                mirror_upper(moment)
                self._slots[name] = len(self._slots)
                self._store[self._slots[name]] = moment.div_(moment.diagonal().max()).half().cpu()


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
