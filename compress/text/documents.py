"""Any source of text, as documents: strings, or token ids that the caller made."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from compress.errors import CompressError, first_line
from compress.text.files import read_rows

# A file, a Hub dataset as NAME[:CONFIG[:SPLIT]], or rows.
TextSource = str | os.PathLike[str] | Iterable[Any]
Document = str | list[int]


def describe(source: TextSource) -> str:
    """A name for reports, without the folder."""
    if isinstance(source, str | os.PathLike):
        return Path(source).name if Path(source).expanduser().exists() else os.fspath(source)
    return "Python objects"


def documents(
    source: TextSource, tokenizer: PreTrainedTokenizerBase, split: str = "train"
) -> Iterator[Document]:
    """The rows that hold anything. `split` is the one preferred of a Hub dataset."""
    found = False
    for number, row in enumerate(rows_of(source, split), 1):
        if document := document_of(row, number, source, tokenizer):
            found = True
            yield document
    if not found:
        raise CompressError(f"there is no text in {describe(source)}: give a source that has some")


def document_of(
    row: Any, number: int, source: TextSource, tokenizer: PreTrainedTokenizerBase
) -> Document | None:
    try:
        document = _document(row, tokenizer)
    except ValueError as error:
        raise CompressError(f"row {number} of {describe(source)}: {error}") from error
    return None if isinstance(document, str) and not document.strip() else document


def rows_of(source: Any, split: str) -> Iterable[Any]:
    if isinstance(source, Mapping):
        if split in source:  # A DatasetDict.
            return source[split]
        source = [dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)]
    if not isinstance(source, str | os.PathLike):
        if hasattr(source, "iloc") and source.ndim == 2:  # A DataFrame.
            return source.to_dict("records")
        if not isinstance(source, Iterable):
            raise CompressError(f"a {type(source).__name__} is no text: give a list of strings")
        return source
    path = Path(source).expanduser()
    if os.path.isdir(path):  # noqa: PTH112  (unlike Path's, these take a text too long for a name)
        raise CompressError(f"{path} is a folder: give a text, JSON Lines, CSV or Parquet file")
    if os.path.exists(path):  # noqa: PTH110
        return read_rows(path)
    is_file_name = path.suffix.lower() in (
        ".txt",
        ".md",
        ".json",
        ".jsonl",
        ".csv",
        ".tsv",
        ".parquet",
    )
    if is_file_name or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]*){0,2}", os.fspath(source)):
        raise CompressError(f"the file {os.fspath(source)[:200]} does not exist: check the path")
    return _hub_rows(os.fspath(source), split)


def _hub_rows(source: str, preferred: str) -> Iterator[Any]:
    import datasets

    name, config, split = (*source.split(":"), "", "")[:3]
    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        yield from splits[split or (preferred if preferred in splits else next(iter(splits)))]
    except Exception as error:  # Any layer from the socket up can refuse.
        raise CompressError(
            f"{source} is not a file, and could not be read as a Hub dataset "
            f"({first_line(error)}): check the name and the network, or give a local file"
        ) from error


def _document(row: Any, tokenizer: PreTrainedTokenizerBase) -> Document | None:
    if row is None or isinstance(row, str):
        return row
    if isinstance(row, list) and all(isinstance(turn, Mapping) for turn in row):
        return _chat(row, tokenizer) if row else None
    if not isinstance(row, Mapping):
        raise ValueError("it is neither a string nor has `text` or `messages`")
    fields = {str(key).strip().lower(): value for key, value in row.items()}
    if messages := fields.get("messages"):
        return _chat(json.loads(messages) if isinstance(messages, str) else messages, tokenizer)
    if "sentence" in fields:  # As in GLUE.
        fields.setdefault("text", fields["sentence"])
    if "text" in fields:
        if not isinstance(fields["text"], str | None):
            raise ValueError("its `text` is not a string")
        return fields["text"]
    if "input_ids" in fields:
        ids = fields["input_ids"]
        mask = fields.get("attention_mask", [1] * len(ids))
        return [int(token) for token, kept in zip(ids, mask, strict=True) if kept]
    if fields and "messages" not in fields:
        raise ValueError(f"it has no `text` or `messages`, only {', '.join(fields)}: rename one")
    return None


def _chat(messages: Any, tokenizer: PreTrainedTokenizerBase) -> str:
    if not tokenizer.chat_template:
        raise ValueError("it has `messages`, but the model has no chat template: give `text` rows")
    if not isinstance(messages, list) or not all(isinstance(turn, Mapping) for turn in messages):
        raise ValueError("its `messages` are not a list of objects")
    turns = [{str(key).strip().lower(): value for key, value in turn.items()} for turn in messages]
    if not all("role" in turn and ("content" in turn or "tool_calls" in turn) for turn in turns):
        raise ValueError("each of its `messages` needs a `role` and a `content`")
    try:
        turns = [turn | {"role": turn["role"].strip().lower()} for turn in turns]
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    except (TemplateError, TypeError, AttributeError) as error:
        raise ValueError(f"the chat template refuses it ({first_line(error)})") from error
