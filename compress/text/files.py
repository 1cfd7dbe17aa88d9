"""Rows from local files, folders and pipes, as people save them."""

import csv
import glob
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TextIO

import fsspec
from fsspec.utils import infer_compression

from compress.display import log, size
from compress.errors import CompressError, first_line

STDIN = Path("-")
JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")
ARROW_SUFFIXES = (".parquet", ".arrow")
ROW_SUFFIXES = (*JSON_LINES, ".json", ".csv", ".tsv", *ARROW_SUFFIXES)
TEXT_SUFFIXES = (".txt", ".md")
ARCHIVE_SUFFIXES = (".gz", ".bz2", ".xz", ".zip", ".zst")
BINARY_SUFFIXES = (".xlsx", ".xls", ".docx", ".pdf", ".tar", ".tgz")
DATASET_METADATA = ("README.md", "dataset_info.json", "dataset_infos.json")
SPLITS = {"train", "test", "validation", "valid", "val", "dev"}

ENCODING_SAMPLE = 1 << 20  # Bytes.
LARGEST_PIPE = 256_000_000  # Bytes. A pipe is held in memory.
TEXT_PIECE = 1 << 24  # Characters. A text file is read in pieces, as it may be of any size.
DELIMITERS = ",;\t|"
HEADER_WITHIN = 20  # Lines. Above the header there may be a title.
TSV_SAMPLE = 1000  # Lines.


class NotText(CompressError):
    """The file is binary, so a folder is read without it."""


def read_rows(path: Path, columns: Collection[str] = ("text",)) -> Iterator[Any]:
    """Reads a file's rows lazily. Plain text gives strings.

    Args:
        path: A file, which may be compressed, or a pipe. `-` is standard input.
        columns: The lower-case names that may hold the text. They identify a table's header.
    """
    suffix = format_suffix(path)
    if suffix in BINARY_SUFFIXES:
        raise NotText(f"{path} is a {suffix} file: give text, JSON Lines, CSV or Parquet")
    try:
        if suffix in ARROW_SUFFIXES:
            yield from _dataset_rows(path, suffix)
            return
        with _open_text(path) as file:
            if suffix in (".csv", ".tsv"):
                yield from _table_rows(file, path, columns)
            elif suffix in JSON_LINES and _start(file).split("\n")[0].strip() != "[":
                yield from _json_lines(file, path)
            elif suffix in ROW_SUFFIXES or (suffix not in TEXT_SUFFIXES and _starts_as_json(file)):
                yield from _json_rows(file, path, columns)
            else:
                yield from iter(lambda: file.read(TEXT_PIECE), "")
    except UnicodeError as error:
        raise CompressError(f"{path} is not in one encoding: save it as UTF-8") from error
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise CompressError(f"cannot read {path}: {reason}") from error


def format_suffix(path: Path) -> str:
    """The suffix that names the file's format, such as `.json` for `c4.json.gz`."""
    is_compressed = path.suffix.lower() in ARCHIVE_SUFFIXES
    return Path(path.stem if is_compressed else path.name).suffix.lower()


def files_in(folder: Path, split: str) -> list[Path]:
    """A folder's files, without hidden ones. Where all are named by split, those of `split`."""
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    data = [name for name in names if name.name not in DATASET_METADATA]
    if any(format_suffix(name) in ROW_SUFFIXES for name in data):
        names = data
    splits = {name: SPLITS.intersection(re.split(r"[\W\d_]", str(name).lower())) for name in data}
    if all(splits.values()):
        names = [name for name in data if split in splits[name]] or names
    return [folder / name for name in names]


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    from bs4 import UnicodeDammit  # Most commands read no text, and it is slow to import.

    with _open_bytes(path) as raw:
        sample = raw.read(ENCODING_SAMPLE)
        if len(sample) == ENCODING_SAMPLE:  # It must not end within a character.
            ends = (end for end in range(len(sample), 0, -4) if sample[end - 1] < 0x80)
            sample = sample[: next(ends, None)]
        decoded = UnicodeDammit(sample or b" ", user_encodings=["utf-8"])
        if "\0" in (decoded.unicode_markup or "")[:4096] or decoded.contains_replacement_characters:
            raise NotText(f"{path} is not text: give text, JSON Lines, CSV or Parquet")
        encoding = decoded.original_encoding or "utf-8"
        if encoding != "utf-8":
            log.info("Reading %s as %s.", path.name, encoding)
        # These names make Python skip the byte-order mark.
        encoding = re.sub("(?<=utf-16|utf-32)[lb]e", "", encoding.replace("utf-8", "utf-8-sig"))
        raw.seek(0)
        yield io.TextIOWrapper(raw, encoding)


def _open_bytes(path: Path) -> IO[bytes]:
    """The file's decompressed bytes, in a stream that can be rewound."""
    raw: IO[bytes] = sys.stdin.buffer if path == STDIN else path.open("rb")
    if path == STDIN or not raw.seekable():
        with nullcontext() if path == STDIN else raw:
            content = raw.read(LARGEST_PIPE + 1)
        if len(content) > LARGEST_PIPE:
            raise CompressError(
                f"{path} has more than {size(LARGEST_PIPE)}: shorten it with `head`, or give a file"
            )
        return io.BytesIO(content)
    if path.suffix.lower() not in ARCHIVE_SUFFIXES:
        return raw
    raw.close()
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            if len(archive.namelist()) != 1 or archive.namelist()[0].lower() != path.stem.lower():
                raise NotText(f"{path} is an archive: unpack it, and give the folder")
            return archive.open(archive.namelist()[0])
    if (compression := infer_compression(path.name)) is None:
        raise CompressError(f"{path} needs Zstandard: pip install backports.zstd, or unpack it")
    return fsspec.filesystem("file").open(str(path), compression=compression)


def _dataset_rows(path: Path, suffix: str) -> Iterator[Any]:
    import datasets
    import pyarrow

    # Unlike `load_dataset`, these readers send no download count over the network.
    try:
        if suffix == ".arrow":
            rows = datasets.IterableDataset.from_file(str(path))
        else:
            rows = datasets.Dataset.from_parquet(glob.escape(str(path.absolute())), streaming=True)
        yield from rows.decode(False)
    except pyarrow.ArrowInvalid as error:
        kind = suffix[1:].capitalize()
        raise CompressError(f"{path} is not a {kind} file ({first_line(error)})") from error


def _starts_as_json(file: TextIO) -> bool:
    """Whether a file whose name says nothing, such as a pipe, holds JSON rows."""
    return re.match(r'\s*(\[\s*)*\{\s*"[^"\n]*"\s*:', _start(file)) is not None


def _start(file: TextIO) -> str:
    start = file.read(4096)
    file.seek(0)
    return start


def _json_lines(file: TextIO, path: Path) -> Iterator[Any]:
    # The reader of `datasets` makes dates of strings, and refuses rows that bring a new key.
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                yield json.loads(line, strict=False)
            except (json.JSONDecodeError, RecursionError) as error:
                raise CompressError(
                    f"line {number} of {path} is not JSON: give one object on each line"
                ) from error


def _json_rows(file: TextIO, path: Path, columns: Collection[str]) -> Iterator[Any]:
    """An array of rows, an object around one such array, or JSON Lines."""
    first_lines = list(islice(filter(str.strip, iter(file.readline, "")), 2))
    file.seek(0)
    if len(first_lines) == 2 and all(line.rstrip()[-1] in '}]"' for line in first_lines):
        yield from _json_lines(file, path)
        return
    try:
        content = json.load(file, strict=False) if first_lines else []
    except (json.JSONDecodeError, RecursionError) as error:
        raise CompressError(f"{path} is not valid JSON ({first_line(error)}): mend it") from error
    if isinstance(content, dict) and not any(key.lower() in columns for key in content):
        arrays = [value for value in content.values() if isinstance(value, list)]
        content = arrays[0] if len(arrays) == 1 else content
    yield from content if isinstance(content, list) else [content]


def _table_rows(file: TextIO, path: Path, columns: Collection[str]) -> Iterator[dict[str, str]]:
    csv.field_size_limit(1 << 30)
    lines = list(islice(file, HEADER_WITHIN + TSV_SAMPLE))
    number, delimiter, header = _find_header(lines[:HEADER_WITHIN], path, columns)
    body = chain(lines[number:], file)
    # GLUE's tables have a row on each line and no quoting, so a quote there is part of the text.
    tabs = {line.count("\t") for line in lines[number:] if line.strip()}
    is_unquoted = delimiter == "\t" and len(header) > 1 and tabs == {len(header) - 1}
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(
        body, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            if is_unquoted:
                cells = [_without_quotes(cell) for cell in cells]
            if len(header) == 1 and len(cells) > 1:  # The delimiter can only be part of the text.
                cells = [f"{delimiter} ".join(cells).rstrip(f"{delimiter} ")]
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error("it has more cells than the header")
            if any(cell.strip() for cell in cells) and _names(cells) != _names(header):
                yield dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise CompressError(
            f"line {number + reader.line_num} of {path} is not valid CSV ({error}): "
            "put the text in double quotes, and double those within it"
        ) from error


def _without_quotes(cell: str) -> str:
    quoted = re.fullmatch('"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _names(cells: list[str]) -> list[str]:
    """A row as a header would be read, up to its last cell that is not empty."""
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(
    lines: list[str], path: Path, columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """The line number, delimiter and cells of the widest row that names one of `columns`."""
    candidates = []
    for delimiter in sorted(DELIMITERS, key=lambda d: d != "\t" or format_suffix(path) != ".tsv"):
        rows = [
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            for line in lines
        ]
        for index, (above, row) in enumerate(zip([[], *rows], rows, strict=False)):
            names = _names(row)
            # Under a row that is as wide, it is data that happens to spell a column's name.
            is_data = len(_names(above)) >= max(len(names), 2)
            if not is_data and any(name in columns for name in names):
                candidates.append((index + 1, delimiter, row))
    if not candidates:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise CompressError(
            f"{path} has no `{next(iter(columns))}` column in its header ({first[:80]}): "
            "name the column with --calib-column or --text-column"
        )
    return max(candidates, key=lambda found: (len(_names(found[2])), -found[0]))
