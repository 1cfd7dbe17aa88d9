"""A vision tower as llama.cpp's `mmproj` file, which it loads beside the language model."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch

from compress.checkpoint.reader import ModelReader
from compress.errors import CompressError
from compress.exporters.gguf.tensors import FLOATS, Tensor
from compress.exporters.gguf.writing import write_file
from compress.formats import TensorSpec
from compress.models.source import hub

Settings = dict[str, Any]
Edit = Callable[[torch.Tensor], torch.Tensor]

# Operators other than matmuls read these, and don't take BF16.
EXACT = re.compile(r"patch_embd|position_embd|soft_emb_norm")


@dataclass(frozen=True)
class Tower:
    """One kind of tower.

    Attributes:
        projector: llama.cpp's name for it.
        modules: The modules of the model that it consists of.
        renames: Patterns in tensors' names and what they become, which apply one after another.
        settings: Gives its entries under `clip.vision` from the model's config.
        edits: By a tensor's new name: the tensors that are made of it, by the ends of their names.
        pixels: The mean and the deviation of pixels, if the preprocessor states none.
    """

    projector: str
    modules: tuple[str, ...]
    renames: Mapping[str, str]
    settings: Callable[[Any], Settings]
    edits: Mapping[str, Mapping[str, Edit]]
    pixels: tuple[float, float] = (0.5, 0.5)


def _siglip_settings(config: Any) -> Settings:
    vision = config.vision_config
    patches = vision.image_size // vision.patch_size
    return {
        "image_size": vision.image_size,
        "attention.layer_norm_epsilon": float(vision.layer_norm_eps),
        "projector.scale_factor": patches // math.isqrt(config.mm_tokens_per_image),
    }


def _qwen_settings(config: Any) -> Settings:
    vision = config.vision_config
    return {
        "image_size": math.isqrt(vision.num_position_embeddings) * vision.patch_size,
        "attention.layer_norm_epsilon": 1e-6,
        "spatial_merge_size": vision.spatial_merge_size,
    }


def _gemma4_settings(config: Any) -> Settings:
    return {
        "image_size": 224,  # Images keep their own shape, but llama.cpp wants the entry.
        "attention.layer_norm_epsilon": float(config.vision_config.rms_norm_eps),
        "projector.scale_factor": config.vision_config.pooling_kernel_size,
    }


def _as_convolution(weight: torch.Tensor) -> torch.Tensor:
    """A matrix over flattened patches, as [outputs, colours, height, width]."""
    side = math.isqrt(weight.shape[1] // 3)
    return weight.view(-1, side, side, 3).permute(0, 3, 1, 2)


ATTENTION = {r"self_attn\.([qkv])_proj": r"attn_\1", r"self_attn\.(o|out)_proj": "attn_out"}
GEMMA_3 = Tower(
    "gemma3",
    ("vision_tower", "multi_modal_projector"),
    {
        r"^vision_tower\.(vision_model\.)?": "v.",
        r"embeddings\.(patch|position)_embedding": r"\1_embd",
        r"encoder\.layers": "blk",
        "layer_norm": "ln",
        "post_layernorm": "post_ln",
        r"mlp\.fc1": "ffn_up",
        r"mlp\.fc2": "ffn_down",
        r"^multi_modal_projector\.mm_": "mm.",
        "_weight$": ".weight",
    }
    | ATTENTION,
    _siglip_settings,
    {
        "mm.soft_emb_norm.weight": {"": lambda weight: weight.float() + 1},
        "mm.input_projection.weight": {"": torch.Tensor.float},  # It is transposed as it runs.
    },
)
QWEN = Tower(
    "qwen3vl_merger",
    ("visual",),
    {
        r"^visual\.merger\.norm": "v.post_ln",
        r"^visual\.merger\.linear_fc1": "mm.0",
        r"^visual\.merger\.linear_fc2": "mm.2",
        r"^visual\.": "v.",
        r"patch_embed\.proj": "patch_embd",
        "pos_embed": "position_embd",
        "blocks": "blk",
        r"norm(\d)": r"ln\1",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
        r"mlp\.linear_fc1": "ffn_up",
        r"mlp\.linear_fc2": "ffn_down",
    },
    _qwen_settings,
    # A patch spans two frames, and llama.cpp has a convolution for each.
    {"v.patch_embd.weight": {"": lambda w: w[:, :, 0], ".1": lambda w: w[:, :, 1]}},
)
GEMMA_4 = Tower(
    "gemma4v",
    ("vision_tower", "embed_vision"),
    {
        r"^vision_tower\.": "v.",
        r"patch_embedder\.input_proj": "patch_embd",
        r"patch_embedder\.position_embedding_table": "position_embd.weight",
        r"encoder\.layers": "blk",
        r"\.linear\.": ".",
        r"self_attn\.([qk])_norm": r"attn_\1_norm",
        r"mlp\.(gate|up|down)_proj": r"ffn_\1",
        "input_layernorm": "ln1",
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
        r"^embed_vision\.embedding_projection": "mm.input_projection",
    }
    | ATTENTION,
    _gemma4_settings,
    {"v.patch_embd.weight": {"": _as_convolution}},
    pixels=(0.0, 1.0),
)
TOWERS = {"gemma3": GEMMA_3, "gemma4": GEMMA_4, "qwen3_5": QWEN, "qwen3_5_moe": QWEN}


class Projector:
    """The contents of an `mmproj` file. Its matrices keep the source's dtype."""

    def __init__(self, reader: ModelReader, tower: Tower) -> None:
        self._reader, self._tower = reader, tower
        prefixes = tuple(f"model.{module}." for module in tower.modules)
        # SigLIP's pooling head is never run.
        names = [
            name for name in reader.names if name.startswith(prefixes) and ".head." not in name
        ]
        self._tensors = [tensor for name in names for tensor in self._converted(name)]
        self._settings = self._vision_settings()

    @staticmethod
    def of(reader: ModelReader) -> "Projector | None":
        """The model's tower, if it has one of a kind that llama.cpp runs."""
        config = reader.skeleton.config
        tower = TOWERS.get(config.model_type)
        if tower is None or getattr(config, "vision_config", None) is None:
            return None
        return Projector(reader, tower)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    @property
    def type(self) -> str:
        """That of the blocks' matrices, such as "BF16"."""
        return next(t.type.name for t in self._tensors if t.name == "v.blk.0.ffn_up.weight")

    def write(self, path: Path) -> None:
        general = {gguf.Keys.General.TYPE: gguf.GGUFType.MMPROJ}
        kinds = {
            "has_vision_encoder": True,
            "projector_type": self._tower.projector,
            "use_gelu": True,
        }
        settings = kinds | {f"vision.{key}": value for key, value in self._settings.items()}
        entries = general | {f"clip.{key}": value for key, value in settings.items()}
        write_file(path, "clip", entries, self._tensors)

    def _converted(self, source: str) -> Iterator[Tensor]:
        name, stored = source.removeprefix("model."), self._reader.spec(source)
        for pattern, replacement in self._tower.renames.items():
            name = re.sub(pattern, replacement, name)
        for ending, edit in self._tower.edits.get(name, {"": torch.atleast_1d}).items():
            example = edit(torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
            is_exact = example.ndim != 2 or EXACT.search(name) or example.dtype not in FLOATS
            spec = TensorSpec(tuple(example.shape), torch.float32 if is_exact else example.dtype)
            yield Tensor.plain(name + ending, spec, partial(self._read, source, edit))

    def _read(self, source: str, edit: Edit) -> torch.Tensor:
        return edit(self._reader.tensor(source))

    def _vision_settings(self) -> Settings:
        config = self._reader.skeleton.config
        vision, stated = config.vision_config, _preprocessing(self._reader.folders)
        activation = getattr(vision, "hidden_act", None) or vision.hidden_activation
        if activation != "gelu_pytorch_tanh":
            raise CompressError(f"llama.cpp has no tower with {activation}: use --format dense")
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
