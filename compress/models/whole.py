"""Running a model that doesn't continue text in one piece, for its predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.models.blockwise.prefix import run_model
from compress.models.heads import Head, Predictions
from compress.models.source.model import Source


@dataclass(frozen=True)
class WholeOriginal:
    """The original in FP32, and the held-out batches on which others are compared with it."""

    model: PreTrainedModel
    head: Head
    held_out: Sequence[Any]

    @staticmethod
    def of(source: Source, device: torch.device, held_out: Sequence[Any] = ()) -> "WholeOriginal":
        head = Head(source.model, source.location.folder if source.location else None)
        return WholeOriginal(source.whole(device), head, held_out)

    def predict(self, model: PreTrainedModel, batch: Any) -> Predictions:
        """What the original, or a model made from it, predicts for a batch."""
        return self.head(run_model(model, batch, model.device))

    @torch.no_grad()
    def mean_loss(self, model: PreTrainedModel) -> float:
        """How far the model's held-out predictions are from the original's."""
        losses = [
            self.predict(model, batch).loss_from(self.predict(self.model, batch)).flatten()
            for batch in self.held_out
        ]
        return float(torch.cat(losses).mean())
