"""A vision tower as llama.cpp's `mmproj` file, which it loads beside the language model."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gguf
import torch

from compress.checkpoint.reader import ModelReader
from compress.errors import CompressError
from compress.exporters.gguf.tensors import Tensor
from compress.exporters.gguf.towers import TOWERS, Edit, Settings, Tower
from compress.exporters.gguf.writing import write_file
from compress.formats import TensorSpec
from compress.models.source import hub

# Operators other than matmuls read these, and don't take BF16.
EXACT = re.compile(r"patch_embd|position_embd")
ACTIVATIONS = {"gelu_pytorch_tanh": "use_gelu", "silu": "use_silu"}


class Projector:
    """The contents of an `mmproj` file. Its matrices keep the source's dtype."""

    def __init__(self, reader: ModelReader, tower: Tower) -> None:
        self._reader, self._tower = reader, tower
        prefixes = tuple(f"model.{module}." for module in tower.modules)
        # SigLIP's pooling head is never run.
        names = [
            name for name in reader.names if name.startswith(prefixes) and ".head." not in name
        ]
        vision = reader.skeleton.config.vision_config
        # Qwen3-VL numbers the mergers of its inner outputs in turn, and llama.cpp by their blocks.
        self._renames = {
            rf"^visual\.deepstack_merger_list\.{index}\.(linear_)?": f"v.deepstack.{block}."
            for index, block in enumerate(getattr(vision, "deepstack_visual_indexes", None) or ())
        } | dict(tower.renames)
        activation = getattr(vision, "hidden_act", None) or vision.hidden_activation
        if activation not in ACTIVATIONS:
            raise CompressError(f"llama.cpp has no tower with {activation}: use --format dense")
        self._activation = ACTIVATIONS[activation]
        self.tensors = [tensor for name in names for tensor in self._converted(name)]
        self._settings = self._vision_settings()

    @staticmethod
    def of(reader: ModelReader) -> "Projector | None":
        """The model's tower, if it has one of a kind that llama.cpp runs."""
        config = reader.skeleton.config
        tower = TOWERS.get(config.model_type)
        if tower is None or getattr(config, "vision_config", None) is None:
            return None
        return Projector(reader, tower)

    def write(self, path: Path) -> None:
        general = {gguf.Keys.General.TYPE: gguf.GGUFType.MMPROJ}
        kinds = {
            "has_vision_encoder": True,
            "projector_type": self._tower.projector,
            self._activation: True,
        }
        settings = kinds | {f"vision.{key}": value for key, value in self._settings.items()}
        entries = general | {f"clip.{key}": value for key, value in settings.items()}
        write_file(path, "clip", entries, self.tensors)

    def _converted(self, source: str) -> Iterator[Tensor]:
        name, stored = source.removeprefix("model."), self._reader.spec(source)
        for pattern, replacement in self._renames.items():
            name = re.sub(pattern, replacement, name)
        part = next((part for part in self._tower.edits if part in name), name)
        for replacement, edit in self._tower.edits.get(part, {name: torch.atleast_1d}).items():
            example = edit(torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
            is_exact = example.ndim != 2 or EXACT.search(name)
            spec = TensorSpec(tuple(example.shape), torch.float32 if is_exact else example.dtype)
            yield Tensor.plain(
                name.replace(part, replacement), spec, partial(self._read, source, edit)
            )

    def _read(self, source: str, edit: Edit) -> torch.Tensor:
        return edit(self._reader.tensor(source))

    def _vision_settings(self) -> Settings:
        config = self._reader.skeleton.config
        vision, stated = config.vision_config, _preprocessing(self._reader.folders)
        mean, deviation = self._tower.pixels
        return self._tower.settings(config) | {
            "projection_dim": config.get_text_config().hidden_size,
            "patch_size": vision.patch_size,
            "embedding_length": vision.hidden_size,
            "feed_forward_length": vision.intermediate_size,
            "block_count": getattr(vision, "depth", None) or vision.num_hidden_layers,
            "attention.head_count": getattr(vision, "num_heads", None)
            or vision.num_attention_heads,
            "image_mean": _by_colour(stated.get("image_mean", mean)),
            "image_std": _by_colour(stated.get("image_std", deviation)),
        }


def _preprocessing(folders: list[Path]) -> Settings:
    """The image processor's settings, which have a file of their own or are in the processor's."""
    for folder in folders:
        for name in ("processor_config.json", "preprocessor_config.json"):
            content = hub.read_json(folder / name) if (folder / name).is_file() else {}
            if "image_mean" in (stated := content.get("image_processor", content)):
                return dict(stated)
    return {}


def _by_colour(value: float | list[float]) -> list[float]:
    return torch.tensor(value, dtype=torch.float32).expand(3).tolist()
