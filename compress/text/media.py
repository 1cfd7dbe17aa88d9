"""Images and recordings, from a folder, a list or a dataset."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from compress.errors import CompressError, first_line
from compress.models.source.kinds import AUDIO, IMAGES
from compress.text.documents import SourceNames, describe, rows_of
from compress.text.files import read_rows
from compress.text.rows import column_names, fields_of

SUFFIXES = {
    IMAGES: (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    AUDIO: (".wav", ".flac", ".ogg", ".mp3"),
}
COLUMNS = {IMAGES: ("image", "img"), AUDIO: ("audio",)}
TRANSCRIPTS = ("transcript", "transcription", "text", "sentence", "caption")
TABLES = ("metadata.csv", "metadata.jsonl")  # Beside the files, as in the folders of `datasets`.


@dataclass(frozen=True)
class Medium:
    """An image or a recording that is not yet decoded, and what its source says of it."""

    item: Any
    name: str
    label: Any = None
    transcript: str | None = None


def media_rows(source: Any, kind: str, split: str, column: str | None = None) -> Iterator[Medium]:
    """Yields each item of a folder, a list or a dataset."""
    if isinstance(source, SourceNames):
        for name in source:
            yield from media_rows(name, kind, split, column)
        return
    columns = column_names(column) or COLUMNS[kind]
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir():
        yield from _in_folder(path, kind)
        return
    if path and path.is_file() and path.suffix.lower() != ".parquet":
        raise CompressError(
            f"the model takes {kind}: give a folder of them, not {describe(source)}"
        )
    for number, row in enumerate(rows_of(source, split), 1):
        item, fields = row, {}
        if isinstance(row, Mapping) and not {"array", "bytes"} & set(row):
            fields = {str(key).strip().lower(): value for key, value in row.items()}
            if not (found := [name for name in columns if name in fields]):
                raise CompressError(
                    f"{describe(source)} has no `{columns[0]}` column: "
                    "name one with --calib-column or --text-column"
                )
            item = fields[found[0]]
        name = Path(item).name if isinstance(item, str | os.PathLike) else f"Row {number}"
        yield Medium(item, name, fields.get("label"), _transcript(fields))


def _in_folder(folder: Path, kind: str) -> Iterator[Medium]:
    """A file's label is its folder's name, and its transcript a .txt file, unless a table says."""
    paths = sorted(folder.rglob("[!.]*"))
    described = {
        table.parent / str(fields.get("file_name")).strip().replace("\\", "/"): fields
        for table in paths
        if table.name.lower() in TABLES
        for fields in map(fields_of, read_rows(table, ["file_name"]))
    }
    texts = {path.with_suffix(""): path for path in paths if path.suffix.lower() == ".txt"}
    for file in (path for path in paths if path.suffix.lower() in SUFFIXES[kind]):
        fields = described.get(file, {})
        label = fields.get("label", None if file.parent == folder else file.parent.name)
        transcript = _transcript(fields)
        if transcript is None and (text := texts.get(file.with_suffix(""))):
            transcript = "".join(read_rows(text))
        yield Medium(file, file.name, label, transcript)


def _transcript(fields: Mapping[str, Any]) -> str | None:
    texts = (fields.get(name) for name in TRANSCRIPTS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), None)


def read_media(item: Any, kind: str, rate: int) -> Any:
    """An RGB image, or one channel of sound at `rate` samples a second."""
    if isinstance(item, Mapping) and "array" not in item:  # As datasets stores a file.
        item = BytesIO(item["bytes"]) if item.get("bytes") else item.get("path")
    try:
        return _image(item) if kind == IMAGES else _sound(item, rate)
    except ImportError as error:
        raise CompressError(f"{kind} need more: pip install 'compress-toolkit[media]'") from error
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        name = os.fspath(item)[:200] if isinstance(item, str | os.PathLike) else "an item"
        raise CompressError(
            f"{name} cannot be read as {kind} ({first_line(error)[:200]}): remove it"
        ) from error


def _image(item: Any) -> Any:
    from PIL import Image, ImageOps

    if isinstance(item, str | os.PathLike | BytesIO):
        with Image.open(item) as file:
            return ImageOps.exif_transpose(file).convert("RGB")
    return (item if isinstance(item, Image.Image) else Image.fromarray(np.asarray(item))).convert(
        "RGB"
    )


def _sound(item: Any, rate: int) -> np.ndarray:
    from scipy.signal import resample_poly

    if isinstance(item, str | os.PathLike | BytesIO):
        import soundfile

        samples, source_rate = soundfile.read(item, dtype="float32")
    elif isinstance(item, Mapping) or hasattr(item, "get_all_samples"):
        samples, source_rate = item["array"], item["sampling_rate"]
    else:
        samples, source_rate = item, rate
    samples = np.asarray(samples, np.float32)
    mono = samples.mean(int(np.argmin(samples.shape))) if samples.ndim == 2 else samples
    return np.asarray(resample_poly(mono, rate, source_rate), np.float32)
