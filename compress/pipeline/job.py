"""Fitting a run's options to its model."""

import math
from dataclasses import dataclass

import torch

from compress.display import log
from compress.entropy.codec import check_available
from compress.errors import CompressError
from compress.models.blockwise.model import BlockwiseModel
from compress.models.source.config import context_length
from compress.models.source.decoded import BITNET
from compress.models.source.kinds import TEXT, continues_text, input_kind
from compress.models.source.model import Source
from compress.pipeline.plan.index import ModelIndex, index_model
from compress.recipe import Recipe, RunOptions, make_recipe
from compress.recipe.flags import for_ternary_weights, without_data

DEFAULT_CALIBRATION = {"cpu": (64, 512), "cuda": (128, 2048)}  # Samples, and their tokens.
# On a CPU, a language model takes this many tokens a column of its widest input, within limits.
TOKENS_PER_COLUMN, FEWEST_SAMPLES, MOST_SAMPLES = 12, 32, 128


@dataclass(frozen=True)
class Job:
    """What a run was asked to do, which no pass changes.

    Attributes:
        recipe: With the amount of calibration data filled in.
        original: The model before any structured pruning.
        device: Where the work is done.
        writes_text: Whether the model writes its own calibration text.
        notes: What the user should know of how the options were understood.
    """

    recipe: Recipe
    original: ModelIndex
    device: torch.device
    writes_text: bool
    notes: list[str]


def open_job(model: BlockwiseModel, options: RunOptions, device: torch.device) -> Job:
    """Traces the model, and raises if the options don't suit it. No weight is read."""
    source = model.source
    recipe, notes = _recipe_for(source, options)
    is_embedder = type(source.model).__name__.endswith("Model") and not source.model.can_generate()
    if options.min_cosine is not None and not is_embedder:
        raise CompressError("--min-cosine is for a model without a head: use --max-kl")
    if is_embedder and (recipe.target or recipe.recovery) and recipe.needs_data:
        notes.append("For a model without a head, KL stands for 1 − the pooled cosine.")
    if recipe.needs_data:
        if not (options.dry_run and is_config_only(source)):
            _check_tokenizer(source)
        recipe = _with_calibration(recipe, model, device)
    elif options.calib is not None:
        notes.append("The recipe needs no data, so the calibration text is not used.")
    if recipe.entropy:
        check_available()
    # The entropy coder alone keeps any bits, even NaN.
    model.checks_values = bool(recipe.steps or recipe.target or not recipe.entropy)
    writes_text = recipe.calibrates_weights and options.calib is None
    job = Job(recipe, index_model(model, recipe), device, writes_text, notes)
    _check_model_suits(job)
    return job


def is_config_only(source: Source) -> bool:
    """Whether the source is a folder without weights, which only a dry run can use."""
    return not source.weights.present and not (source.location and source.location.name)


def _recipe_for(source: Source, options: RunOptions) -> tuple[Recipe, list[str]]:
    if source.quant_method == BITNET and source.adapter is None:
        options = for_ternary_weights(options)
    if options.calib is not None or continues_text(source.model):
        return make_recipe(options), []
    data_free = without_data(options)
    kind = input_kind(source.model)
    if data_free.scheme != options.scheme:
        note = f"Without data, 8 bits are the safe default. For 4, give --calib some {kind}."
        return make_recipe(data_free), [note]
    if data_free.effort != options.effort and source.weights.present:
        log.warning("There is no --calib, so no data is used. Some %s would lower the loss.", kind)
    return make_recipe(data_free), []


def _check_tokenizer(source: Source) -> None:
    if source.tokenizer is None and input_kind(source.model) == TEXT:
        raise CompressError(
            "calibration needs a tokenizer, and the model has none: add one, or use --effort fast"
        )


def _with_calibration(recipe: Recipe, model: BlockwiseModel, device: torch.device) -> Recipe:
    source = model.source
    samples, seq_len = DEFAULT_CALIBRATION[device.type]
    if device.type == "cpu" and continues_text(source.model):
        needed = math.ceil(TOKENS_PER_COLUMN * _widest_input(model) / seq_len)
        samples = min(MOST_SAMPLES, max(FEWEST_SAMPLES, needed))
    asked, longest = recipe.calibration, context_length(source.config)
    if longest and asked.seq_len and asked.seq_len > longest:
        raise CompressError(
            f"samples of {asked.seq_len} tokens are longer than the model's context: "
            f"use --seq-len {longest} or less"
        )
    seq_len = asked.seq_len or min(seq_len, longest or seq_len)
    return recipe.with_calibration(samples=asked.samples or samples, seq_len=seq_len)


def _widest_input(model: BlockwiseModel) -> int:
    """An expert sees only some of the tokens, so its inputs count as wider."""
    widest = max((columns for _, columns in model.shapes.values()), default=0)
    return widest * max((experts.down_proj.shape[0] for experts in model.fused.values()), default=1)


def _check_model_suits(job: Job) -> None:
    model, recipe = job.original.source.model, job.recipe
    name = type(model).__name__
    if job.writes_text and not continues_text(model):
        raise CompressError(
            f"{name} can't write its own calibration data: give --calib some "
            f"{input_kind(model)}, or use --effort fast"
        )
    if continues_text(model):
        needs_chain = recipe.needs_sensitivity or recipe.structured_pruning or recipe.recovery
        if needs_chain and not job.original.is_chain:
            raise CompressError(
                f"the blocks of {name} don't form one chain, which sensitivity analysis, "
                "distillation and structured pruning need: "
                "use a scheme, sparsity, --entropy or --effort fast"
            )
    elif recipe.structured_pruning or (recipe.target and recipe.target.memory):
        raise CompressError(
            f"pruning of shapes and --target-memory are for causal language models, and {name} is "
            "none: use 2:4 sparsity, --decompose or --target-size"
        )
