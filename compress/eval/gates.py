"""Limits for a user's CI. What could not be measured does not pass."""

import math
from collections.abc import Collection, Iterator
from dataclasses import astuple, dataclass

from compress.errors import CompressError
from compress.eval.output_report import OutputScore
from compress.eval.records import Score

SCORES_OUT_OF_100 = ("bleu", "chrf", "rouge")
# The gates on one figure of a model that doesn't continue text: that figure, and what has it.
OUTPUT_GATES = {
    "max_kl": ("kl", "a model that gives probabilities"),
    "min_agreement": ("top1_agreement", "a model that gives probabilities"),
    "min_cosine": ("pooled_cosine", "an embedder"),
    "min_overlap": ("top10_overlap", "an embedder, and more than 20 examples"),
    "min_correlation": ("rank_correlation", "a reranker or another scorer, and several examples"),
    "max_wer": ("wer", "a model that transcribes, and its tokenizer"),
}


@dataclass(frozen=True)
class Gates:
    max_kl: float | None
    max_drop: float | None
    min_agreement: float | None = None
    min_cosine: float | None = None
    min_overlap: float | None = None
    min_correlation: float | None = None
    max_wer: float | None = None

    def __bool__(self) -> bool:
        return any(limit is not None for limit in astuple(self))

    def check(self, has_tasks: bool) -> None:
        """Refuses limits that are no numbers, or that have nothing to apply to."""
        for flag, limit in (("--max-kl", self.max_kl), ("--max-drop", self.max_drop)):
            if limit is not None and not 0 <= limit < math.inf:
                raise CompressError(f"{flag} is {limit}: give a number from 0 up")
        for name, limit in self._limits():
            if name != "max_kl" and not 0 <= limit <= 1:
                raise CompressError(
                    f"{_flag(name)} is {limit:g}: give a fraction from 0 to 1, where 0.01 is 1%"
                )
        if self.max_drop is not None and not has_tasks:
            raise CompressError("--max-drop limits the drop in task scores: name some with --tasks")

    def check_scale(self, metrics: Collection[str]) -> None:
        """Refuses a limit in points on scores from 0 to 1, since that gate could never fail."""
        in_points = all(any(word in name for word in SCORES_OUT_OF_100) for name in metrics)
        if self.max_drop is not None and self.max_drop >= 1 and not in_points:
            raise CompressError(
                f"--max-drop is {self.max_drop:g}, but scores go from 0 to 1: "
                f"for {self.max_drop:g} points, give {self.max_drop / 100:g}"
            )

    def check_applies(self, figures: Collection[str]) -> None:
        """Refuses a gate on a figure that is not among those which the models will get."""
        for name, _ in self._limits():
            figure, needed = OUTPUT_GATES[name]
            if figure not in figures:
                raise CompressError(f"{_flag(name)} needs {needed}: leave it out")
        if self.max_drop is not None and not {"accuracy", "reference_wer"} & set(figures):
            raise CompressError(
                "--max-drop needs a classifier and its classes as labels in --text, "
                "or speech with its transcripts"
            )

    def output_failures(self, score: OutputScore, baseline: OutputScore) -> Iterator[str]:
        """The failures of a model that doesn't continue text."""
        for name, limit in self._limits():
            figure = OUTPUT_GATES[name][0]
            if figure == "rank_correlation" and score.query_rank_correlation is not None:
                figure = "query_rank_correlation"  # It is the order that users see.
            value, is_floor = getattr(score, figure), name.startswith("min")
            value = math.nan if value is None else value
            if not (value >= limit if is_floor else value <= limit):
                gate = f"{'below' if is_floor else 'above'} {_flag(name)} {limit:g}"
                yield f"{score.name} has {value:.5g} as its {figure}, {gate}"
        for figure, sign in (("accuracy", 1), ("reference_wer", -1)):
            if self.max_drop is not None and getattr(baseline, figure) is not None:
                drop = sign * (getattr(baseline, figure) - getattr(score, figure))
                if not round(drop, 12) <= self.max_drop:
                    limit = self.max_drop
                    yield f"{score.name} lost {drop:.3g} of {figure}, above --max-drop {limit:g}"

    def _limits(self) -> list[tuple[str, float]]:
        limits = {name: getattr(self, name) for name in OUTPUT_GATES}
        return [(name, limit) for name, limit in limits.items() if limit is not None]

    def failures(self, score: Score) -> Iterator[str]:
        if self and score.error:
            yield f"{score.name} could not be scored"
            return
        if self.max_kl is not None and score.kl is not None and score.kl > self.max_kl:
            yield f"{score.name} has a KL of {score.kl:.4g}, above --max-kl {self.max_kl:g}"
        agreement = score.top1_agreement
        if self.min_agreement is not None and not (agreement or 0) >= self.min_agreement:
            yield (
                f"{score.name} has a top-1 agreement of {agreement or 0:.4g}, "
                f"below --min-agreement {self.min_agreement:g}"
            )
        if self.max_drop is None:
            return
        gated = [task for task in score.tasks if task.higher_is_better]
        if not gated:
            yield f"{score.name} has no task score for --max-drop, which takes those like accuracy"
        for task in gated:
            where = f"{task.metric} on {task.task}"
            if task.difference is None:
                yield f"{score.name} has no {where} to compare"
            elif round(-task.difference, 12) > self.max_drop:
                drop = f"{-task.difference:.4g}"
                yield f"{score.name} lost {drop} of {where}, above --max-drop {self.max_drop:g}"


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
