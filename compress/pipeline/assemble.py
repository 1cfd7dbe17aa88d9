"""Making a checkpoint of finished shards."""

from importlib.metadata import version

from compress.checkpoint.companions import stored_config, write_companions
from compress.checkpoint.manifest import Manifest, Origin, group_formats
from compress.checkpoint.output import files_in
from compress.checkpoint.report import CARD, RECIPE, REPORT, Report, write_report
from compress.checkpoint.shards import write_index, write_json
from compress.models import hub
from compress.models.source import Source
from compress.pipeline.plan import Plan
from compress.pipeline.workspace import Workspace

VERSION = version("compress-toolkit")


def assemble(
    source: Source, plan: Plan, workspace: Workspace, tokens: int, kv_calibration: str | None = None
) -> tuple[Manifest, Report]:
    folder, state, location = workspace.staged, workspace.state, source.location
    write_index(folder, list(state.shards))
    write_companions(source, folder)
    on_hub = location and location.name and location.commit
    manifest = Manifest(
        written_by=VERSION,
        weights=group_formats(plan.formats),
        tied=plan.tied,
        embedding_gain=plan.structure.embedding_gain,
        unused_tensors=sorted(source.weights.unused),
        source=Origin.model_validate(location, from_attributes=True) if on_hub else None,
        recipe=plan.recipe.to_dict(),
        shards=state.shards,
        kv_calibration=kv_calibration,
        files=sorted({*files_in(folder), CARD, RECIPE, REPORT, hub.CONFIG}),
    )
    report = Report(
        original_bytes=plan.original_bytes,
        weight_bytes=hub.Location(folder).weight_bytes(),
        bits_per_weight=plan.bits_per_weight,
        coverage=plan.coverage,
        calibration_tokens=tokens,
        layers=state.layers,
    )
    write_report(folder, manifest, report, location.folder if location else None)
    config = stored_config(source) | {"quantization_config": manifest.model_dump(mode="json")}
    write_json(folder / hub.CONFIG, config)
    return manifest, report
