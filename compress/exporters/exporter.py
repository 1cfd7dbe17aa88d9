"""What another engine can hold, which is checked for a plan and again for a checkpoint."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.checkpoint.reader import ModelReader
from compress.display import log
from compress.errors import CompressError
from compress.exporters.card import Usage
from compress.exporters.experts import stacked_sets
from compress.formats import Activations, Dense, Format
from compress.models.modules.resize import SHAPES
from compress.models.source.model import Source
from compress.models.source.tokenizer import find_tokenizer
from compress.recipe import Prune, Recipe

LAYERS_NAMED = 3

Formats = Mapping[str, Format]


class Exporter(ABC):
    """Writes checkpoints for one kind of engine. The models that it is given have no weights.

    Attributes:
        name: What `--format` and `--export-to` call it.
        schemes: The schemes to suggest, with the usual one first.
        released: The schemes that a release has by default. With none, it makes no releases.
        menu: The steps that a target chooses from.
        caches: The KV caches that it can hold.
        fuses_projections: Whether projections with one input need one format.
    """

    name: ClassVar[str]
    schemes: ClassVar[tuple[str, ...]]
    released: ClassVar[tuple[str, ...]] = ()
    menu: ClassVar[list[dict[str, Any]]]
    caches: ClassVar[tuple[str, ...]] = ()
    fuses_projections: ClassVar[bool] = False

    @abstractmethod
    def holds(self, format: Format) -> bool:
        """Whether the engine has a type with this format's values."""

    def engine_rounding(self, format: Format) -> Activations | None:
        """How the engine quantizes such a weight's activations, where the weight does not ask."""
        return None

    @abstractmethod
    def check_model(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
    ) -> None:
        """Raises if no choice of formats would do."""

    @abstractmethod
    def usage(self, location: str) -> Usage:
        """How to run the export that is at `location`."""

    @abstractmethod
    def write(self, reader: ModelReader, packed: Formats, path: Path) -> Path:
        """Writes a checkpoint that has passed the checks. Only `packed` modules stay quantized."""

    def label(self, scheme: str) -> str:
        """What the engine's users call a scheme in the name of a model."""
        return scheme

    def released_name(self, name: str) -> str:
        """The file or folder of a release's variant that has this name."""
        return name

    def write_released(
        self, reader: ModelReader, packed: Formats, folder: Path, name: str, split_bytes: int
    ) -> str:
        """Writes one variant of a release. Returns what, within `folder`, an engine is given."""
        return self.write(reader, packed, folder / name).name

    def write_common(  # noqa: B027  (most formats have no such files)
        self, reader: ModelReader, packed: Formats, folder: Path, name: str, usual: str
    ) -> None:
        """Writes the files that all variants of a release share. `usual` is this one's path."""

    def release_usage(self, path: str, label: str, repo: str | None, files: list[str]) -> Usage:
        """How to run a variant of a release that has these files: from `repo`, or in its folder."""
        usage = self.usage(f"./{path}")
        if repo is None:
            return usage
        fetch = shlex.join(["hf", "download", repo, "--include", f"{path}/*", "--local-dir", "."])
        return Usage(usage.library, {key: f"{fetch}\n{run}" for key, run in usage.commands.items()})

    def plain_modules(self, model: PreTrainedModel, formats: Formats, is_planned: bool) -> set[str]:
        """The modules that engines take only unquantized, if these were their formats.

        A plan leaves them alone, and an export decodes them. `is_planned` says whether the
        formats are chosen for this exporter.
        """
        return set()

    def format_sets(self, model: PreTrainedModel) -> Iterable[list[str]]:
        """The sets of matrices that engines join, so that each set needs one format."""
        return stacked_sets(model)

    def check_together(
        self, model: PreTrainedModel, packed: Formats, recipe: Recipe | None
    ) -> None:
        """Raises if the engine holds each format, but not this mix. Only a plan has a `recipe`."""
        for names in self.format_sets(model):
            if len({packed.get(name) for name in names}) > 1:
                raise CompressError(
                    f"{self.name} keeps {_some(names)} in one tensor, so they need one format: "
                    f"give them the same scheme, or run with --export-to {self.name}"
                )

    def extra_bytes(self, source: Source) -> int:
        """How much larger than the checkpoint an export can be."""
        return 0

    def added_bytes(self, format: Format, dtype: torch.dtype) -> int:
        """How much larger a matrix of this source dtype becomes, beyond `extra_bytes`."""
        return 0

    def check_plan(self, source: Source, formats: Formats, recipe: Recipe) -> None:
        """Raises, before any work, if a run's result could not be exported."""
        if recipe.kv not in (None, *self.caches):
            raise CompressError(f"{self.name} has no {recipe.kv} cache: leave out --kv")
        for step in recipe.of(Prune):  # The widths are known only after the sensitivity analysis.
            if step.what in ("width", "heads") and step.needs_data and not step.uniform:
                raise self._unequal_blocks()
        self.check_model(source.model, source.tokenizer)
        packed = self._packed(source.model, formats, is_planned=True)
        remedy = f"leave out rotation, sparsity and ranks, and take {', '.join(self.schemes)}"
        self._check_formats(source.model, packed, remedy)
        self.check_together(source.model, packed, recipe)

    def checked(self, reader: ModelReader) -> dict[str, Format]:
        """Checks the checkpoint, and returns the formats of the modules that stay packed."""
        self.check_model(reader.skeleton, find_tokenizer(reader.location, reader.trust_remote_code))
        packed = self._packed(reader.skeleton, reader.formats, self._is_planned(reader))
        if reader.location.base is not None:  # What the adapter changes is dense already.
            for names in self.format_sets(reader.skeleton):
                if not all(name in packed for name in names):
                    packed = {name: f for name, f in packed.items() if name not in names}
        self._check_formats(reader.skeleton, packed, f"run `{self._command(reader)}`")
        self.check_together(reader.skeleton, packed, None)
        if reader.location.base is not None:
            log.warning(
                "The matrices that the adapter changes are written unquantized. "
                "For a smaller export, first run `%s`.",
                self._command(reader),
            )
        if (cache := reader.recipe.get("kv")) not in (None, *self.caches):
            log.warning("The %s cache is not exported: the engine will use its own.", cache)
        return packed

    def _is_planned(self, reader: ModelReader) -> bool:
        return reader.recipe.get("export_to") == self.name

    def _packed(
        self, model: PreTrainedModel, formats: Formats, is_planned: bool
    ) -> dict[str, Format]:
        quantized = {name: f for name, f in formats.items() if not isinstance(f, Dense)}
        plain = self.plain_modules(model, quantized, is_planned)
        return {name: format for name, format in quantized.items() if name not in plain}

    def _check_formats(self, model: PreTrainedModel, packed: Formats, remedy: str) -> None:
        if getattr(model.config, SHAPES, None):
            raise self._unequal_blocks()
        if names := [name for name, format in packed.items() if not self.holds(format)]:
            label = packed[names[0]].label
            raise CompressError(f"{self.name} can't hold {_some(names)} ({label}): {remedy}")

    def _unequal_blocks(self) -> CompressError:
        return CompressError(
            f"{self.name} can't hold blocks of different widths: prune with `uniform: true`"
        )

    def _command(self, reader: ModelReader) -> str:
        """A command that would make a checkpoint that can be exported."""
        asked = [step.get("scheme") for step in reader.recipe.get("steps", [])]
        scheme = next((name for name in self.schemes if name in asked), self.schemes[0])
        origin = reader.manifest.source if reader.manifest else None
        source = origin.name if origin else "MODEL"
        if reader.location.base is not None:
            source = str(reader.location)
        return (
            f"compress run {shlex.quote(source)} -o OUT --scheme {scheme} --export-to {self.name}"
        )


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:LAYERS_NAMED])
    return shown if len(names) <= LAYERS_NAMED else f"{shown} and {len(names) - LAYERS_NAMED} more"
