"""Scoring one model after another beside the original, with only one in memory at a time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from compress.checkpoint.caches import ORDINARY, generate_with, make_cache
from compress.display import log
from compress.errors import CompressError, first_line
from compress.eval.accuracy import measure_accuracy
from compress.eval.decoding import Decoding
from compress.eval.dense import FastMatmuls, is_streamed, load_to_fit
from compress.eval.generations import choose_prompts, compare_generations, continue_greedily
from compress.eval.original import Original
from compress.eval.paired import Answers, paired
from compress.eval.records import Score
from compress.eval.subjects import Subject
from compress.eval.tasks import STREAMED_BATCH, Tasks
from compress.util.store import Cache, digest

NOISE_FLOOR_TOKENS = 1 << 14


@contextmanager
def keeping_failure(score: Score) -> Iterator[None]:
    """Records any failure in the score, so that the other models keep their results."""
    try:
        yield
    except Exception as error:
        log.debug("%s failed.", score.name, exc_info=True)
        ours = isinstance(error, CompressError)
        score.error = str(error) if ours else f"{type(error).__name__}: {first_line(error)}"


class Scorer:
    """Scores models against one original, whose figures it first computes or finds in the cache."""

    def __init__(
        self,
        original: Original,
        tokenizer: PreTrainedTokenizerBase,
        windows: torch.Tensor,
        tasks: Tasks | None,
        last: int | None = None,
    ) -> None:
        """`last` is how many predictions of a window are scored, if not all."""
        self._last = last
        self._original = original
        self._tokenizer = tokenizer
        self._windows = windows
        self._tasks = tasks
        self._prompts = prompts = choose_prompts(windows)
        self.digest = digest(windows.numpy().tobytes())
        self.floor_windows = windows[: max(1, NOISE_FLOOR_TOKENS // windows.shape[1])]
        origin, remember = original.subject, original.cache.remember

        self._answers: dict[tuple[str, str], Answers] = {}
        try:  # First, because a mistake in a task can show as late as this.
            self._answers = self._run_tasks(origin, original.cache)
        except CompressError:
            raise
        except Exception as error:
            raise CompressError(
                f"lm-eval failed on {origin.name} ({type(error).__name__}: {first_line(error)}): "
                "check the tasks"
            ) from error
        with FastMatmuls():
            original.run(windows)
            self._continuations = remember(
                ("greedy", prompts.tolist()), lambda: continue_greedily(original.model, prompts)
            )
            original.release()
            measure = partial(measure_accuracy, original, None, windows, origin.name, last)
            self._original_figures = remember(
                ("original", windows.shape, self.digest, last), measure
            )
        self.baseline = Score(
            name=origin.name,
            kind=origin.kind,
            weight_bytes=origin.weight_bytes,
            tasks=[answers.score for answers in self._answers.values()],
            **self._original_figures,
        )

    def noise_floor(self) -> Score:
        """Scores the original in BF16 against itself in FP32."""
        original, windows = self._original, self.floor_windows

        def measure() -> object:
            model = load_to_fit(original.subject, torch.bfloat16, original.device)
            with FastMatmuls():
                return measure_accuracy(
                    original, model, windows, "the original in BF16", self._last
                )

        score = Score(name="noise floor")
        with keeping_failure(score):
            key = "floor", windows.tolist(), self._last
            vars(score).update(original.cache.remember(key, measure))
        if len(windows) < len(self._windows):  # It would not compare with the others.
            score.perplexity = score.perplexity_stderr = None
        return score

    def fill(self, score: Score, subject: Subject, kv: str | None = None) -> None:
        """Puts the subject's figures into `score`. With `kv`, it decodes through that cache."""
        original = self._original
        if kv is None and subject.is_same(original.subject):
            vars(score).update(self._original_figures)
            answers = self._answers
        else:
            gc.collect()
            with FastMatmuls():
                found = self._run_model(score, subject, kv)
            score.generations = compare_generations(
                self._prompts, self._continuations, found, self._tokenizer
            )
            answers = self._run_tasks(subject)
        score.tasks = [paired(each, self._answers.get(key)) for key, each in answers.items()]

    def _run_model(self, score: Score, subject: Subject, kv: str | None) -> Any:
        """Fills in the accuracy, and gives the greedy continuations."""
        original, windows = self._original, self._windows
        model = load_to_fit(subject, torch.float32, original.device)
        decoding = None
        if kv is not None:
            new_cache = make_cache(model, kv, tokenizer=self._tokenizer).factory.new_cache
            decoding = Decoding(model, new_cache)
        scored = decoding or model
        vars(score).update(measure_accuracy(original, scored, windows, score.name, self._last))
        if decoding is not None:
            log.info("Testing retrieval.")
            score.kv = decoding.score(windows, self._tokenizer)
        if kv is not None or subject.stored_kv is not None:
            generate_with(model, kv or ORDINARY)
        return continue_greedily(model, self._prompts)

    def _run_tasks(
        self, subject: Subject, cache: Cache | None = None
    ) -> dict[tuple[str, str], Answers]:
        """Runs them in the stored dtype, as lm-eval's command would."""
        if self._tasks is None:
            return {}
        gc.collect()
        log.info("Running the tasks on %s.", subject.name)
        model = load_to_fit(subject, None, self._original.device)
        batch_size = STREAMED_BATCH if is_streamed(model) else 1
        # In 16 bits, another order of the sums would change some answers.
        with FastMatmuls() if model.dtype == torch.float32 else nullcontext():
            return self._tasks.run(model, self._tokenizer, batch_size, cache)
