"""The report on models that don't continue text."""

from dataclasses import asdict, dataclass, field
from typing import Any

from compress.display import Table, Tabular, size, size_ratio

FIGURES = {
    "kl": "KL",
    "top1_agreement": "Top-1 agreement",
    "same_output": "Same whole output",
    "accuracy": "Accuracy",
    "pooled_cosine": "Pooled cosine",
    "top10_overlap": "Top-10 overlap",
    "cosine": "Cosine by position",
    "correlation": "Correlation",
    "rank_correlation": "Rank correlation",
    "query_rank_correlation": "Within a query",
    "mean_absolute_error": "Mean absolute error",
    "wer": "WER",
    "cer": "CER",
    "reference_wer": "WER on the given transcripts",
}


@dataclass
class OutputScore:
    """One model's figures, which docs/evaluation.md explains. Those that don't suit it are None."""

    name: str
    weight_bytes: int
    kl: float | None = None
    top1_agreement: float | None = None
    same_output: float | None = None
    accuracy: float | None = None
    pooled_cosine: float | None = None
    top10_overlap: float | None = None
    cosine: float | None = None
    correlation: float | None = None
    rank_correlation: float | None = None
    query_rank_correlation: float | None = None
    mean_absolute_error: float | None = None
    wer: float | None = None
    cer: float | None = None
    reference_wer: float | None = None
    answers: list[str] = field(default_factory=list)  # To the report's `shown` inputs.


@dataclass(repr=False)
class OutputEvaluation(Tabular):
    """The result of evaluating encoders, encoder-decoders, or models of images or speech.

    Attributes:
        baseline: The original, against itself.
        models: The others, against it.
        source: The name of what they were scored on.
        examples: How many of its examples that was.
        baseline_is_fp32: Whether the original is stored in 32 bits.
        shown: A few of the inputs, to which each score has its model's answers.
        notes: What the figures leave out.
        failed_gates: One sentence for each failure.
    """

    baseline: OutputScore
    models: list[OutputScore]
    source: str
    examples: int
    baseline_is_fp32: bool = False
    shown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failed_gates: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failed_gates

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}

    def tables(self) -> list[Table]:
        return [self._figures(), *([self._side_by_side()] if self.shown else [])]

    def _figures(self) -> Table:
        scores = [self.baseline, *self.models]
        names = [name for name in FIGURES if getattr(self.baseline, name) is not None]
        rows = [
            (score.name, self._size(score), *(_figure(getattr(score, name)) for name in names))
            for score in scores
        ]
        note = f"On {self.examples:,} examples of {self.source}, against the first row, in FP32."
        header = ("Model", "Size", *(FIGURES[name] for name in names))
        return Table(header, rows, [note, *self.notes], "Accuracy")

    def _size(self, score: OutputScore) -> str:
        if score is self.baseline:
            return size(score.weight_bytes)
        ratio = size_ratio(self.baseline.weight_bytes, score.weight_bytes, self.baseline_is_fp32)
        return f"{size(score.weight_bytes)} ({ratio})"

    def _side_by_side(self) -> Table:
        rows = []
        for index, shown in enumerate(self.shown):
            rows += [("Input", shown), ("original", self.baseline.answers[index])]
            rows += [(score.name, score.answers[index]) for score in self.models]
        return Table(None, rows, (), "Side by side")


def _figure(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:.5f}" if 0.99 < value < 1 else f"{value:.4g}"
