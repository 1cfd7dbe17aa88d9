"""Scoring a model that doesn't continue text, by its outputs on its own kind of input."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.checkpoint.loading import set_modes
from compress.display import progress
from compress.errors import CompressError
from compress.eval import output_metrics as metrics
from compress.eval.answers import Examiner, Response
from compress.eval.gates import Gates
from compress.eval.labels import class_numbers
from compress.eval.output_report import OutputEvaluation, OutputScore
from compress.eval.subjects import Subject
from compress.models.heads import Head, Kind
from compress.models.source.kinds import input_kind
from compress.text.documents import TextSource, describe
from compress.text.inputs import LONGEST_RECORDING, Example, preprocessor, scoring_examples
from compress.util.extras import require

EXAMPLES = 1000
SEQ_LEN = 512
SHOWN = 3
SHOWN_CHARACTERS = 200
FP32_BYTES = 3  # A file with more than this for each parameter holds 32-bit floats.


@torch.no_grad()
def compare_outputs(
    origin: Subject,
    subjects: Sequence[Subject],
    tokenizer: Any,
    source: TextSource | None,
    column: str | None,
    count: int | None,
    seq_len: int | None,
    gates: Gates,
    device: torch.device,
    prune_tokens: float | None = None,
    integer_only: bool = False,
) -> OutputEvaluation:
    """Runs the original and each subject on up to `count` examples of `source`."""
    original = origin.load(torch.float32, device)
    if source is None:
        raise CompressError(f"{origin.name} is scored on {input_kind(original)}: give --text some")
    reader = preprocessor(original, origin.location, tokenizer)
    examples = scoring_examples(
        source, original, reader, count or EXAMPLES, seq_len or SEQ_LEN, column=column
    )
    head = Head(original, origin.location.folder if origin.location else None)
    exam = _Exam(original, Examiner(original, head, tokenizer), examples)
    gates.check_applies(exam.figures)

    def load(subject: Subject) -> PreTrainedModel:
        model = subject.load(torch.float32, device)
        set_modes(model, prune_tokens, integer_only)
        return model

    scores = [exam.score(subject, load(subject)) for subject in subjects]
    if prune_tokens is not None:
        exam.notes.append(f"The models prune {prune_tokens:.0%} of their tokens.")
    if integer_only:
        exam.notes.append("The models compute in integers only.")
    baseline = exam.baseline(origin)
    return OutputEvaluation(
        baseline=baseline,
        models=scores,
        source=describe(source),
        examples=len(examples),
        baseline_is_fp32=origin.weight_bytes > FP32_BYTES * original.num_parameters(),
        shown=[_short(examples[index].text) for index in exam.shown],
        notes=exam.notes,
        failed_gates=[text for each in scores for text in gates.output_failures(each, baseline)],
    )


class _Tally:
    """What one model has answered so far."""

    def __init__(self) -> None:
        self.means: dict[str, list[torch.Tensor]] = defaultdict(list)  # Values to average.
        self.vectors: list[torch.Tensor] = []  # Each example's scores or embedding.
        self.words: dict[int, str] = {}  # By example.


class _Exam:
    """The examples, and the original's answers. Its logits are too large to keep, so it reruns.

    Attributes:
        shown: The indices of the examples whose answers go into the report.
        notes: What the figures leave out.
    """

    def __init__(
        self, original: PreTrainedModel, examiner: Examiner, examples: list[Example]
    ) -> None:
        if examiner.transcribes:
            require("jiwer", "media", "the word error rate")
        self._original = original
        self._examiner = examiner
        self._examples = examples
        self._first = examiner.respond(original, examples[0].inputs)
        self._kind = self._first.predictions.kind
        self._written: dict[int, torch.Tensor | None] = {}
        self._expected = _Tally()
        self.shown = sorted({len(examples) * part // SHOWN for part in range(SHOWN)})
        self.notes: list[str] = []
        self._classes = self._read_classes()
        self._transcripts = self._read_transcripts()

    @property
    def figures(self) -> set[str]:
        """The names of the figures that models of this kind get, on these examples."""
        is_ranked = self._kind is Kind.SCORES and len(self._examples) > 1
        has_neighbours = len(self._examples) > metrics.FEWEST_EMBEDDINGS
        has = {
            "kl": self._first.predictions.is_probabilities,
            "top1_agreement": self._first.predictions.is_probabilities,
            "accuracy": any(label is not None for label in self._classes),
            "pooled_cosine": self._kind is Kind.EMBEDDING,
            "top10_overlap": self._kind is Kind.EMBEDDING and has_neighbours,
            "rank_correlation": is_ranked,
            "wer": self._examiner.transcribes,
            "reference_wer": bool(self._transcripts),
        }
        return {name for name, is_there in has.items() if is_there}

    def score(self, subject: Subject, model: PreTrainedModel) -> OutputScore:
        tally = _Tally()
        with progress("Scoring", len(self._examples)) as advance:
            for index, example in enumerate(self._examples):
                expected = self._expectation(index)
                found = self._examiner.respond(
                    model, example.inputs, self._written[index], self._needs_words(index)
                )
                self._add(tally, index, found, expected)
                advance(1)
        return self._summary(subject, tally, self._expected)

    def baseline(self, origin: Subject) -> OutputScore:
        """The original's own score, once another model has been scored."""
        return self._summary(origin, self._expected, self._expected)

    def _expectation(self, index: int) -> Response:
        respond, inputs = self._examiner.respond, self._examples[index].inputs
        if index in self._written:
            return respond(self._original, inputs, self._written[index], writes=False)
        expected = respond(self._original, inputs) if index else self._first
        self._written[index] = expected.written
        self._add(self._expected, index, expected, expected)
        return expected

    def _needs_words(self, index: int) -> bool:
        return self._kind is not Kind.EMBEDDING and (
            self._examiner.transcribes or index in self.shown
        )

    def _add(self, tally: _Tally, index: int, found: Response, expected: Response) -> None:
        ours, theirs = found.predictions, expected.predictions
        if ours.kind is not theirs.kind or ours.values.shape != theirs.values.shape:
            raise CompressError("a model has another head than the original: check --baseline")
        if self._needs_words(index):
            tally.words[index] = self._examiner.in_words(found, self._examples[index].inputs)
        if not ours.is_probabilities:
            tally.vectors.append(ours.values.flatten())
        if found.states is not None and expected.states is not None:
            tally.means["cosine"].append(torch.cosine_similarity(found.states, expected.states, -1))
            tally.means["pooled_cosine"].append(1 - ours.loss_from(theirs))
        if ours.is_probabilities:
            agrees = ours.values.argmax(-1) == theirs.values.argmax(-1)
            tally.means["kl"].append(ours.loss_from(theirs))
            tally.means["top1_agreement"].append(agrees)
            if self._first.written is not None:
                tally.means["same_output"].append(agrees.all())
            if (label := self._classes[index]) is not None:
                tally.means["accuracy"].append(ours.values.argmax() == label)

    def _summary(self, subject: Subject, tally: _Tally, expected: _Tally) -> OutputScore:
        figures: dict[str, Any] = {
            name: float(torch.cat([each.flatten().double() for each in values]).mean())
            for name, values in tally.means.items()
        }
        words = tally.words
        if self._kind is Kind.SCORES:
            queries = [example.query for example in self._examples]
            figures |= metrics.agreement_of_scores(tally.vectors, expected.vectors, queries)
        elif self._kind is Kind.EMBEDDING:
            ours = torch.stack(tally.vectors)
            figures["top10_overlap"] = metrics.top_ten_overlap(ours, torch.stack(expected.vectors))
            words = self._nearest(ours)
        if self._examiner.transcribes:
            figures |= self._error_rates(words, expected.words)
        answers = [_short(words.get(index, "")) for index in self.shown]
        return OutputScore(subject.name, subject.weight_bytes, answers=answers, **figures)

    def _nearest(self, embeddings: torch.Tensor) -> dict[int, str]:
        if len(embeddings) < 2:
            return {}
        nearest = metrics.neighbours(embeddings, 1)[:, 0]
        return {index: f"Nearest: {self._examples[nearest[index]].text}" for index in self.shown}

    def _error_rates(self, found: dict[int, str], expected: dict[int, str]) -> dict[str, float]:
        wer, cer = metrics.error_rates(list(found.values()), list(expected.values()))
        rates = {"wer": wer, "cer": cer}
        if given := self._transcripts:
            ours = [found[index] for index in given]
            rates["reference_wer"], _ = metrics.error_rates(ours, list(given.values()))
        return rates

    def _read_classes(self) -> Sequence[int | None]:
        """The examples' class numbers, with a note on any that the accuracy leaves out."""
        given = [example.label for example in self._examples]
        is_classifier = self._kind is Kind.CHOICE and self._first.predictions.values.shape[1] == 1
        is_classifier &= self._first.written is None and not self._examiner.masks
        if not is_classifier or all(label in (None, "") for label in given):
            return [None] * len(given)
        id2label = self._original.config.id2label
        labels = class_numbers(given, id2label)
        if all(label is None for label in labels):
            names = ", ".join(list(id2label.values())[:10])
            self.notes.append(
                f"There is no accuracy, as no label is a class of the model ({names})."
            )
        elif missing := labels.count(None):
            self.notes.append(f"The accuracy leaves out the {missing:,} examples without a label.")
        return labels

    def _read_transcripts(self) -> dict[int, str]:
        """The given transcripts by example, with a note on any examples that lack one."""
        if not self._examiner.transcribes:
            return {}
        given = {
            index: example.transcript
            for index, example in enumerate(self._examples)
            if example.transcript and not example.is_cut
        }
        if cut := sum(example.is_cut for example in self._examples):
            self.notes.append(f"Of {cut:,} recordings, only the first {LONGEST_RECORDING} s count.")
        if given and (missing := len(self._examples) - len(given)):
            self.notes.append(f"{missing:,} examples have no given transcript that fits them.")
        return given


def _short(text: str) -> str:
    words = " ".join(text.split())
    return words if len(words) <= SHOWN_CHARACTERS else f"{words[: SHOWN_CHARACTERS - 1]}…"
