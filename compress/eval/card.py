"""Putting an evaluation into a checkpoint's model card."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from compress.checkpoint.report import CARD
from compress.display import Table
from compress.eval.output_report import OutputEvaluation, OutputScore
from compress.eval.records import Score
from compress.eval.report import Evaluation
from compress.eval.subjects import StoredSubject, Subject
from compress.text.documents import TextSource, is_hub_name
from compress.util.files import write_whole

START, END = b"<!-- compress eval: start -->", b"<!-- compress eval: end -->"


def has_card(subject: Subject) -> TypeGuard[StoredSubject]:
    """Only our own folders are written to, and not the Hub's cached copies of them."""
    if not isinstance(subject, StoredSubject) or subject.location.name or subject.location.base:
        return False
    return subject.manifest is not None


def write_card(
    report: Evaluation, score: Score, subject: StoredSubject, origin: Subject, text_name: str
) -> None:
    """Replaces an earlier evaluation, and keeps the rest of the card as it is.

    Cards get published, so they take no local path or file name, and no passage of the text.
    `text_name` is a name for the text that may be published.
    """
    generations = score.generations and score.generations.model_copy(update={"samples": []})
    published = {
        "protocol": report.protocol.model_copy(update={"text": text_name}),
        "baseline": report.baseline.model_copy(
            update={"name": _public_name(origin), "error": None}
        ),
        "noise_floor": None
        if not report.noise_floor or report.noise_floor.error
        else report.noise_floor,
        "models": [score.model_copy(update={"name": "this model", "generations": generations})],
        "warnings": [
            "this model" + warning.removeprefix(score.name).partition(": ")[0] + "."
            for warning in report.warnings
            if warning.startswith(f"{score.name} ")
        ],
        "failed_gates": [],
    }
    _write_section(subject, report.model_copy(update=published).tables())


def write_output_card(
    report: OutputEvaluation,
    score: OutputScore,
    subject: StoredSubject,
    origin: Subject,
    source: TextSource | None,
) -> None:
    """As `write_card`, for a model that doesn't continue text."""
    published = replace(
        report,
        baseline=replace(report.baseline, name=_public_name(origin)),
        models=[replace(score, name="this model")],
        source=str(source) if is_hub_name(source) else "local data",
        shown=[],
    )
    _write_section(subject, published.tables())


def _public_name(origin: Subject) -> str:
    hub_name = origin.location.name if isinstance(origin, StoredSubject) else None
    return hub_name or "a local model"


def _write_section(subject: StoredSubject, tables: Sequence[Table]) -> None:
    parts = [table.markdown() for table in tables]
    section = "\n\n".join(["", "## Evaluation", *parts, ""]).encode()
    path = subject.path / CARD
    card = path.read_bytes() if path.is_file() else b""
    before, found, rest = card.partition(START)
    after = rest.partition(END)[2] if END in rest else b"\n" + rest
    write_whole(path, (before if found else card + b"\n") + START + section + END + after)
