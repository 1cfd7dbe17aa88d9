"""From finished checkpoints to the files of a release."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from compress.checkpoint.companions import matching
from compress.checkpoint.output import files_in
from compress.checkpoint.reader import CheckpointReader
from compress.checkpoint.report import REPORT, Report
from compress.exporters import Exporter
from compress.exporters.origin import Origin
from compress.models.source import hub
from compress.publishing.card import usual_label, write_card
from compress.publishing.folder import ReleaseFolder
from compress.publishing.record import Entry
from compress.publishing.scoring import Scorer


@dataclass(frozen=True)
class Packaging:
    """Fills a release's folder.

    Attributes:
        exporter: That of the release's format.
        folder: The release.
        labels: All variants that were asked for.
        work: Where files are put together.
        split_bytes: The most that one part of a file may take.
    """

    exporter: Exporter
    folder: ReleaseFolder
    labels: list[str]
    work: Path
    split_bytes: int

    def add(self, label: str, checkpoint: Path, scorer: Scorer) -> None:
        """Scores and exports a checkpoint, and then removes it."""
        exporter, record = self.exporter, self.folder.record
        accuracy, record.scored = scorer.score(checkpoint, label, exporter)
        trusted = scorer.original.subject.trust_remote_code
        reader = CheckpointReader(hub.Location(checkpoint), trusted)
        packed, origin = exporter.checked(reader), Origin.of(reader)
        record.origin, record.metadata = origin.name, origin.metadata
        report = Report.model_validate(hub.read_json(checkpoint / REPORT))
        with self._staging("variant") as staged, self._staging("common") as common:
            name = f"{record.name}-{label}"
            path = exporter.write_released(reader, packed, staged, name, self.split_bytes)
            entry = Entry(
                label=label,
                path=path,
                files={file: (staged / file).stat().st_size for file in files_in(staged)},
                bits_per_weight=report.bits_per_weight,
                accuracy=accuracy,
            )
            if label == usual_label(self.labels, exporter):
                exporter.write_common(reader, packed, common, record.name, path)
                for licence in matching(checkpoint, hub.LICENCES):
                    shutil.copyfile(licence, common / licence.name)
            self.folder.add(entry, staged, common)
        shutil.rmtree(checkpoint)

    def add_card(self, repo: str | None) -> None:
        """Writes the card of all variants that the folder now has."""
        self.folder.forget_missing()
        with self._staging("common") as staged:
            write_card(self.folder.record, self.exporter, repo, staged)
            self.folder.add_common(staged)

    @contextmanager
    def _staging(self, name: str) -> Iterator[Path]:
        staged = self.work / ".staged" / name
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        yield staged
        shutil.rmtree(staged)
