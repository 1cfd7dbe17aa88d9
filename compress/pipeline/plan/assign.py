"""Which steps apply to each matrix."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import torch

from compress.decompose.factors import Factors
from compress.errors import CompressError
from compress.exporters.gguf.layouts import reordered_columns
from compress.exporters.variants import GGUF_ENDS, varied
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.plan.treatment import Treatment
from compress.recipe import Decompose, Prune, Quantize, Recipe
from compress.recipe.patterns import select
from compress.recipe.recipe import ONNX

# The treatment of each matrix that changes, by the name of its module.
Assignment = dict[str, Treatment]
Decompositions = Mapping[str, tuple[Decompose, Factors]]

S = TypeVar("S", Quantize, Prune, Decompose)


def assign(index: ModelIndex, recipe: Recipe, decompositions: Decompositions) -> Assignment:
    """Matches a recipe's steps to the matrices. The ranks of its decompositions are given."""
    quantized = match_steps(index, recipe.of(Quantize))
    sparse = match_steps(index, [step for step in recipe.of(Prune) if step.pattern])
    quantized |= end_steps(index, recipe, recipe.of(Quantize))
    by_matrix = len(recipe.steps) > len(recipe.structured_pruning) + bool(recipe.recovery)
    if by_matrix and not (quantized or sparse or decompositions):
        raise nothing_to_compress()
    return combine(index, recipe, quantized, sparse, decompositions)


def combine(
    index: ModelIndex,
    recipe: Recipe,
    quantized: Mapping[str, Quantize],
    sparse: Mapping[str, Prune],
    decompositions: Decompositions,
) -> Assignment:
    """Joins each matrix's steps. Under entropy coding, other BF16 matrices are kept losslessly."""
    shapes = {name: index.shape(name) for name in quantized}
    runs = reordered_columns(index.source.model) if recipe.uses_gguf_types else {}
    quantized = varied(quantized, shapes, index.structure.blocks, recipe.export_to, runs)
    assignment = {}
    for name, spec in {**index.projections, **index.ends}.items():
        if name in quantized or name in sparse or name in decompositions:
            decomposition, factors = decompositions.get(name, (None, None))
            assignment[name] = Treatment(
                spec.dtype,
                quantized.get(name),
                sparse.get(name),
                decomposition,
                factors,
                stores_scales=recipe.export_to in (None, ONNX),
            )
        elif recipe.entropy and spec.dtype == torch.bfloat16 and name not in index.ignored:
            assignment[name] = Treatment(spec.dtype, is_exact=True)
    return assignment


def match_steps(index: ModelIndex, steps: Sequence[S]) -> dict[str, S]:
    """For each projection that is not ignored, the last of these steps that targets it."""
    names = list(index.projections)
    found: dict[str, S] = {}
    for step in steps:
        targets = select(step.targets, names, names[0]) if step.targets else names
        found |= dict.fromkeys(targets, step)
    return {name: found[name] for name in names if name in found and name not in index.ignored}


def end_steps(
    index: ModelIndex, recipe: Recipe, block_steps: Iterable[Quantize]
) -> dict[str, Quantize]:
    """The steps of the embedding and the head. The head is calibrated whenever the blocks are."""
    calibrated = [step for step in block_steps if step.solver.needs_data]
    # A tied head is looked up too, so it must stay close to what it was.
    corrections = [] if index.structure.tied else [step.error_correction for step in calibrated]
    bits, steps = recipe.embedding_bits, {}
    for end in index.ends:
        if given := (recipe.embedding if end == index.structure.embedding else recipe.head):
            steps[end] = given
        elif bits is not None and bits < 16:
            steps[end] = Quantize(
                scheme=GGUF_ENDS[bits] if recipe.uses_gguf_types else f"W{bits}A16",
                method="gptq" if index.is_head(end) and calibrated else "rtn",
                channel_scaling=0,
                error_correction=max(corrections, default=0),
                # At 8 bits, a search for scales gains nothing that can be measured.
                options={"scale_search": bits != 8},
            )
    return steps


def nothing_to_compress() -> CompressError:
    return CompressError("every layer is ignored, so nothing would be compressed: ignore fewer")
