"""A run's calibration data, and how it is read from what the user gave."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.display import log
from compress.errors import CompressError
from compress.eval.labels import class_numbers
from compress.models.blockwise.activations import LABEL, is_pictured, tensors_of
from compress.models.source.kinds import continues_text
from compress.models.source.model import Source
from compress.models.source.tokenizer import load_processor
from compress.recipe import Recipe
from compress.text.documents import TextSource, documents
from compress.text.inputs import Example, calibration_inputs, preprocessor
from compress.text.pictured import has_images, pictured_samples
from compress.text.samples import draw_samples


@dataclass(frozen=True)
class CalibrationData:
    """Samples without a batch axis: token ids, or another kind of model's inputs by name.

    Attributes:
        train: Those that the solvers fit.
        held_out: Those on which a result's KL is measured.
        fresh: Further ones for distillation, which no solver has seen.
    """

    train: list[Any]
    held_out: list[Any]
    fresh: list[Any]

    @staticmethod
    def split(samples: list[Any], recipe: Recipe) -> "CalibrationData":
        """If there are fewer samples than were asked for, as large a fraction is held out."""
        wanted = (recipe.calibration.samples or 0) + recipe.held_out
        if samples and isinstance(samples[0], dict) and not is_pictured(samples[0]):
            wanted = _count_within(samples, wanted, recipe.calibration.seq_len or 1)
        fresh = samples[wanted:] if recipe.fresh else []
        samples = samples[: len(samples) - len(fresh)]
        if not (recipe.held_out and recipe.needs_data):
            return CalibrationData(_by_length(samples), [], _by_length(fresh))
        if len(samples) < 2:
            raise CompressError(
                "the text is too short to hold some out: give more, or lower --seq-len"
            )
        whole = (recipe.calibration.samples or 0) + recipe.held_out
        held_out = max(1, len(samples) * recipe.held_out // whole)
        return CalibrationData(*map(_by_length, (samples[:-held_out], samples[-held_out:], fresh)))

    @property
    def samples(self) -> list[Any]:
        return [*self.train, *self.held_out, *self.fresh]

    @property
    def tokens(self) -> int:
        """The number of tokens in `train`."""
        inputs = (each for sample in self.train for each in tensors_of(sample).items())
        return sum(len(tensor) for name, tensor in inputs if name.endswith("input_ids"))


def read_samples(
    calib: TextSource | None, column: str | None, source: Source, recipe: Recipe
) -> list[Any]:
    """Draws as many samples as the recipe needs from the user's data, if it has that many."""
    samples, seq_len = recipe.calibration.samples, recipe.calibration.seq_len
    if calib is None and column is not None:
        raise CompressError("--calib-column names a column of the calibration data: add --calib")
    if calib is None or not (recipe.needs_data and samples and seq_len):
        return []
    model, tokenizer = source.model, source.tokenizer
    if not continues_text(model):
        reader = preprocessor(model, source.location, tokenizer)
        count = samples + recipe.held_out + recipe.fresh
        examples = calibration_inputs(
            calib, model, reader, count, seq_len, recipe.seed, column=column
        )
        return _labelled(examples, model) if recipe.recovery else [each.inputs for each in examples]

    if getattr(source.config, "vision_config", None) and has_images(calib, column):
        return _with_images(calib, column, source, recipe)

    samples += recipe.held_out
    texts = documents(calib, tokenizer, column=column)
    drawn = draw_samples(texts, tokenizer, samples + recipe.fresh, seq_len, recipe.seed)
    ids, known = torch.cat(drawn), source.config.get_text_config().vocab_size
    if ids.min() < 0 or ids.max() >= known:
        raise CompressError(
            f"the text has token ids outside the model's {known}: use the model's own tokenizer"
        )
    if len(ids) < samples * seq_len:
        log.warning("The text has %d tokens, of the %d asked for.", len(ids), samples * seq_len)
    return drawn


def _with_images(
    calib: TextSource, column: str | None, source: Source, recipe: Recipe
) -> list[Any]:
    needs_text = recipe.needs_sensitivity or recipe.structured_pruning or recipe.calibrates_cache
    if needs_text or recipe.held_out:
        raise CompressError(
            "images calibrate schemes and sparsity, but no target, pruning of shapes, "
            "distillation or KV cache: give --calib text for those"
        )
    processor = source.tokenizer
    if not hasattr(processor, "image_processor"):
        processor = load_processor(source.folders[::-1], source.trust_remote_code)
    sizes = recipe.calibration.samples or 1, recipe.calibration.seq_len or 1
    return pictured_samples(calib, processor, *sizes, recipe.seed, column)


def _labelled(examples: list[Example], model: PreTrainedModel) -> list[Any]:
    """Gives a classifier's samples their labels, if the data has any that are its classes."""
    name, problem = type(model).__name__, getattr(model.config, "problem_type", None)
    is_classifier = name.endswith(
        ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
    )
    is_choice = model.config.num_labels > 1 and problem in (None, "single_label_classification")
    if not (is_classifier and is_choice):
        return [example.inputs for example in examples]
    labels = class_numbers([example.label for example in examples], model.config.id2label)
    return [
        example.inputs | {LABEL: torch.tensor(-1 if label is None else label)}
        for example, label in zip(examples, labels, strict=True)
    ]


def _count_within(samples: list[Any], wanted: int, seq_len: int) -> int:
    """How many of an encoder's inputs make `wanted` samples. Short texts count as parts of one."""
    sizes = (len(each["input_ids"]) / seq_len if "input_ids" in each else 1 for each in samples)
    return sum(before < wanted for before in accumulate(sizes, initial=0.0))


def _by_length(samples: list[Any]) -> list[Any]:
    """An encoder's texts of one length can then share a batch."""
    if not (samples and isinstance(samples[0], dict) and "input_ids" in samples[0]):
        return samples
    return sorted(samples, key=lambda sample: (len(sample["input_ids"]), len(sample)))
