"""Describing a checkpoint."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import yaml

from compress.arch.encoders import ENCODERS
from compress.checkpoint.loading import load_any
from compress.checkpoint.manifest import Manifest, read_manifest
from compress.checkpoint.reader import CheckpointReader
from compress.checkpoint.verify import check_files
from compress.display import Table, Tabular, size
from compress.entropy.priors import shape_of
from compress.errors import CompressError
from compress.formats import Format
from compress.kernels import cpu
from compress.models.source import hub
from compress.models.source.config import read_config
from compress.models.source.shards import Shards
from compress.runtime.encoder_forward import why_not_covered_encoder, why_not_native_encoder
from compress.runtime.engine import why_not_covered
from compress.runtime.hf import why_not_native

SAMPLED_WEIGHTS = 1 << 18


@dataclass(frozen=True, repr=False)
class Inspection(Tabular):
    """What `compress.inspect` found.

    Attributes:
        manifest: The checkpoint's manifest.
        weight_bytes: The size of its shards.
        verified: Whether every tensor and file was checked.
        why_not_native: Why a CPU would run it eagerly, or None if the native step covers it.
        stored: The bytes on disk of each packed module's weight.
        priors: The ν of each packed matrix, if that was asked for.
    """

    manifest: Manifest
    weight_bytes: int
    verified: bool
    why_not_native: str | None
    stored: dict[str, int]
    priors: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": self.manifest.format_version,
            "source": self.manifest.model_dump()["source"],
            "weight_bytes": self.weight_bytes,
            "cpu_kernels": cpu.instruction_set(),
            "cpu_path": "modules" if self.why_not_native else "native",
            "cpu_path_reason": self.why_not_native,
            "verified": self.verified,
            "recipe": self.manifest.recipe,
            "layers": layer_records(self.manifest.formats),
            "priors": self.priors,
        }

    def tables(self) -> list[Table]:
        manifest, source = self.manifest, self.manifest.source
        checked = "every tensor, and every file's checksum"
        if not manifest.shards:
            checked = "every tensor; it was saved again without checksums"
        elif not manifest.checksums:
            checked = "every tensor, every shard's checksum, and the syntax of the other files"
        path = "the native step"
        if self.why_not_native:
            path = f"eager, because {self.why_not_native}"
        facts = [
            ("Source", f"{source.name} at {source.commit[:12]}" if source else "a local model"),
            ("Format", f"version {manifest.format_version}, by compress {manifest.written_by}"),
            ("Size", size(self.weight_bytes)),
            ("CPU kernels", cpu.instruction_set() or "not built: the reference path"),
            ("CPU path", path),
            ("Verified", checked if self.verified else "no: pass --verify"),
            ("Recipe", yaml.safe_dump(manifest.recipe, sort_keys=False).strip()),
        ]
        tables = [layer_table(manifest.formats, manifest.tied, self.stored), Table(None, facts)]
        shapes = [(name, f"{nu:.2f}") for name, nu in self.priors.items()]
        tables.append(Table(("Matrix", "ν"), shapes, ["ν is 2 for a Gaussian, 1 for a Laplacian."]))
        return [table for table in tables if table.rows]


def inspect(
    model: str | os.PathLike[str],
    verify: bool = False,
    trust_remote_code: bool = False,
    priors: bool = False,
) -> Inspection:
    """Describes a checkpoint: its source, recipe and size, and the format of each layer.

    Args:
        model: The checkpoint's folder or Hub name.
        verify: Also checks every tensor, and that every file is just as it was written.
        trust_remote_code: Whether the model's own code may run.
        priors: Also fits a generalized Gaussian to each packed matrix, and gives its shape ν.

    Returns:
        The description. Print it for tables, or call its `to_dict`.

    Raises:
        CompressError: If the folder is no checkpoint of ours, or fails the verification.
    """
    location = hub.locate(model, code=trust_remote_code)
    if location.base is not None:
        raise CompressError(f"{location} is an adapter: inspect its base, {location.base}")
    manifest = read_manifest(location.folder)
    shards = Shards.open(hub.shard_paths(location.folder))
    config = read_config(location, trust_remote_code)
    is_encoder = config.model_type in ENCODERS and manifest.model_class is not None
    if verify:  # Loading checks the shards and their tensors.
        check_files(location.folder, manifest, strict=True)
        loaded = load_any(location, trust_remote_code=trust_remote_code)
        reason = (why_not_native_encoder if is_encoder else why_not_native)(loaded)
    else:
        reason = (why_not_covered_encoder if is_encoder else why_not_covered)(
            config, manifest.formats
        )
    stored = stored_bytes(shards, manifest.formats)
    shapes = _prior_shapes(CheckpointReader(location, trust_remote_code)) if priors else {}
    return Inspection(manifest, location.weight_bytes(), verify, reason, stored, shapes)


def _prior_shapes(reader: CheckpointReader) -> dict[str, float]:
    """Each is fitted to some rows from all over its matrix."""
    shapes = {}
    for name, format in reader.manifest.formats.items():
        rows = torch.arange(0, format.rows, math.ceil(format.size / SAMPLED_WEIGHTS))
        shapes[name] = shape_of(reader.weight(name).take(rows).decode())
    return shapes


def stored_bytes(shards: Shards, modules: Iterable[str]) -> dict[str, int]:
    """The bytes that each of these modules' weights takes on disk."""
    sizes = dict.fromkeys(modules, 0)
    for name in shards.specs:
        module, _, leaf = name.rpartition(".")
        if module in sizes and leaf != "bias":
            sizes[module] += shards.stored_bytes(name)
    return sizes


def layer_records(formats: Mapping[str, Format]) -> list[dict[str, Any]]:
    return [
        {"name": name, "format": format.to_dict(), "bytes": format.nbytes}
        for name, format in formats.items()
    ]


def layer_table(
    formats: Mapping[str, Format], tied: Mapping[str, str], stored: Mapping[str, int]
) -> Table:
    """Layers that differ only in their numbers share a row. `stored` has their bytes on disk."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, format in formats.items():
        shape, bits = f"{format.rows}×{format.columns}", f"{8 * stored[name] / format.size:.2f}"
        template = re.sub(r"\.\d+(?=\.|$)", ".{}", name)
        alike.setdefault((template, shape, format.label, bits), []).append(name)
    rows = []
    for (template, *cells), names in alike.items():
        numbers = zip(*(re.findall(r"\.(\d+)(?=\.|$)", name) for name in names), strict=True)
        label = template.format(*(_ranges(map(int, column)) for column in numbers))
        rows.append((label, *cells, size(sum(stored[name] for name in names))))
    notes = [f"{head} shares the weight of {embedding}." for head, embedding in tied.items()]
    return Table(("Layers", "Shape", "Format", "Bits", "Size"), rows, notes)


def _ranges(numbers: Iterable[int]) -> str:
    present = set(numbers)
    starts = sorted(n for n in present if n - 1 not in present)
    stops = sorted(n for n in present if n + 1 not in present)
    runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, stops, strict=True)]
    return runs[0] if len(present) == 1 else "{" + ",".join(runs) + "}"
