"""Models that read a text whole: embedders and rerankers."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.errors import CompressError
from compress.models.pooling import read_steps
from compress.models.source.config import context_length
from compress.models.source.kinds import has_two_stacks
from compress.serve.tokens import TooLong, check_ids, refuse_hopeless

BATCH_TOKENS = 2048
LONGEST_IF_UNSTATED = 8192
CHARACTERS_PER_TOKEN = 32  # More than any text has, so what lies past that can be cut unread.

Encoded = dict[str, list[int]]  # One input's `input_ids`, and perhaps its `token_type_ids`.


class Encoder:
    """Runs on one thread, a batch at a time, so that requests take turns between batches.

    Attributes:
        is_reranker: Whether it scores pairs of texts. Otherwise it embeds texts.
        context: The most tokens in one input.
    """

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path
    ) -> None:
        """`folder` is where a sentence embedder has its modules.json."""
        if model.main_input_name != "input_ids":
            raise CompressError(f"{type(model).__name__} takes no text: run it with compress.load")
        self.is_reranker = type(model).__name__.endswith("ForSequenceClassification")
        if self.is_reranker and model.config.num_labels > 2:
            raise CompressError("a reranker has one or two labels: run this one with compress.load")
        positions = context_length(model.config) or LONGEST_IF_UNSTATED
        self.context: int = min(positions, tokenizer.model_max_length)
        self._model, self._tokenizer, self._steps = model, tokenizer, read_steps(folder)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="encoder")

    async def embed(
        self, texts: list[str | list[int]], truncates: bool
    ) -> tuple[list[torch.Tensor], int]:
        """The embedding of each text or list of ids, and the number of tokens that were read."""
        return await self._run(self._embed, [(text,) for text in texts], truncates)

    async def rerank(
        self, query: str, documents: list[str], truncates: bool
    ) -> tuple[list[torch.Tensor], int]:
        """Each document's relevance from 0 to 1, and the number of tokens that were read."""
        return await self._run(self._rerank, [(query, text) for text in documents], truncates)

    async def _run(
        self, compute: Callable[[list[Encoded]], list[torch.Tensor]], inputs: list, truncates: bool
    ) -> tuple[list[torch.Tensor], int]:
        loop = asyncio.get_running_loop()
        encoded = await loop.run_in_executor(
            self._thread, lambda: [self._encode(texts, truncates) for texts in inputs]
        )
        lengths = [len(each["input_ids"]) for each in encoded]
        results: dict[int, torch.Tensor] = {}
        # A decoder scores its last token, which it finds only if it knows its padding.
        for batch in _batches(lengths, may_pad=not self._is_decoder_scorer()):
            found = await loop.run_in_executor(self._thread, compute, [encoded[i] for i in batch])
            results |= dict(zip(batch, found, strict=True))
        return [results[index] for index in range(len(inputs))], sum(lengths)

    def _is_decoder_scorer(self) -> bool:
        return self.is_reranker and hasattr(self._model, "score")

    def _encode(self, texts: tuple, truncates: bool) -> Encoded:
        if isinstance(texts[0], list):
            check_ids(texts[0], self._model.config.get_text_config().vocab_size)
            encoded = {"input_ids": texts[0][: self.context] if truncates else texts[0]}
        else:
            if truncates:
                texts = tuple(text[: CHARACTERS_PER_TOKEN * self.context] for text in texts)
            else:
                refuse_hopeless(self._tokenizer, " ".join(texts), self.context)
            cut = {"truncation": True, "max_length": self.context} if truncates else {}
            encoded = dict(self._tokenizer(*texts, return_attention_mask=False, **cut))
        if not encoded["input_ids"]:
            raise CompressError("an input is empty: give some text")
        if len(encoded["input_ids"]) > self.context:
            raise TooLong(len(encoded["input_ids"]), self.context)
        return encoded

    @torch.no_grad()
    def _embed(self, batch: list[Encoded]) -> list[torch.Tensor]:
        model = self._model
        body = model.get_encoder() if has_two_stacks(model) else model.base_model
        states = body(**self._padded(batch))[0].float().cpu()
        vectors = [row[: len(each["input_ids"])] for row, each in zip(states, batch, strict=True)]
        for step in self._steps:
            vectors = [step(vector) for vector in vectors]
        return vectors

    @torch.no_grad()
    def _rerank(self, batch: list[Encoded]) -> list[torch.Tensor]:
        logits = self._model(**self._padded(batch)).logits.float().cpu()
        return list(logits[:, 0].sigmoid() if logits.shape[1] == 1 else logits.softmax(-1)[:, 1])

    def _padded(self, batch: list[Encoded]) -> dict[str, torch.Tensor]:
        def padded(rows: list[list[int]], value: int) -> torch.Tensor:
            tensors = [torch.tensor(row, device=self._model.device) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=value)

        fill = {"input_ids": self._tokenizer.pad_token_id or 0}
        inputs = {key: padded([each[key] for each in batch], fill.get(key, 0)) for key in batch[0]}
        masks = [[1] * len(each["input_ids"]) for each in batch]
        return inputs | {"attention_mask": padded(masks, 0)}


def _batches(lengths: list[int], may_pad: bool) -> Iterator[list[int]]:
    """The indices of inputs of about the same length."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while order:
        count = max(1, BATCH_TOKENS // lengths[order[0]]) if may_pad else 1
        yield order[:count]
        order = order[count:]
