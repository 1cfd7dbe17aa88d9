"""All that planning needs to know of a model, found once by tracing its skeleton."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch

from compress.display import log
from compress.errors import CompressError, first_line
from compress.formats import TensorSpec
from compress.models.blockwise.model import BlockwiseModel
from compress.models.blockwise.prefix import Arrival, Route, trace_route
from compress.models.source.kinds import continues_text, probe_inputs
from compress.models.source.model import Source
from compress.models.source.skeleton import stored_names
from compress.models.trace.block_call import stand_in_weights
from compress.models.trace.feeders import Feeder, find_feeders
from compress.models.trace.stages import Stage, Unit, find_stages
from compress.models.trace.structure import Structure, matrix_of
from compress.pipeline.plan.caches import CacheSupport, probe_caches
from compress.recipe import Recipe
from compress.recipe.patterns import select

Specs = Mapping[str, TensorSpec]


@dataclass(frozen=True)
class ModelIndex:
    """A model as the planner sees it. Planning is arithmetic on this, and builds no model.

    Attributes:
        source: The model's config, tokenizer and files.
        structure: The names of its blocks, embedding and head.
        is_chain: Whether each block's output is all that the next one needs.
        linked: Otherwise, the blocks that take their hidden states from the one before.
        alike: Those of them that take its other arguments too.
        stages: For each block, its projections in the order of their calibration.
        feeders: For each block, the modules into which its inputs' channel scales can be folded.
        projections: The blocks' matrices that can be compressed, as [outputs, inputs].
        ends: The embedding and the head, where they may be. If they are tied, only the first.
        ignored: The modules that the recipe leaves alone.
        tensors: The tensors of each block, and under None the rest, with experts split.
        fused: The tensors of each experts module if it is not split.
        parameters: The number of the model's parameters.
        caches: Whether it can have a quantized KV cache.
    """

    source: Source
    structure: Structure
    is_chain: bool
    linked: frozenset[str]
    alike: frozenset[str]
    stages: Mapping[str, list[Stage]]
    feeders: Mapping[str, Mapping[Unit, Feeder]]
    projections: Specs
    ends: Specs
    ignored: frozenset[str]
    tensors: Mapping[str | None, Specs]
    fused: Mapping[str, Specs]
    parameters: int
    caches: CacheSupport

    def matrix(self, name: str) -> TensorSpec:
        """A projection or an end."""
        return self.projections.get(name) or self.ends[name]

    def shape(self, name: str) -> tuple[int, int]:
        """The outputs and inputs of a projection or an end."""
        rows, columns = self.matrix(name).shape
        return rows, columns

    def size(self, name: str) -> int:
        """The number of weights in a projection or an end."""
        return math.prod(self.shape(name))

    @property
    def projection_size(self) -> int:
        """The number of weights in all projections."""
        return sum(map(self.size, self.projections))

    def bits_per_weight(self, nbytes: float) -> float:
        """That of the projections, if they take so many bytes."""
        return 8 * nbytes / max(1, self.projection_size)

    @property
    def width(self) -> int:
        """That of a language model's residual stream."""
        return int(self.source.config.get_text_config().hidden_size)

    def takes_row_feedback(self, block: str, name: str) -> bool:
        """Whether a matrix is short enough to measure how the errors of its rows combine.

        An MLP's first matrices are not. Nor is one whose rows may yet take channel scales.
        """
        rows, columns = self.shape(f"{block}.{name}")
        is_feeder = any(each.name == name for each in self.feeders[block].values())
        return rows <= max(self.width, 2 * columns) and not is_feeder

    def is_head(self, end: str) -> bool:
        """Whether the model multiplies by this end, and doesn't only look up its rows."""
        structure = self.structure
        return bool(structure.head and (structure.tied or end == structure.head))


def index_model(model: BlockwiseModel, recipe: Recipe) -> ModelIndex:
    """Traces a model, as far as this recipe needs. No weight is read."""
    module, structure = model.module, model.structure
    chained = _trace_chain(model)
    route = Route(chained) if chained else _trace_route(model, recipe)
    stages: dict[str, list[Stage]] = {block: [] for block in structure.blocks}
    feeders: dict[str, dict[Unit, Feeder]] = {block: {} for block in structure.blocks}
    for block, (hidden, call) in route.arrivals.items():
        stages[block] = find_stages(module.get_submodule(block), call, hidden)
        if recipe.scales_channels or recipe.calibrates_weights:
            feeders[block] = find_feeders(module.get_submodule(block), call, hidden, stages[block])

    # A block may read a layer's weight without calling it, and such a layer must stay dense.
    called = [
        f"{block}.{name}"
        for block in structure.blocks
        for stage in stages[block]
        for unit in stage.units
        for name in unit
    ]
    if not (called or recipe.is_lossless):
        raise CompressError(
            f"{type(module).__name__} has no blocks that call a linear layer or a convolution: "
            "use --entropy alone, which takes any model"
        )
    names = [name for name, _ in module.named_modules()]
    ignored = select(recipe.ignore, names, (called or names)[0])
    # A block without projections is never run alone, and so hands nothing on.
    fed = {name for before, name in pairwise(structure.blocks) if stages[before] and stages[name]}

    def matrices(names: list[str]) -> Specs:
        shapes = {name: matrix_of(module.get_submodule(name)).shape for name in names}
        return {n: TensorSpec(tuple(s), model.dtype_of(f"{n}.weight")) for n, s in shapes.items()}

    def specs(tensors: Mapping[str, torch.Tensor]) -> Specs:
        return {n: TensorSpec(tuple(t.shape), model.dtype_of(n)) for n, t in tensors.items()}

    state = module.state_dict()
    return ModelIndex(
        source=model.source,
        structure=structure,
        is_chain=chained is not None,
        linked=route.linked & fed,
        alike=route.alike & fed,
        stages=stages,
        feeders=feeders,
        projections=matrices(called),
        ends=matrices(_ends(structure, ignored)),
        ignored=frozenset(ignored),
        tensors={
            part: specs({name: state[name] for name in names})
            for part, names in model.by_part(stored_names(module)).items()
        },
        fused={n: specs(each.state_dict(prefix=f"{n}.")) for n, each in model.fused.items()},
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        caches=probe_caches(model, recipe),
    )


def _trace_chain(model: BlockwiseModel) -> dict[str, Arrival] | None:
    """What each block is called with, or None if the blocks don't simply follow each other."""
    module, blocks = model.module, model.structure.blocks
    if not (blocks and continues_text(module)):
        return None
    try:
        with stand_in_weights(module, model.device):
            hidden, calls = model.recorder()(probe_inputs(module)["input_ids"])
    except CompressError as error:
        cause = first_line(error.__cause__ or error)
        log.info("Each block is reached by running those before it (%s).", cause)
        return None
    return {block: (hidden, call) for block, call in zip(blocks, calls, strict=True)}


def _trace_route(model: BlockwiseModel, recipe: Recipe) -> Route:
    try:
        return trace_route(model.module, model.structure.blocks)
    except CompressError:
        if recipe.is_lossless:  # Its tensors are coded on disk, whatever they are for.
            return Route()
        raise


def _ends(structure: Structure, ignored: set[str]) -> list[str]:
    ends = [name for name in (structure.embedding, structure.head) if name]
    if ignored.intersection(structure.twins):
        ignored = ignored | {str(structure.embedding)}
    if structure.tied:
        return [] if ignored.intersection(ends) else ends[:1]
    return [name for name in ends if name not in ignored]
