"""Images with their texts, as a vision-language model's calibration samples."""

import os
import random
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from compress.errors import CompressError, first_line
from compress.formats import Tensors
from compress.models.source.kinds import IMAGES
from compress.text.documents import SourceNames, TextSource, describe
from compress.text.media import COLUMNS, SUFFIXES, TABLES, Medium, media_rows, read_media
from compress.text.rows import column_names, fields_of
from compress.text.samples import POOL

QUESTION = "Describe this image."


def has_images(source: Any, column: str | None) -> bool:
    """Whether a source is of images. A folder of documents with a logo among them is not."""
    if isinstance(source, SourceNames):
        return all(has_images(name, column) for name in source)
    if names := column_names(column):
        return names[0] in COLUMNS[IMAGES]
    if isinstance(source, str | os.PathLike):
        files = [path for path in Path(source).expanduser().rglob("[!.]*") if path.is_file()]
        stems = {path.with_suffix("") for path in files if path.suffix.lower() in SUFFIXES[IMAGES]}
        is_described = any(path.name.lower() in TABLES for path in files)
        return bool(stems) and (
            is_described or all(path.with_suffix("") in stems for path in files)
        )
    is_rows = isinstance(source, Sequence) or hasattr(source, "num_rows")
    first = source[0] if is_rows and not isinstance(source, Mapping) and len(source) else None
    return isinstance(first, Mapping) and not fields_of(first).keys().isdisjoint(COLUMNS[IMAGES])


def pictured_samples(
    source: TextSource, processor: Any, count: int, seq_len: int, seed: int, column: str | None
) -> list[Tensors]:
    """Each is an image, a question about it, and up to `seq_len` tokens of its text as the reply.

    Only `input_ids` lacks a batch axis. All else is as the processor gives it.
    """
    items = list(islice(media_rows(source, IMAGES, "train", column), POOL * count))
    if not items:
        raise CompressError(f"{describe(source)} has no images: give a source that has some")
    drawn = random.Random(seed).sample(items, min(count, len(items)))
    return [_sample(item, processor, seq_len) for item in drawn]


def _sample(medium: Medium, processor: Any, seq_len: int) -> Tensors:
    image, tokenizer = read_media(medium.item, IMAGES, 0), processor.tokenizer
    ids = tokenizer(medium.transcript or "", add_special_tokens=False).input_ids
    reply = tokenizer.decode(ids[:seq_len], skip_special_tokens=True)
    prompt = getattr(processor, "image_token", "")
    if has_template := bool(processor.chat_template):
        asking = [
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
        ]
        prompt = processor.apply_chat_template(asking, tokenize=False, add_generation_prompt=True)
    try:
        options = {"add_special_tokens": not has_template, "return_tensors": "pt"}
        inputs = dict(processor(text=[prompt + reply], images=[[image]], **options))
    except (IndexError, StopIteration, ValueError) as error:
        raise CompressError(f"of {medium.name}, the processor says: {first_line(error)}") from error
    inputs.pop("attention_mask", None)
    return inputs | {"input_ids": inputs["input_ids"][0]}
