"""MLX, which mlx-lm and LM Studio run on Apple's chips."""

import shlex
from pathlib import Path
from typing import ClassVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.checkpoint.reader import ModelReader
from compress.errors import CompressError
from compress.exporters.card import Usage
from compress.exporters.experts import mixtures
from compress.exporters.exporter import Exporter, Formats
from compress.exporters.folder import refuse_transposed_layers, write_folder
from compress.exporters.mlx.contents import EXPERT_MODULES, contents
from compress.exporters.mlx.layers import BITS, GROUP_SIZES, added_bytes, settings_of
from compress.formats import Format
from compress.models.source.kinds import continues_text
from compress.recipe.recipe import MLX


class Mlx(Exporter):
    name = MLX
    schemes = tuple(f"W{bits}A16_ASYM" for bits in (4, 2, 3, 5, 6, 8))
    released = tuple(f"W{bits}A16_ASYM" for bits in (3, 4, 6, 8))
    menu: ClassVar = [
        {"scheme": f"W{bits}A16_ASYM", "group_size": size} for bits in BITS for size in GROUP_SIZES
    ]

    def holds(self, format: Format) -> bool:
        return settings_of(format) is not None

    def added_bytes(self, format: Format, dtype: torch.dtype) -> int:
        return added_bytes(format, dtype)

    def check_model(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
    ) -> None:
        refuse_transposed_layers(model, self.name)
        if not continues_text(model):
            raise CompressError("mlx-lm runs only causal language models: use --format dense")
        config = model.config.get_text_config()
        family = config.model_type
        if family == "granitemoehybrid" and config.mamba_n_groups > 1:
            raise CompressError(
                "mlx-lm would normalise this Granite's Mamba groups together, and so predict "
                "differently: use --format gguf or --format dense"
            )
        if any(mixtures(model)) and family not in EXPERT_MODULES:
            raise CompressError(
                f"the export does not know where mlx-lm keeps the experts of {family}: "
                "use --format dense"
            )

    def plain_modules(self, model: PreTrainedModel, formats: Formats, is_planned: bool) -> set[str]:
        """mlx-lm would transpose a part of this matrix of latent attention, and round it again."""
        return {name for name in formats if name.endswith(".kv_b_proj")}

    def usage(self, location: str) -> Usage:
        return Usage("mlx", {"mlx-lm": f"mlx_lm.chat --model {shlex.quote(location)}"})

    def label(self, scheme: str) -> str:
        return f"{scheme[1]}bit" if scheme in self.schemes else scheme

    def write(self, reader: ModelReader, packed: Formats, path: Path) -> Path:
        usage = self.usage(".")
        return write_folder(reader, path, self.name, usage, lambda: contents(reader, packed))
