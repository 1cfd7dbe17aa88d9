"""Inputs for encoders, encoder-decoders, and models of images or speech. Nothing is padded."""

import math
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from compress.errors import CompressError, first_line
from compress.formats import Tensors
from compress.models.heads import MASKED, fills_masks
from compress.models.source import hub
from compress.models.source.config import context_length
from compress.models.source.kinds import AUDIO, TEXT, input_kind, known_input_kind
from compress.text.documents import TextSource, describe, documents
from compress.text.media import Medium, media_rows, read_media
from compress.text.pairs import Pair, paired, pairs_in
from compress.text.rows import Document, column_names, fields_of
from compress.text.samples import POOL

LONGEST_RECORDING = 30  # Seconds.
MOST_WRITTEN_FOR = 256  # Inputs, as writing is slow.


@dataclass(frozen=True)
class Example:
    """One input of a model.

    Attributes:
        inputs: Its tensors, without a batch axis.
        text: What a report shows for it.
        label: Its class, as the source writes it.
        query: The first text, if it is a pair.
        transcript: The words that the source gives for a recording or an image.
        is_cut: Whether it is only the start of a recording.
    """

    inputs: Tensors
    text: str
    label: Any = None
    query: str | None = None
    transcript: str | None = None
    is_cut: bool = False


def preprocessor(model: PreTrainedModel, location: hub.Location | None, tokenizer: Any) -> Any:
    """The tokenizer, image processor or feature extractor that prepares the model's inputs.

    For a model in memory, `tokenizer` may be its whole processor.
    """
    if (kind := known_input_kind(model)) == TEXT:
        if tokenizer is None:
            raise CompressError(f"{location} has no tokenizer: copy the original's files into it")
        return tokenizer
    if location is None:
        part = "feature_extractor" if kind == AUDIO else "image_processor"
        return getattr(tokenizer, part, tokenizer)
    try:
        auto = (
            transformers.AutoFeatureExtractor if kind == AUDIO else transformers.AutoImageProcessor
        )
        return auto.from_pretrained(location.folder)
    except (ImportError, OSError, ValueError) as error:
        raise CompressError(
            f"the preprocessor in {location} cannot be loaded ({first_line(error)}): restore it"
        ) from error


def calibration_inputs(
    source: TextSource,
    model: PreTrainedModel,
    reader: Any,
    samples: int,
    seq_len: int,
    seed: int,
    *,
    column: str | None = None,
) -> list[Example]:
    """Draws `samples` images or recordings, or texts with `samples` × `seq_len` tokens in all."""
    draw = random.Random(seed)
    if (kind := input_kind(model)) != TEXT:
        items = list(islice(media_rows(source, kind, "train", column), POOL * samples))
        drawn = draw.sample(items, min(samples, len(items)))
        return _some([_medium(item, model, reader) for item in drawn], source, kind)
    files = documents(source, reader, column=column).rows_by_file()
    texts: list[Example] = []
    pool = POOL * samples * seq_len
    for index, file in enumerate(files):  # Each gets an equal part of what is left.
        if pool <= 0:
            break
        parts = _text_examples(file, model, reader, seq_len, column)
        taken = _up_to(math.ceil(pool / (len(files) - index)), parts)
        pool -= sum(map(_length, taken))
        texts += taken
    draw.shuffle(texts)
    chosen = _some(_up_to(samples * seq_len, iter(texts)), source, kind)
    return chosen[: max(samples, MOST_WRITTEN_FOR)] if model.can_generate() else chosen


def scoring_examples(
    source: TextSource,
    model: PreTrainedModel,
    reader: Any,
    count: int,
    seq_len: int,
    *,
    column: str | None = None,
) -> list[Example]:
    """The source's first `count` inputs, with their labels."""
    if (kind := input_kind(model)) == TEXT:
        files = documents(source, reader, "test", column=column).rows_by_file()
        found = _text_examples(chain.from_iterable(files), model, reader, seq_len, column)
    else:
        rows = media_rows(source, kind, "test", column)
        found = (_medium(item, model, reader) for item in rows)
    return _some(list(islice(found, count)), source, kind)


def _text_examples(
    rows: Iterable[tuple[Document, Any]],
    model: PreTrainedModel,
    tokenizer: Any,
    seq_len: int,
    column: str | None,
) -> Iterator[Example]:
    """Of a long text with a label, and of a long pair, only the first part is an example."""
    longest = min(seq_len, tokenizer.model_max_length, context_length(model.config) or seq_len)
    has_head = type(model).__name__.endswith(("ForSequenceClassification", "ForQuestionAnswering"))
    takes_pairs = has_head and _takes_pairs(model, tokenizer)
    for document, row in rows:
        fields = fields_of(row) if isinstance(row, Mapping) else {}
        label = fields.get("label", fields.get("labels"))
        pairs = _pairs_of(row, fields, column, takes_pairs)
        if has_head and pairs:
            yield from (_pair_example(pair, label, tokenizer, longest) for pair in pairs)
            continue
        # An embedder takes the texts of a pair one at a time.
        texts: list[Document] = list(dict.fromkeys(chain(*pairs)))
        for text in texts or [document]:
            parts = _tokenized(text, tokenizer, longest)
            for ids in parts if label is None else parts[:1]:
                is_whole = isinstance(text, str) and len(parts) == 1
                shown = text if is_whole else tokenizer.decode(ids, skip_special_tokens=True)
                tokens = torch.tensor(ids)
                if fills_masks(model) and tokenizer.mask_token_id is not None:
                    tokens[MASKED] = tokenizer.mask_token_id
                    shown = tokenizer.decode(tokens)
                yield Example({"input_ids": tokens}, str(shown), label)


def _takes_pairs(model: PreTrainedModel, tokenizer: Any) -> bool:
    """Whether it is a reranker, or a model of entailment or of extractive answers."""
    if type(model).__name__.endswith("ForQuestionAnswering"):
        return True
    classes = [str(name).lower() for name in model.config.id2label.values()]
    is_reranker = len(classes) == 1 and not tokenizer.chat_template  # Or it is a reward model.
    return is_reranker or any("entail" in name for name in classes)


def _pairs_of(row: Any, fields: Mapping[str, Any], column: str | None, takes: bool) -> list[Pair]:
    if isinstance(row, list | tuple):
        return paired(row) if takes else []
    if names := column_names(column):
        return paired([fields.get(name) for name in names]) if takes else []
    return pairs_in(fields, takes)


def _pair_example(pair: Pair, label: Any, tokenizer: Any, longest: int) -> Example:
    encoded = tokenizer(*pair, truncation=True, max_length=longest, return_attention_mask=False)
    inputs = {name: torch.tensor(values) for name, values in encoded.items()}
    return Example(inputs, " | ".join(pair), label, query=pair[0])


def _tokenized(document: Document, tokenizer: Any, longest: int) -> list[list[int]]:
    """Cuts a text into parts that the model can take, each with the special tokens."""
    if not isinstance(document, str):
        return [document[:longest]]
    options = {"truncation": True, "max_length": longest, "return_overflowing_tokens": True}
    parts: list[list[int]] = tokenizer(document.strip(), **options).input_ids
    return parts


def _medium(medium: Medium, model: PreTrainedModel, reader: Any) -> Example:
    kind, rate = input_kind(model), getattr(reader, "sampling_rate", 0)
    content = read_media(medium.item, kind, rate)
    if kind == AUDIO:
        made = reader(content[: LONGEST_RECORDING * rate], sampling_rate=rate, return_tensors="pt")
    else:
        made = reader(content, return_tensors="pt")
    return Example(
        {model.main_input_name: made[model.main_input_name][0].float()},
        medium.name,
        medium.label,
        transcript=medium.transcript,
        is_cut=kind == AUDIO and len(content) > LONGEST_RECORDING * rate,
    )


def _length(text: Example) -> int:
    return len(text.inputs["input_ids"])


def _up_to(tokens: int, texts: Iterator[Example]) -> list[Example]:
    taken = []
    while tokens > 0 and (text := next(texts, None)):
        taken.append(text)
        tokens -= _length(text)
    return taken


def _some(found: list[Any], source: TextSource, kind: str) -> list[Any]:
    if not found:
        raise CompressError(f"{describe(source)} has no {kind}: give a source that has some")
    return found
