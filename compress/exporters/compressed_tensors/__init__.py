"""compressed-tensors, which vLLM, SGLang and transformers load."""

import shlex
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import ClassVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.checkpoint.loading import load_any, load_tokenizer
from compress.checkpoint.reader import ModelReader
from compress.display import log
from compress.exporters.card import Usage
from compress.exporters.compressed_tensors import engines, fusion
from compress.exporters.compressed_tensors.contents import contents
from compress.exporters.compressed_tensors.experts import check_experts
from compress.exporters.compressed_tensors.kv_scales import measure_kv_scales
from compress.exporters.compressed_tensors.schemes import scheme_of
from compress.exporters.experts import mixtures
from compress.exporters.exporter import Exporter, Formats
from compress.exporters.folder import Contents, refuse_transposed_layers, write_folder
from compress.formats import Format
from compress.recipe import Quantize, Recipe
from compress.recipe.patterns import matches
from compress.recipe.recipe import COMPRESSED_TENSORS


class CompressedTensors(Exporter):
    name = COMPRESSED_TENSORS
    schemes = (
        *("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8_DYNAMIC", "FP8", "FP8_BLOCK"),
        *("NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16"),
    )
    released = ("W4A16", "NVFP4", "FP8_DYNAMIC")
    menu: ClassVar = [
        {"scheme": f"W{bits}A16", "group_size": group}
        for bits in range(2, 9)
        for group in ((32, 64, 128, -1) if bits in engines.MARLIN_BITS else (64, 128))
    ]
    caches = ("fp8",)
    fuses_projections = True

    def holds(self, format: Format) -> bool:
        return scheme_of(format) is not None

    def check_model(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
    ) -> None:
        refuse_transposed_layers(model, self.name)

    def plain_modules(self, model: PreTrainedModel, formats: Formats, is_planned: bool) -> set[str]:
        return engines.plain_modules(model, formats, is_planned)

    def format_sets(self, model: PreTrainedModel) -> Iterable[list[str]]:
        experts = [up.members + down.members for *_, up, down in mixtures(model)]
        return [*fusion.fused_sets(model), *experts]

    def check_together(
        self, model: PreTrainedModel, packed: Formats, recipe: Recipe | None
    ) -> None:
        fusion.check_formats(model, packed)
        check_experts(model, packed)
        if recipe is not None:
            fusion.check_global_scales(model, packed, partial(_last_step, recipe))
        for caveat in engines.caveats(model, packed):
            log.warning(caveat)

    def usage(self, location: str) -> Usage:
        return Usage("transformers", {"vLLM": f"vllm serve {shlex.quote(location)}"})

    def label(self, scheme: str) -> str:
        return scheme.replace("_DYNAMIC", "-dynamic").replace("_BLOCK", "-block")

    def write(self, reader: ModelReader, packed: Formats, path: Path) -> Path:
        def global_scale(name: str) -> float:
            return float(reader.weight(name).tensors["global_scale"])

        def make() -> Contents:
            fusion.check_global_scales(reader.skeleton, packed, global_scale)
            kv_scales = {}
            if reader.recipe.get("kv") in self.caches:
                location, trusted = reader.location, reader.trust_remote_code
                model = load_any(location, trust_remote_code=trusted)
                kv_scales = measure_kv_scales(model, load_tokenizer(location, trusted))
            return contents(reader, packed, kv_scales)

        return write_folder(reader, path, self.name, self.usage("."), make)


def _last_step(recipe: Recipe, name: str) -> int | None:
    """The number of the quantizing step that holds for a module."""
    steps = reversed(list(enumerate(recipe.of(Quantize))))
    for number, step in steps:
        if not step.targets or any(matches(pattern, name) for pattern in step.targets):
            return number
    return None
