"""KL, perplexity and top-1 agreement, token by token."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from transformers import PreTrainedModel

from compress.display import progress
from compress.errors import CompressError
from compress.eval.decoding import Decoding
from compress.eval.original import HEAD_TOKENS, Original, batches

ROWS = 8  # Of logits at a time, so that the temporaries stay in the CPU's cache.

Figures = dict[str, float | None]


def measure_accuracy(
    original: Original,
    model: PreTrainedModel | Decoding | None,
    windows: torch.Tensor,
    label: str,
    last: int | None = None,
) -> Figures:
    """Scores the `last` predictions of each window, or all. With no model, scores the original."""
    last = last or windows.shape[1] - 1
    figures = np.empty((3, len(windows), last), np.float32)
    with progress(f"Scoring {label}", len(windows)) as advance:
        for index, (window, logits) in enumerate(_passes(model, windows)):
            figures[:, index] = _by_token(original, window, logits, last).cpu().numpy()
            if not np.isfinite(figures[:, index]).all():
                raise CompressError(f"the logits of {label} hold NaN or infinity: don't use it")
            advance(1)
    return _summary(*figures)


def _passes(
    model: PreTrainedModel | Decoding | None, windows: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    """Yields each window, with logits up to the prediction of its last token."""
    if model is None:
        yield from ((window, None) for window in windows)
    elif isinstance(model, Decoding):
        yield from zip(windows, model.logits(windows), strict=True)
    else:
        for batch in batches(model, windows):
            logits = model(batch.to(model.device), use_cache=False).logits
            yield from zip(batch, logits[:, :-1], strict=True)


def _by_token(
    original: Original, window: torch.Tensor, logits: torch.Tensor | None, last: int
) -> torch.Tensor:
    """The KL, the loss and the top-1 agreement of each prediction, as [3, last]."""
    figures = torch.zeros(3, last, device=original.device)
    targets = window[-last:, None].to(original.device)
    logits = None if logits is None else logits[-last:].to(original.device)
    for index, expected in enumerate(original.logits(window, last)):
        first = index * HEAD_TOKENS
        for rows in expected.split(ROWS if expected.is_cpu else HEAD_TOKENS):
            span = slice(first, first := first + len(rows))
            p = rows.float().log_softmax(-1)
            q = p if logits is None else logits[span].float().log_softmax(-1)
            figures[1, span] = -q.gather(-1, targets[span])[:, 0]
            figures[2, span] = 1 if q is p else p.argmax(-1) == q.argmax(-1)
            figures[0, span] = 0 if q is p else _divergence(p, q)
    return figures


def _divergence(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """KL(p || q) for rows of log-probabilities, which it overwrites.

    The terms of q - p add up to zero, but for the rounding of the two softmaxes. They take that
    out of the sum, where it would hide any KL below 1e-7.
    """
    ratios = p - q
    return q.exp_().sub_(p.exp_()).addcmul_(p, ratios).sum(-1)


def _summary(kl: np.ndarray, loss: np.ndarray, agreement: np.ndarray) -> Figures:
    """Summarizes arrays of [window, token].

    The tokens of a window are correlated, so standard errors are taken between windows.
    """
    perplexity = float(np.exp(min(700, loss.mean(dtype=float))))
    figures = {
        "kl": (max(0.0, float(kl.mean(dtype=float))), _stderr(kl)),
        "kl_median": _quantile(kl, 0.5),
        "kl_p99": _quantile(kl, 0.99),
        "perplexity": (perplexity, perplexity * _stderr(loss)),
        "top1_agreement": (float(agreement.mean(dtype=float)), _stderr(agreement)),
    }
    errors = {f"{name}_stderr": pair[1] if len(kl) > 1 else None for name, pair in figures.items()}
    return {name: pair[0] for name, pair in figures.items()} | errors


def _stderr(values: np.ndarray) -> float:
    means = values.mean(1, dtype=float)
    return float(means.std(ddof=1)) / math.sqrt(len(means)) if len(means) > 1 else 0.0


def _quantile(values: np.ndarray, fraction: float) -> tuple[float, float]:
    """The quantile, and its standard error by Woodruff's method."""
    value = float(np.quantile(values, fraction))
    error = _stderr(values <= value)
    low, high = np.quantile(values, np.clip([fraction - error, fraction + error], 0, 1))
    return max(0.0, value), float(high - low) / 2
