"""What a release holds and what was measured of it. It gets published, so it has no local path."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from compress.display import Table, Tabular, size


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\\" in name:
        raise ValueError(f"{name} is outside the folder")
    return name


FileName = Annotated[str, AfterValidator(_inside)]


class Accuracy(BaseModel):
    kl: float
    kl_stderr: float | None
    kl_p99: float
    top1_agreement: float
    perplexity: float


class Scored(BaseModel):
    """The text that the variants were scored on."""

    text: str
    windows: int
    window: int
    is_seen: bool  # They were calibrated on it too.


class Entry(BaseModel):
    """One variant.

    Attributes:
        label: Its scheme or target, as its name has it.
        path: The file or folder that an engine is given.
        files: The bytes of each of its files.
        bits_per_weight: The mean over the blocks' matrices.
        accuracy: None in a dry run.
    """

    label: str
    path: FileName
    files: dict[FileName, int]
    bits_per_weight: float
    accuracy: Accuracy | None = None

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())


class Record(BaseModel):
    """The content of release.json.

    Attributes:
        identity: A digest of the model, the texts and the options.
        format: The export format.
        name: What the files' names start with.
        original_bytes: The size of the original's weights.
        origin: The original's name on the Hub, if it came from there.
        metadata: The licence, languages and task that its card states.
        scored: The text that the variants were scored on.
        entries: The variants, from the smallest.
        common: The checksums of the files that belong to no variant, as they were written.
    """

    identity: str
    format: str
    name: str
    original_bytes: int
    origin: str | None = None
    metadata: dict[str, Any] = {}
    scored: Scored | None = None
    entries: list[Entry] = []
    common: dict[FileName, str] = {}

    @property
    def files(self) -> list[str]:
        return [*(name for entry in self.entries for name in entry.files), *self.common]

    def table(self) -> Table:
        """Each variant's size and loss."""
        header = ["Name", "Size", "Bits", "KL", "99th percentile", "Same top token"]
        rows = [
            [entry.path, size(entry.nbytes), f"{entry.bits_per_weight:.2f}", *_losses(entry)]
            for entry in self.entries
        ]
        notes = [f"The original has {size(self.original_bytes)}."]
        if scored := self.scored:
            notes.append(
                "KL is the mean divergence of the next token's probabilities from the original's, "
                f"in nats, on {scored.windows} windows of {scored.window} tokens of {scored.text}."
                + " The calibration text overlaps it, so the figures are too low."
                * scored.is_seen
            )
        return Table(header[: len(rows[0])], rows, notes, title="Sizes")


def _losses(entry: Entry) -> list[str]:
    if (found := entry.accuracy) is None:
        return []
    error = "" if found.kl_stderr is None else f" ± {found.kl_stderr:.2g}"
    return [f"{found.kl:.3g}{error}", f"{found.kl_p99:.3g}", f"{found.top1_agreement:.1%}"]


@dataclass(frozen=True, repr=False)
class Release(Tabular):
    """What `compress.release` returns.

    Attributes:
        record: The variants, with their files and their measured losses.
        path: The folder, or None after a dry run.
        url: Where it was uploaded to, if it was.
    """

    record: Record
    path: Path | None = None
    url: str | None = None

    @property
    def entries(self) -> list[Entry]:
        return self.record.entries

    def to_dict(self) -> dict[str, Any]:
        places = {"path": self.path and str(self.path), "url": self.url}
        return places | self.record.model_dump(mode="json", exclude={"identity", "common"})

    def tables(self) -> list[Table]:
        table = self.record.table()
        places = [f"Written to {self.path}"] if self.path else []
        places += [f"Uploaded to {self.url}"] if self.url else []
        return [Table(table.header, table.rows, [*table.notes, *places])]
