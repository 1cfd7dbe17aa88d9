"""Making a checkpoint of finished shards."""

from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from compress.checkpoint.companions import write_companions
from compress.checkpoint.config import source_config, write_config
from compress.checkpoint.inspect import stored_bytes
from compress.checkpoint.manifest import Manifest, Origin, group_formats
from compress.checkpoint.output import files_in
from compress.checkpoint.report import Layer, Recovery, Report, write_report
from compress.checkpoint.shards import file_hash, write_index, write_shard
from compress.display import progress
from compress.entropy.codec import code_widths, encode_all
from compress.formats import Tensors
from compress.models.modules.resize import SHAPES
from compress.models.source import hub
from compress.models.source.model import Source
from compress.models.source.shards import Shards
from compress.pipeline.plan.plan import Plan

VERSION = version("compress-toolkit")


@dataclass(frozen=True)
class Draft:
    """A checkpoint's shards, and what was measured as they were made."""

    plan: Plan
    folder: Path
    shards: dict[str, str]  # With their checksums.
    layers: list[Layer]
    tokens: int = 0
    media: int = 0  # The images or recordings that it was calibrated on.
    recovery: Recovery | None = None
    held_out_kl: float | None = None
    kv_calibration: str | None = None

    @property
    def source(self) -> Source:
        return self.plan.index.source

    def rewritten(self, folder: Path, changed: Tensors, codes: bool) -> "Draft":
        """A copy with some tensors changed, and entropy-coded if `codes` is set.

        It goes to another folder, so that an interruption leaves this one whole.
        """
        folder.mkdir(parents=True, exist_ok=True)
        widths = {
            f"{name}.{key}": bits
            for name, format in self.plan.formats.items()
            for key, bits in code_widths(format).items()
        }
        hashes = {}
        with progress("Coding" if codes else "Writing", len(self.shards)) as advance:
            for name in self.shards:
                shards = Shards.open([self.folder / name])
                tensors = {key: changed.get(key, t) for key, t in shards.read(shards.specs).items()}
                hashes[name] = write_shard(
                    folder / name, encode_all(tensors, widths) if codes else tensors
                )
                advance(1)
        return replace(self, folder=folder, shards=hashes)


def assemble(draft: Draft) -> tuple[Manifest, Report]:
    """Writes every file beside the draft's shards, and config.json last."""
    source, plan, folder, location = draft.source, draft.plan, draft.folder, draft.source.location
    write_index(folder, list(draft.shards))
    write_companions(source, folder)
    # With an adapter, the base is not the model that this one is to be compared with.
    on_hub = location and location.name and location.commit and source.adapter is None
    manifest = Manifest(
        written_by=VERSION,
        model_class=getattr(source.model_class, "__name__", None),
        weights=group_formats(plan.formats),
        tied=plan.tied,
        embedding_gain=plan.index.structure.embedding_gain,
        unused_tensors=sorted(source.weights.unused),
        source=Origin.model_validate(location, from_attributes=True) if on_hub else None,
        recipe=plan.recipe.to_dict(),
        shards=draft.shards,
        kv_calibration=draft.kv_calibration,
    )
    stored = stored_bytes(Shards.open(hub.shard_paths(folder)), plan.index.projections)
    held = sum(stored[name] or spec.nbytes for name, spec in plan.index.projections.items())
    report = Report(
        original_bytes=plan.original_bytes,
        weight_bytes=hub.Location(folder).weight_bytes(),
        bits_per_weight=plan.index.bits_per_weight(held),
        coverage=plan.coverage,
        calibration_tokens=draft.tokens,
        calibration_media=draft.media,
        layers=draft.layers,
        resident_bytes=plan.resident_bytes,
        recovery=draft.recovery,
        predicted_kl=plan.predicted_kl,
        held_out_kl=draft.held_out_kl,
    )
    config = source_config(source)
    is_plain = not (plan.formats or plan.recipe.entropy or plan.recipe.kv or config.get(SHAPES))
    write_report(folder, manifest, report, source.folders, is_plain)
    files = {*files_in(folder), hub.CONFIG}
    others = sorted(files - {*draft.shards, hub.CONFIG})
    checksums = {name: file_hash(folder / name) for name in others}
    manifest = manifest.model_copy(update={"files": sorted(files), "checksums": checksums})
    write_config(folder, config, manifest, is_plain)
    return manifest, report
