"""Timing a model that doesn't continue text, on random inputs of its kind."""

import time
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.formats import Tensors
from compress.models.source.config import context_length
from compress.models.source.kinds import IMAGES, TEXT, has_two_stacks, input_kind, probe_inputs

FEWEST_TEXTS = 16  # Their lengths differ, so every model gets the same whole rounds of them.
SHORTEST = 1 / 8  # Of the longest text.
LEAST_SECONDS = 1.0
RECORDING_SECONDS, SAMPLING_RATE = 10, 16_000  # For a model that takes sound of any length.
RESERVED_POSITIONS = 2  # RoBERTa counts its positions from 2.
OPENING_TOKENS = 4  # Whisper's decoder starts with as many.


class RandomInputs:
    """Batches for one model. Texts have mixed lengths, and are padded as a tokenizer pads them.

    Args:
        model: An encoder-decoder generates, and any other model runs its `forward`.
        batch_size: The inputs in one batch.
        longest: The most tokens in a text. The model's context may lower it.
        new_tokens: What an encoder-decoder writes for each input.
    """

    def __init__(
        self, model: PreTrainedModel, batch_size: int, longest: int, new_tokens: int
    ) -> None:
        self._model = model
        self._batch_size = batch_size
        self._draw = torch.Generator().manual_seed(0)
        self._new_tokens = 0
        if input_kind(model) == TEXT:
            context = context_length(model.config)
            batches, self._words = self._texts(
                min(longest, context - RESERVED_POSITIONS) if context else longest
            )
        else:
            batches, self._words = self._media()
        if has_two_stacks(model) and model.can_generate():
            room = getattr(model.config, "max_target_positions", None)
            self._new_tokens = min(new_tokens, room - OPENING_TOKENS) if room else new_tokens
            self._words += f", and {self._new_tokens} new tokens"
        self._batches = [{n: t.to(model.device) for n, t in each.items()} for each in batches]

    @torch.no_grad()
    def timed(self) -> dict[str, Any]:
        """One run's figures, after a warm-up, under the names that a Throughput has."""
        self._run(self._batches[0])
        started, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < LEAST_SECONDS:
            for batch in self._batches:
                self._run(batch)
            count += len(self._batches)
        rate = count * self._batch_size / seconds
        return {"inputs": self._words, "inputs_per_second": rate, "batch_seconds": seconds / count}

    def _run(self, batch: Tensors) -> None:
        model = self._model
        if count := self._new_tokens:
            model.generate(
                **batch, min_new_tokens=count, max_new_tokens=count, do_sample=False, num_beams=1
            )
        elif has_two_stacks(model) and "input_ids" in batch:
            model(**batch, decoder_input_ids=batch["input_ids"])
        else:
            model(**batch)
        if model.device.type == "cuda":
            torch.cuda.synchronize(model.device)

    def _texts(self, longest: int) -> tuple[list[Tensors], str]:
        config = self._model.config
        count = -(-FEWEST_TEXTS // self._batch_size) * self._batch_size
        shortest = max(1, int(SHORTEST * longest))
        lengths = torch.linspace(shortest, longest, count).round().long()
        end, padding = (getattr(config, f"{name}_token_id", None) for name in ("eos", "pad"))
        batches = []
        for batch in lengths[torch.randperm(count, generator=self._draw)].split(self._batch_size):
            mask = torch.arange(int(batch.max())) < batch[:, None]
            words = config.get_text_config().vocab_size  # The lowest ids are special tokens.
            ids = torch.randint(words // 4, words // 2, mask.shape, generator=self._draw)
            if isinstance(end, int):  # The classifiers of BART and T5 look for it.
                ids[torch.arange(len(batch)), batch - 1] = end
            batches.append(
                {"input_ids": ids.where(mask, padding or 0), "attention_mask": mask.long()}
            )
        return batches, f"{shortest} to {longest} tokens"

    def _media(self) -> tuple[list[Tensors], str]:
        model, name = self._model, self._model.main_input_name
        shape = probe_inputs(model)[name].shape[1:]
        if input_kind(model) == IMAGES:
            words = f"{shape[-1]}×{shape[-2]} pixels"
        elif name == "input_features":
            words = f"{shape[-1]:,} frames"
        else:
            shape, words = torch.Size([RECORDING_SECONDS * SAMPLING_RATE]), f"{RECORDING_SECONDS} s"
        values = torch.randn(self._batch_size, *shape, generator=self._draw)
        return [{name: values.to(model.dtype)}], words
