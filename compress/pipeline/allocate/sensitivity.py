"""How much an error in each matrix costs the whole model, measured before anything is compressed.

To second order, an error E in a matrix adds ½ Σᵢ gᵢ · Eᵢ H Eᵢᵀ to the KL. H is the Hessian of its
inputs. gᵢ is the mean squared gradient at output i of the loss on tokens that the model drew
itself, which is the diagonal of the Fisher information. The backward pass goes a block at a time.
"""

from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from compress.display import progress
from compress.errors import naming_overflow
from compress.kernels.precision import calibration_precision
from compress.models.blockwise.activations import in_batches
from compress.models.blockwise.chain import Trace
from compress.models.blockwise.model import BlockwiseModel
from compress.models.trace.stages import Stage
from compress.models.trace.structure import Structure, matrix_of
from compress.pipeline.distributed import ALONE, Team
from compress.pipeline.layerwise.sharing import pool
from compress.pipeline.plan.index import ModelIndex
from compress.solve import Problem, Statistics
from compress.solve.fisher import ROW_FLOOR, FisherSums, floored
from compress.solve.rows import gain_of_bands
from compress.util.store import digest, open_cache

REVISION = 10  # Of what is measured. Cached results of another are not used.
LONGEST_SAMPLE = 1024
TOKENS = {"cpu": 1 << 13, "cuda": 1 << 15}
WORD_FLOOR = 0.3


@dataclass(frozen=True)
class Measure:
    """What to record for each matrix, while its Hessian is at hand.

    Attributes:
        figures: Takes a matrix's name and problem, and gives figures for its options.
        key: All that those depend on, for the cache.
        weighs_outputs: Whether the solver will protect attention sinks, and weigh rows together.
    """

    figures: Callable[[str, Problem], list[float]]
    key: object
    weighs_outputs: bool = False


@dataclass(frozen=True)
class Sensitivity:
    """The result of an analysis.

    Attributes:
        rows: g, for each matrix.
        figures: What the `Measure` gave, for each matrix.
        blocks: The KL of leaving out each block.
        lookup_weight: For a tied head, the weight of its error as an embedding, over H's median.
    """

    rows: dict[str, torch.Tensor]
    figures: dict[str, list[float]]
    blocks: list[float]
    lookup_weight: float | None


def analyse_sensitivity(
    model: BlockwiseModel,
    index: ModelIndex,
    samples: list[torch.Tensor],
    measure: Measure,
    device: torch.device,
    folder: Path,
    team: Team,
) -> Sensitivity:
    """Analyses the model on the first samples, or recalls the result. `folder` is for scratch.

    The processes share out the batches, and then the matrices whose options are measured.
    """
    batches: list[torch.Tensor] = []
    tokens = 0
    for batch in in_batches([sample[:LONGEST_SAMPLE] for sample in samples]):
        if tokens < TOKENS[device.type] or len(batches) < team.size:
            batches.append(batch)
            tokens += batch.numel()
    team.check_can_share(len(batches))

    def analyse() -> dict[str, Any]:
        with (
            TemporaryDirectory(dir=folder) as scratch,
            model.working_on(device),
            torch.random.fork_rng(),
        ):
            mine = batches[team.rank :: team.size]
            trace = Trace(model, mine, Path(scratch), kept=len(index.stages) + 1)
            return _Analysis(trace, index, measure, team).run()

    text = digest([batch.tolist() for batch in batches])
    return remembered(index, (text, device.type, measure.key), analyse, team)


def remembered(
    index: ModelIndex, key: tuple[object, ...], analyse: Callable[[], dict[str, Any]], team: Team
) -> Sensitivity:
    """The result of `analyse`, from the cache if this model had one with the same key."""
    source = index.source
    with open_cache(source.weights.fingerprint(), source.config.to_json_string()) as cache:
        found = team.remember(cache, ("sensitivity", REVISION, *key), analyse)
    rows = {name: torch.tensor(weights) for name, weights in found["rows"].items()}
    return Sensitivity(**found | {"rows": rows})


class Findings:
    """What an analysis has measured so far."""

    def __init__(self, structure: Structure, measure: Measure) -> None:
        self._structure = structure
        self._measure = measure
        self._rows: dict[str, list[float]] = {}
        self._figures: dict[str, list[float]] = {}
        self._lookup_weight: float | None = None

    def fields(self, blocks: list[float], team: Team = ALONE) -> dict[str, Any]:
        """Those of a `Sensitivity`, as JSON can hold them. The leader has measured the ends."""
        rows, figures, lookups = map(team.gather, (self._rows, self._figures, self._lookup_weight))
        found = {"rows": dict(ChainMap(*rows)), "figures": dict(ChainMap(*figures))}
        return found | {"blocks": blocks, "lookup_weight": lookups[0]}

    def record(
        self, name: str, problem: Problem, rows: torch.Tensor, floor: float = ROW_FLOOR
    ) -> None:
        """Measures a matrix whose g is `rows`."""
        if not rows.isfinite().all():
            raise FloatingPointError("its gradients are not finite")
        rows = floored(rows, floor)
        self._rows[name] = [float(f"{g:.3g}") for g in rows.tolist()]
        self._figures[name] = self._measure.figures(name, replace(problem, row_weights=rows))

    def record_ends(
        self,
        matrix: Callable[[str], torch.Tensor],
        looked_up: torch.Tensor | None,
        word_weights: torch.Tensor | None,
        inputs: Statistics | None,
    ) -> None:
        """Measures the embedding and the head.

        Args:
            matrix: Gives either one's weight by its name.
            looked_up: g for each row of the embedding.
            word_weights: g for each row of the head.
            inputs: The head's.
        """
        structure = self._structure
        if structure.embedding and not structure.tied and looked_up is not None:
            weight = matrix(structure.embedding)
            self.record(structure.embedding, Problem(weight), looked_up[: len(weight)], 1.0)
        if structure.head is None or inputs is None or word_weights is None:
            return
        self._lookup_weight = 0.0
        if structure.tied and looked_up is not None:
            ratio = float(looked_up.sum() / word_weights.sum().clamp(min=1e-20))
            self._lookup_weight = ratio / inputs.median()
        inputs.finish_for_prediction(identity=self._lookup_weight)
        name = structure.embedding if structure.tied else structure.head
        self.record(str(name), inputs.problem(matrix(structure.head), 0), word_weights, WORD_FLOOR)


class _Analysis:
    def __init__(self, trace: Trace, index: ModelIndex, measure: Measure, team: Team) -> None:
        self._trace, self._team = trace, team
        self._model = trace.model
        self._index, self._measure = index, measure
        self._findings = Findings(index.structure, measure)
        self._tokens = sum(team.counts(sum(batch.numel() for batch in trace.batches)))
        self._batches = sum(team.counts(len(trace.batches)))
        self._gradients: list[torch.Tensor] = []  # By batch, at the output of the next block to do.

    def run(self) -> dict[str, Any]:
        """Returns the fields of a `Sensitivity`, as JSON can hold them."""
        blocks = self._model.structure.blocks
        left_out: list[float] = []
        with progress("Analysing sensitivity", 3 * len(blocks)) as advance:
            with calibration_precision(self._model.device):
                for _ in self._trace.run_blocks():
                    advance(1)
            head_inputs, word_weights = self._back_through_head()
            for index in reversed(range(len(blocks))):
                left_out.insert(
                    0, self._back_through_block(index, self._index.stages[blocks[index]])
                )
                advance(2)
        self._measure_ends(head_inputs, word_weights)
        return self._findings.fields(left_out, self._team)

    def _back_through_head(self) -> tuple[Statistics | None, torch.Tensor]:
        """Returns the statistics of the head's inputs, and g for each word of the vocabulary."""
        trace, structure = self._trace, self._model.structure
        record = self._model.recorder()
        statistics = None
        variances = []
        for batch, ids in enumerate(trace.batches):
            torch.manual_seed(self._among_all(batch))
            hidden = trace.last(batch).requires_grad_()
            with torch.enable_grad(), calibration_precision(hidden.device):
                logits = trace.logits(batch, hidden).flatten(0, 1)
                chances = logits.detach().softmax(-1).nan_to_num_(1.0)
                variances.append(chances.sum(0) - chances.square().sum(0))
                drawn = (chances.cumsum(1) < torch.rand_like(chances[:, :1])).sum(1)
                chances[torch.arange(len(drawn)), drawn.clamp(max=chances.shape[1] - 1)] -= 1
                self._gradients += torch.autograd.grad(logits, hidden, chances)
            if structure.head:
                x = record.input_of(structure.head, ids.to(hidden.device), hidden.detach())
                statistics = statistics or Statistics(x.shape[1], x.device)
                statistics.add(x)
        if statistics:
            pool(self._team, statistics)
        self._team.reduce([word_weights := torch.stack(variances).sum(0) / self._tokens])
        return statistics, word_weights

    def _among_all(self, batch: int) -> int:
        return self._team.rank + self._team.size * batch

    def _back_through_block(self, index: int, stages: list[Stage]) -> float:
        """Measures the block's matrices, and returns the KL of leaving it out."""
        model, prefix = self._model, self._model.structure.blocks[index]
        model.load(model.read(prefix))
        block = model.module.get_submodule(prefix)
        units = [unit for stage in stages for unit in stage.units]
        matrices = {name: matrix_of(block.get_submodule(name)) for unit in units for name in unit}
        inputs = {unit: Statistics(matrices[unit[0]].shape[1], model.device) for unit in units}
        routed = {name for stage in stages if stage.experts for (name,) in stage.units}
        team, weighs_outputs = self._team, self._measure.weighs_outputs
        sums = {
            name: FisherSums(
                matrix.shape,
                self._batches,
                weighs_outputs
                and name not in routed
                and self._index.takes_row_feedback(prefix, name),
                model.device,
            )
            for name, matrix in matrices.items()
        }

        def observe(name: str, statistics: Statistics | None, _: object, x: Any, y: Any) -> None:
            if statistics is not None:
                statistics.add(x[0].detach().flatten(0, -2))
            sinks_among = x[0].detach() if weighs_outputs and name not in routed else None
            y.register_hook(partial(sums[name].add, self._among_all(batch), sinks_among))

        left_out = 0.0
        with ExitStack() as hooks, torch.enable_grad(), calibration_precision(model.device):
            for unit in units:
                for name in unit:
                    hook = partial(observe, name, inputs[unit] if name == unit[0] else None)
                    hooks.enter_context(block.get_submodule(name).register_forward_hook(hook))
            for batch, call in enumerate(self._trace.calls(index)):
                hidden = self._trace.before(index)[batch].requires_grad_()
                gradient = self._gradients[batch]
                output = call(block, hidden)
                left_out += float(((output - hidden).detach() * gradient).sum(-1).square().sum())
                (self._gradients[batch],) = torch.autograd.grad(output, hidden, gradient)

        team.reduce(tensor for each in sums.values() for tensor in each.sums())
        for statistics in inputs.values():
            pool(team, statistics)
        fishers = {name: each.finish(self._tokens) for name, each in sums.items()}
        for stage in (stage for stage in stages if stage.experts):
            # An expert that this text never reached may still matter to another.
            rows = [fishers[name].rows for (name,) in stage.units]
            usual = torch.stack(rows).mean()
            for each in rows:
                each.add_(ROW_FLOOR * usual)
        for unit, statistics in list(inputs.items())[team.rank :: team.size]:
            with naming_overflow(f"{prefix}.{unit[0]}"):
                for name in unit:
                    statistics.emphasise(fishers[name].sinks)
                statistics.finish_for_prediction()
                for name in unit:
                    problem, fisher = statistics.problem(matrices[name], 0), fishers[name]
                    if fisher.matrix is not None:
                        gain = gain_of_bands(matrices[name], fisher.matrix, fisher.tokens)
                        problem = replace(problem, row_gain=gain, fisher=fisher)
                    self._findings.record(f"{prefix}.{name}", problem, fisher.rows)
        model.unload(prefix)
        return 0.5 * sum(team.gather(left_out)) / self._tokens

    def _measure_ends(self, inputs: Statistics | None, word_weights: torch.Tensor) -> None:
        structure = self._model.structure
        looked_up = torch.zeros_like(word_weights)
        for ids, gradient in zip(self._trace.batches, self._gradients, strict=True):
            sizes = (gradient * structure.embedding_gain).square().mean(-1).flatten()
            looked_up.index_add_(0, ids.flatten().to(sizes.device), sizes / self._tokens)

        def matrix(name: str) -> torch.Tensor:
            if name == structure.head:
                return matrix_of(self._model.module.get_submodule(name))
            return self._model.read(None)[f"{name}.weight"].to(word_weights)

        self._team.reduce([looked_up])
        if self._team.leads:
            self._findings.record_ends(matrix, looked_up, word_weights, inputs)
