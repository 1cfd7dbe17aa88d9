"""What the output of a model that doesn't continue text means, and how far two outputs are apart.

Evaluation, loss targets and distillation all read a model through this, so they measure one thing.
"""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.models.pooling import normalize, read_steps

MASKED = slice(1, -1, 7)  # The tokens that a masked language model is asked to fill in.


class Kind(Enum):
    CHOICE = "choice"  # Logits over classes or tokens, at one position or at many.
    TAGS = "tags"  # Independent labels, each of which is a choice between no and yes.
    SCORES = "scores"  # Those of a reranker, a reward model or a regression.
    EMBEDDING = "embedding"  # Pooled hidden states, of unit length.


@dataclass(frozen=True)
class Predictions:
    """A model's answers to a batch, as `values` [examples, positions, width] in FP32."""

    kind: Kind
    values: torch.Tensor

    @property
    def is_probabilities(self) -> bool:
        return self.kind in (Kind.CHOICE, Kind.TAGS)

    def loss_from(self, original: "Predictions") -> torch.Tensor:
        """Returns the distance from the original's, as [examples, positions].

        It is the KL for probabilities. Otherwise it is half the squared distance, which is the KL
        of two unit Gaussians, and for embeddings 1 − cosine.
        """
        if not self.is_probabilities:
            return (self.values - original.values).square().sum(-1) / 2
        p, q = original.values.log_softmax(-1), self.values.log_softmax(-1)
        return (p.exp() * (p - q)).sum(-1)

    def drawn_gradient(self) -> torch.Tensor:
        """Draws a gradient for `values`, whose covariance is the Hessian of that loss."""
        noise = torch.randn_like(self.values)
        if not self.is_probabilities:
            return noise
        chances = self.values.detach().softmax(-1)
        noise *= chances.sqrt()
        return noise - chances * noise.sum(-1, keepdim=True)


class Head:
    """Reads a model's outputs.

    Args:
        model: It needs no weights.
        folder: Where a sentence embedder has its modules.json. Without one, states are averaged.
    """

    def __init__(self, model: PreTrainedModel, folder: Path | None) -> None:
        self._problem = getattr(model.config, "problem_type", None)
        self._positions = MASKED if fills_masks(model) else slice(None)
        self._folder = folder
        self._pooling: list[Any] = []

    def __call__(self, output: Any) -> Predictions:
        """`output` is the model's, for a batch without padding."""
        if getattr(output, "start_logits", None) is not None:  # An answer's start and its end.
            ends = torch.stack([output.start_logits, output.end_logits], 1)
            return Predictions(Kind.CHOICE, ends.float())
        if getattr(output, "logits", None) is None:
            return Predictions(Kind.EMBEDDING, self._pooled(by_position(output[0]))[:, None])
        logits = by_position(output.logits)[:, self._positions]
        if logits.shape[-1] == 1 or self._problem == "regression":
            return Predictions(Kind.SCORES, logits)
        if self._problem == "multi_label_classification":
            return Predictions(Kind.TAGS, torch.stack([0 * logits, logits], -1).flatten(1, 2))
        return Predictions(Kind.CHOICE, logits)

    def _pooled(self, states: torch.Tensor) -> torch.Tensor:
        self._pooling = self._pooling or read_steps(self._folder)
        vectors = list(states.cpu())
        for step in self._pooling:
            vectors = [step(vector) for vector in vectors]
        return normalize(torch.stack(vectors)).to(states.device)


def fills_masks(model: PreTrainedModel) -> bool:
    return type(model).__name__.endswith("ForMaskedLM")


def by_position(values: torch.Tensor) -> torch.Tensor:
    """Gives one vector, a sequence or a feature map as [examples, positions, width], in FP32."""
    if values.ndim > 3:
        values = values.flatten(2).mT
    return values.reshape(len(values), -1, values.shape[-1]).float()
