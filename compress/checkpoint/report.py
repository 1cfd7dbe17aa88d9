"""What a run measured, kept in the checkpoint as a file and as its model card."""

import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load
from pydantic import BaseModel

from compress.checkpoint.manifest import Manifest
from compress.display import log, size
from compress.models.source import sentence
from compress.util.files import write_json

REPORT = "compression_report.json"
RECIPE = "recipe.yaml"
CARD = "README.md"
PLACE = '"path/or/name/of/this/model"'
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")


class Layer(BaseModel):
    """One layer's relative squared error: of its outputs, or without data, of its weights."""

    name: str
    error: float
    notes: list[str] = []


class Recovery(BaseModel):
    """The KL on held-out text, before and after distillation."""

    kl_before: float
    kl: float
    cost: float | None = None  # What a rate penalty charges, in the units of the KL.
    steps: int = 0  # Of the whole model.
    seconds: float = 0
    notes: list[str] = []


class Report(BaseModel):
    """The content of compression_report.json."""

    original_bytes: int
    weight_bytes: int
    bits_per_weight: float  # Over the blocks' projections, scales included.
    coverage: float  # The fraction of parameters that were compressed.
    calibration_tokens: int
    calibration_media: int = 0  # Images or recordings.
    layers: list[Layer]
    resident_bytes: int | None = None  # About what the weights take in memory.
    recovery: Recovery | None = None
    predicted_kl: float | None = None
    held_out_kl: float | None = None


def write_report(
    folder: Path, manifest: Manifest, report: Report, sources: list[Path], is_plain: bool
) -> None:
    """Writes the report, the recipe, and a card with the metadata of those in `sources`."""
    recipe = yaml.safe_dump(manifest.recipe, sort_keys=False)
    write_json(folder / REPORT, report.model_dump())
    (folder / RECIPE).write_text(recipe, encoding="utf-8")
    (folder / CARD).write_text(_card(manifest, report, recipe, sources, is_plain), encoding="utf-8")


def _card(
    manifest: Manifest, report: Report, recipe: str, sources: list[Path], is_plain: bool
) -> str:
    metadata = {"library_name": library_of(sources)}
    metadata |= {} if manifest.model_class else {"pipeline_tag": "text-generation"}
    metadata |= inherited_metadata(sources)
    title = "A compressed model"
    if manifest.source:
        metadata |= {"base_model": manifest.source.name, "base_model_relation": "quantized"}
        title = f"`{manifest.source.name}`, compressed"
    need = (
        ". It loads in transformers alone, or" if is_plain else ", which is also needed to load it"
    )
    loading = f"\nmodel = compress.load({PLACE})"
    if name := sentence_class(sources):
        loading = f"from sentence_transformers import {name}\n\nmodel = {name}({PLACE})"
    errors = [layer.error for layer in report.layers] or [0.0]
    # Longer than any run of backticks in the recipe, so that a pattern cannot end the block.
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", recipe)))
    return f"""---
{yaml.safe_dump(metadata | {"tags": ["compress", "quantized"]}, sort_keys=False)}---

# {title}

Made by compress-toolkit {manifest.written_by}{need}:

```python
import compress
{loading}
```

| | |
|---|---|
| Size | {size(report.weight_bytes)}, from {size(report.original_bytes)} |
| Bits per weight in the blocks | {report.bits_per_weight:.2f} |
| Parameters compressed | {report.coverage:.1%} |
| Calibration tokens | {report.calibration_tokens:,} |
| A layer's relative squared error | mean {sum(errors) / len(errors):.2g}, worst {max(errors):.2g} |

`compress eval` measures how far the model's predictions are from the original's.

## Recipe

{fence}yaml
{recipe}{fence}
"""


def inherited_metadata(sources: list[Path]) -> dict[str, Any]:
    """What a card keeps of the source's."""
    metadata = _stated_metadata(sources)
    return {key: metadata[key] for key in INHERITED if key in metadata}


def sentence_class(sources: list[Path]) -> str | None:
    """The class of sentence-transformers that loads the model, if that is its library."""
    library = _stated_metadata(sources).get("library_name")
    return next(filter(None, (sentence.loading_class(each, library) for each in sources)), None)


def library_of(sources: list[Path]) -> str:
    return sentence.LIBRARY if sentence_class(sources) else "transformers"


def _stated_metadata(sources: list[Path]) -> dict[str, Any]:
    """That of the sources' cards. A base's counts for more than its adapter's."""
    metadata: dict[str, Any] = {}
    for card in (folder / CARD for folder in sources):
        try:
            metadata |= (metadata_load(card) or {}) if card.is_file() else {}
        except (ValueError, yaml.YAMLError) as error:  # A broken card is no reason to lose a run.
            log.debug("The metadata of %s is not kept: %s", card, error)
    return metadata
