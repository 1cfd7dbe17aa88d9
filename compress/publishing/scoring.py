"""Scoring a release's checkpoints as their engine runs them. The original runs once for all."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from compress.display import log
from compress.errors import CompressError
from compress.eval.accuracy import measure_accuracy
from compress.eval.dense import FastMatmuls, load_to_fit
from compress.eval.evaluate import PROTOCOLS
from compress.eval.original import Original, fingerprint
from compress.eval.overlap import was_calibrated_on
from compress.eval.records import versions
from compress.eval.subjects import Subject, open_subject
from compress.eval.text import ScoredText, read_text, text_written_by
from compress.exporters.exporter import Exporter
from compress.formats import Activations
from compress.models.modules.packed import PackedProjection
from compress.models.source.config import context_length
from compress.models.source.model import Source
from compress.publishing.record import Accuracy, Scored
from compress.text.documents import TextSource
from compress.util.store import digest, open_cache


class Scoring:
    """The text to score on. It is read at once, so that a mistake in it shows before any work."""

    def __init__(
        self, source: Source, text: TextSource | None, column: str | None, windows: int | None
    ) -> None:
        if windows is not None and windows < 1:
            raise CompressError(f"--windows is {windows}: give a whole number from 1 up")
        count, length = PROTOCOLS["quick"]
        self._shape = windows or count or 1, min(length, context_length(source.config) or length)
        self._source = text
        self._tokenizer = getattr(source.tokenizer, "tokenizer", source.tokenizer)
        self._text = read_text(text, self._tokenizer, *self._shape, papers=False, column=column)

    @property
    def identity(self) -> str:
        return digest(self._text.windows.tolist() if self._text else self._shape)

    @contextmanager
    def against(self, origin: Subject, device: torch.device) -> Iterator["Scorer"]:
        with open_cache(fingerprint(origin), device.type, versions()) as cache:
            original = Original(origin, cache, device)
            with FastMatmuls():
                text = self._text or text_written_by(original, self._tokenizer, *self._shape)
                original.run(text.windows)
            original.release()
            yield Scorer(original, text, self._source)


@dataclass(frozen=True)
class Scorer:
    original: Original
    text: ScoredText
    source: TextSource | None

    def score(self, checkpoint: Path, label: str, exporter: Exporter) -> tuple[Accuracy, Scored]:
        original, windows = self.original, self.text.windows
        subject = open_subject(checkpoint, original.subject.trust_remote_code)
        with FastMatmuls():
            model = load_to_fit(subject, torch.float32, original.device)
            round_as_the_engine(model, exporter)
            figures = measure_accuracy(original, model, windows, label)
        del model
        gc.collect()  # A loaded model refers to itself.
        is_seen = bool(
            subject.manifest and was_calibrated_on(subject.manifest, self.source, windows)
        )
        if is_seen:
            log.warning("It was calibrated on the scored text, which flatters it: change --text.")
        count, length = windows.shape
        scored = Scored(text=self.text.public_name, windows=count, window=length, is_seen=is_seen)
        return Accuracy.model_validate(figures), scored


def round_as_the_engine(model: nn.Module, exporter: Exporter) -> None:
    """Makes the model quantize the activations that the exporter's engine does."""

    def rounded(rounding: Activations, _: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor:
        (x,) = args
        return rounding.round(x.reshape(-1, x.shape[-1]), None).view(x.shape)

    for module in (each for each in model.modules() if isinstance(each, PackedProjection)):
        if rounding := exporter.engine_rounding(module.format):
            module.register_forward_pre_hook(partial(rounded, rounding))
