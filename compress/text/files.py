"""Rows from local files, as people save them."""

import csv
import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from compress.errors import CompressError, first_line

COLUMNS = ("text", "messages", "sentence")
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # Lines. Above the header there may be a title.
TEXT_PIECE = 1 << 24  # Characters. A text file is read in pieces, as it may be of any size.


def read_rows(path: Path) -> Iterator[Any]:
    suffix = path.suffix.lower()
    if suffix in (".gz", ".zip", ".zst", ".bz2", ".xz", ".xlsx", ".xls", ".docx", ".pdf"):
        raise CompressError(f"{path} is a {suffix} file: give text, JSON Lines, CSV or Parquet")
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
            return
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in file.read(4096):
                raise UnicodeError
            file.seek(0)
            yield from _READERS.get(suffix, _text)(file, path)
    except UnicodeError as error:
        raise CompressError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except OSError as error:
        raise CompressError(f"cannot read {path}: {error.strerror or first_line(error)}") from error


def _text(file: TextIO, path: Path) -> Iterator[Any]:
    while piece := file.read(TEXT_PIECE):
        yield piece


def _json_lines(file: TextIO, path: Path) -> Iterator[Any]:
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                yield json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise CompressError(
                    f"line {number} of {path} is not JSON: give one object on each line"
                ) from error


def _json(file: TextIO, path: Path) -> Iterator[Any]:
    """One array of rows, or JSON Lines under this suffix."""
    try:
        content = json.load(file)
    except (json.JSONDecodeError, RecursionError):
        file.seek(0)
        yield from _json_lines(file, path)
    else:
        yield from content if isinstance(content, list) else [content]


def _csv(file: TextIO, path: Path) -> Iterator[Any]:
    csv.field_size_limit(1 << 30)
    header_line, delimiter, header = _find_header(file, path)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if len(header) == 1:  # With one column, a delimiter can only be part of the text.
                cells = (
                    [f"{delimiter} ".join(cells).rstrip(f"{delimiter} ")] if cells[1:] else cells
                )
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error("it has more cells than the header")
            if any(cell.strip() for cell in cells):
                yield dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise CompressError(
            f"line {header_line + reader.line_num} of {path} is not valid CSV ({error}): "
            "put the text in double quotes, and double those within it"
        ) from error


def _find_header(file: TextIO, path: Path) -> tuple[int, str, list[str]]:
    """Reads up to the first line that names a known column, which also shows the delimiter."""
    for number, line in enumerate(islice(file, HEADER_WITHIN), 1):
        for delimiter in sorted(DELIMITERS, key=lambda d: d != "\t" or path.suffix != ".tsv"):
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().lower() for cell in cells]
            if any(column in header for column in COLUMNS):
                return number, delimiter, header
    raise CompressError(f"{path} has no `text` or `messages` column: name one in its header row")


def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=256):
            yield from batch.to_pylist()
    except pyarrow.ArrowInvalid as error:
        raise CompressError(f"{path} is not a Parquet file ({first_line(error)})") from error


_READERS: dict[str, Callable[[TextIO, Path], Iterator[Any]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _csv,
    ".tsv": _csv,
}
