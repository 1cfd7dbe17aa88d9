"""The folder of a release, which gains its files one variant at a time."""

import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from compress.checkpoint.output import Output, files_in
from compress.checkpoint.shards import file_hash
from compress.display import log
from compress.errors import CompressError, first_line
from compress.publishing.record import Entry, Record
from compress.util.files import atomic_path, write_json

RECORD = "release.json"


class ReleaseFolder:
    """Only files that the record lists are ever replaced, removed or uploaded.

    Args:
        output: The folder.
        record: That of a release with nothing in it yet. One with its identity is continued.
        overwrite: Whether a release with another identity may be replaced.
    """

    def __init__(self, output: Output, record: Record, overwrite: bool) -> None:
        self.path, self.record = output.path, record
        self._replaced = earlier = read_record(output)
        if earlier and earlier.identity == record.identity:
            self.record, self._replaced = earlier, None
        elif earlier and not overwrite:
            raise CompressError(
                f"{output.given} holds a release of another model, text or options: "
                "pass --overwrite to replace it, or choose another folder"
            )

    def has(self, label: str) -> bool:
        """Whether all files of this variant are there, at their sizes."""
        return any(e.label == label and self._is_whole(e) for e in self.record.entries)

    @property
    def files(self) -> list[str]:
        """The names of the release's files that exist."""
        return [name for name in (*self.record.files, RECORD) if (self.path / name).is_file()]

    def add(self, entry: Entry, staged: Path, common: Path) -> None:
        """Moves a variant's files in. The record comes first, since it makes them ours."""
        self._remove_replaced()
        self.add_common(common)
        for name in entry.files.keys() - set(self.record.files):
            if (self.path / name).exists():
                raise CompressError(f"{self.path / name} is not of this release: move it away")
        others = [each for each in self.record.entries if each.label != entry.label]
        self._keep([*others, entry])
        for name in entry.files:
            self._move_in(staged, name)

    def add_common(self, staged: Path) -> None:
        """Moves in files that belong to no variant, except where the user has edited them."""
        self._keep(self.record.entries)
        for name in files_in(staged):
            checksum = file_hash(staged / name)
            if not self._is_edited(name, self.record.common.get(name), checksum):
                self._move_in(staged, name)
            elif self.record.common.get(name) != checksum:
                log.warning("%s has your edits, so it stays. Delete it to have it made anew.", name)
                continue
            self.record.common[name] = checksum
        self._keep(self.record.entries)

    def forget_missing(self) -> None:
        """Drops the variants that the user has deleted."""
        self._keep([entry for entry in self.record.entries if self._is_whole(entry)])

    def _is_whole(self, entry: Entry) -> bool:
        paths = {self.path / name: nbytes for name, nbytes in entry.files.items()}
        return all(path.is_file() and path.stat().st_size == paths[path] for path in paths)

    def _is_edited(self, name: str, *checksums: str | None) -> bool:
        return (self.path / name).exists() and file_hash(self.path / name) not in checksums

    def _keep(self, entries: list[Entry]) -> None:
        self.record.entries = sorted(entries, key=lambda entry: entry.nbytes)
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / RECORD, self.record.model_dump(mode="json"))

    def _move_in(self, staged: Path, name: str) -> None:
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(self.path / name) as draft:  # It may come from another file system.
            shutil.move(staged / name, draft)

    def _remove_replaced(self) -> None:
        replaced, self._replaced = self._replaced, None
        for name in replaced.files if replaced else ():
            path, checksum = self.path / name, replaced and replaced.common.get(name)
            if checksum and self._is_edited(name, checksum):
                self.record.common[name] = checksum
            elif path.parent.resolve().is_relative_to(self.path):
                path.unlink(missing_ok=True)
                with suppress(OSError):  # Only if that has left a variant's folder empty.
                    if path.parent != self.path:
                        path.parent.rmdir()


def read_record(output: Output) -> Record | None:
    """The record of the release in a folder, if it holds one."""
    path = output.path / RECORD
    try:
        return Record.model_validate_json(path.read_bytes()) if path.is_file() else None
    except ValidationError as error:
        raise CompressError(
            f"{path} is no record of a release ({first_line(error)}): choose another folder"
        ) from None
