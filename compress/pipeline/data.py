"""A run's calibration data, and how it is read from what the user gave."""

from dataclasses import dataclass
from typing import Any

import torch

from compress.display import log
from compress.errors import CompressError
from compress.models.blockwise.activations import tensors_of
from compress.models.source.kinds import continues_text
from compress.models.source.model import Source
from compress.recipe import Recipe
from compress.text.documents import TextSource, documents
from compress.text.inputs import calibration_inputs, preprocessor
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
        fresh = samples[wanted:] if recipe.fresh else []
        samples = samples[: len(samples) - len(fresh)]
        if not (recipe.held_out and recipe.needs_data):
            return CalibrationData(samples, [], fresh)
        if len(samples) < 2:
            raise CompressError(
                "the text is too short to hold some out: give more, or lower --seq-len"
            )
        held_out = max(1, len(samples) * recipe.held_out // wanted)
        return CalibrationData(samples[:-held_out], samples[-held_out:], fresh)

    @property
    def samples(self) -> list[Any]:
        return [*self.train, *self.held_out, *self.fresh]

    @property
    def tokens(self) -> int:
        """The number of tokens in `train`."""
        inputs = (each for sample in self.train for each in tensors_of(sample).items())
        return sum(len(tensor) for name, tensor in inputs if name.endswith("_ids"))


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
        examples = calibration_inputs(
            calib, model, reader, samples, seq_len, recipe.seed, column=column
        )
        return [example.inputs for example in examples]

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
