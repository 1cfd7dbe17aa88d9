"""The `quantization_config` of a checkpoint's config.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from compress.errors import CompressError, first_line
from compress.formats import AnyFormat, Format
from compress.models.source import hub

QUANT_METHOD = "compress"
FORMAT_VERSION = 1
# Where the manifest is in the config of a checkpoint that transformers can load without us.
PLAIN_KEY = "compressed_by"
DEEPEST_NESTING = 24


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Group(_Record):
    """Modules whose weights have the same format."""

    format: AnyFormat
    modules: list[str]


class Origin(_Record):
    """The source on the Hub. A local one is not named, because checkpoints get published."""

    name: str
    commit: str


class Manifest(_Record):
    """What a checkpoint holds. docs/checkpoints.md describes each field."""

    quant_method: Literal["compress"] = "compress"
    format_version: int = FORMAT_VERSION
    written_by: str
    model_class: str | None = None  # In transformers. None is the causal language model's.
    weights: list[Group]
    tied: dict[str, str] = {}  # A head or a twin, and the embedding whose weight it uses.
    embedding_gain: float = 1.0
    unused_tensors: list[str] = []  # Of the source, which its model class ignores.
    source: Origin | None = None
    recipe: dict[str, Any]
    # The rest describes the folder, so a loaded model drops it.
    shards: dict[str, str] = {}  # With their checksums.
    kv_calibration: str | None = None  # The checksum of that file, if there is one.
    files: list[str] = []
    checksums: dict[str, str] = {}  # Of the files other than the shards.

    @field_validator("shards", "files", "checksums")
    @classmethod
    def _inside_the_folder(cls, names: Any) -> Any:
        for name in names:
            if Path(name).anchor or ".." in Path(name).parts or not Path(name).parts:
                raise ValueError(f"{name} is outside the folder")
        return names

    @property
    def formats(self) -> dict[str, Format]:
        """The format of each packed module, by the module's name."""
        return {name: group.format for group in self.weights for name in group.modules}

    @staticmethod
    def parse(stored: Mapping[str, Any]) -> "Manifest":
        """Validates a stored manifest, and reports any fault as a `CompressError`."""
        version = stored.get("format_version")
        if version != FORMAT_VERSION:
            raise CompressError(
                f"the checkpoint has format version {version}, and this release reads "
                f"{FORMAT_VERSION}: upgrade compress-toolkit"
            )
        try:
            _refuse_deep_nesting(stored, DEEPEST_NESTING)
            return Manifest.model_validate(dict(stored))
        except (ValidationError, RecursionError) as error:
            raise CompressError(
                f"the checkpoint's quantization_config is not usable: {first_line(error)}"
            ) from error


def group_formats(formats: Mapping[str, Format]) -> list[Group]:
    modules: dict[Format, list[str]] = {}
    for name, format in formats.items():
        modules.setdefault(format, []).append(name)
    return [Group(format=format, modules=names) for format, names in modules.items()]


def find_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest, if it is a checkpoint of ours."""
    if (folder / hub.ADAPTER_CONFIG).is_file() and not (folder / hub.CONFIG).is_file():
        return None
    config = hub.read_json(folder / hub.CONFIG)
    stored = config.get("quantization_config") or config.get(PLAIN_KEY)
    if isinstance(stored, dict) and stored.get("quant_method") == QUANT_METHOD:
        return Manifest.parse(stored)
    return None


def read_manifest(folder: Path) -> Manifest:
    """The manifest of a folder that must be a checkpoint of ours."""
    manifest = find_manifest(folder)
    if manifest is None:
        raise CompressError(f"{folder} was not written by compress: make one with `compress run`")
    return manifest


def _refuse_deep_nesting(value: object, depth: int) -> None:
    if isinstance(value, Mapping | list):
        if not depth:
            raise RecursionError(f"it nests more than {DEEPEST_NESTING} deep")
        for item in value.values() if isinstance(value, Mapping) else value:
            _refuse_deep_nesting(item, depth - 1)
