"""Calibration text for a run that was given none: a data-free 4-bit copy of the model writes it."""

import gc

import torch

from compress.display import progress
from compress.formats import Format, Grid, Tensors, Weight
from compress.models.blockwise.model import BlockwiseModel
from compress.pipeline.distributed import Team
from compress.pipeline.layerwise.solve import SLAB_VALUES
from compress.pipeline.plan.index import ModelIndex
from compress.pipeline.publish import VERSION
from compress.recipe import Recipe, find_scheme
from compress.solve import Problem
from compress.solve.search import nearest
from compress.text.written import write_samples
from compress.util.store import digest, open_cache

MOST_FRESH_EPOCHS = 3  # Writing more would take about as long as the training.
# Small groups without a search are as faithful as large ones with it, and far quicker to make.
BLOCK_SCHEME = "W4A16_ASYM", 32
END_SCHEME = "W8A16", None


def write_text(
    model: BlockwiseModel, index: ModelIndex, recipe: Recipe, device: torch.device, team: Team
) -> list[torch.Tensor]:
    """Has the model write as many samples as the recipe needs. They are cached for later runs."""
    source, tokenizer = model.source, model.source.tokenizer
    samples, seq_len = recipe.calibration.samples or 0, recipe.calibration.seq_len or 0
    count = samples + recipe.held_out + min(recipe.fresh, MOST_FRESH_EPOCHS * samples)
    assert tokenizer is not None

    def write() -> list[list[int]]:
        with model.working_on(device, torch.float32 if device.type == "cpu" else source.dtype):
            _load_rounded(model, index)
            mine = slice(count * team.rank // team.size, count * (team.rank + 1) // team.size)
            written = write_samples(
                model.module.eval(), tokenizer, count, seq_len, recipe.seed, mine
            )
        gc.collect()
        return [sample for part in team.gather(written.tolist()) for sample in part]

    words = digest(sorted(tokenizer.get_vocab().items()), tokenizer("a").input_ids)
    key = "text", VERSION, words, count, seq_len, recipe.seed, device.type
    with open_cache(source.weights.fingerprint(), source.config.to_json_string()) as cache:
        return list(torch.tensor(team.remember(cache, key, write)))


def _load_rounded(model: BlockwiseModel, index: ModelIndex) -> None:
    structure = model.structure
    with progress("Making a 4-bit copy to write calibration text", len(index.tensors)) as advance:
        for block in structure.blocks:
            names = [name for name in index.projections if name.startswith(f"{block}.")]
            for name, weight in _load_apart(model, model.read(block), names, *BLOCK_SCHEME).items():
                model.install(name, weight)
            advance(1)

        ends = [structure.embedding] if structure.tied else [structure.embedding, structure.head]
        rounded = _load_apart(model, model.read(None), list(filter(None, ends)), *END_SCHEME)
        if structure.embedding:
            embedding = model.load_embedding(rounded[structure.embedding])
            if structure.tied and structure.head:
                model.tie_head(embedding)
        if structure.head and not structure.tied:
            model.install(structure.head, rounded[structure.head])
        advance(1)


def _load_apart(
    model: BlockwiseModel, tensors: Tensors, names: list[str], scheme: str, group_size: int | None
) -> dict[str, Weight]:
    """Loads the tensors except for these modules' weights, and returns those rounded."""
    rounded = {}
    for name in names:
        matrix = model.matrix_in(tensors, name)
        outputs, inputs = matrix.shape
        format = find_scheme(scheme).format(outputs, inputs, group_size)
        slabs = [matrix[rows] for rows in format.slabs(SLAB_VALUES)]
        rounded[name] = Weight.stack([_round(slab, format, model.device) for slab in slabs])
        del tensors[f"{name}.weight"]
    model.load(tensors)
    return rounded


def _round(rows: torch.Tensor, format: Format, device: torch.device) -> Weight:
    grid = format.with_rows(len(rows))
    assert isinstance(grid, Grid)
    return nearest(Problem(rows.to(device, torch.float32)), grid, scale_search=False)
