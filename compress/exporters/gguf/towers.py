"""The vision towers that llama.cpp runs: its names for their tensors, and their settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from compress.errors import CompressError

Settings = dict[str, Any]
Edit = Callable[[torch.Tensor], torch.Tensor]

QWEN_WINDOW = 112  # In pixels. llama.cpp takes it for granted.


@dataclass(frozen=True)
class Tower:
    """One kind of tower.

    Attributes:
        projector: llama.cpp's name for it.
        modules: The modules of the model that it consists of.
        renames: Patterns in tensors' names and what they become, which apply one after another.
        settings: Gives its entries under `clip.vision` from the model's config.
        edits: By a part of a new name: the tensors that are made of it, by what replaces the part.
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


def _windowed_qwen_settings(config: Any) -> Settings:
    vision = config.vision_config
    period = vision.fullatt_block_indexes[0] + 1
    is_regular = list(vision.fullatt_block_indexes) == [*range(period - 1, vision.depth, period)]
    if not is_regular or vision.window_size != QWEN_WINDOW:
        raise CompressError("llama.cpp has no tower with these windows: use --format dense")
    return {"image_size": 560, "attention.layer_norm_epsilon": 1e-6, "n_wa_pattern": period}


def _third(index: int) -> Edit:
    return lambda fused: fused.chunk(3)[index]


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
        "soft_emb_norm": {"soft_emb_norm": lambda weight: weight.float() + 1},
        "projection": {"projection": torch.Tensor.float},  # It is transposed as it runs.
    },
)
QWEN_NAMES = {
    r"^visual\.merger\.(norm|ln_q)": "v.post_ln",
    r"^visual\.merger\.(linear_fc1|mlp\.0)": "mm.0",
    r"^visual\.merger\.(linear_fc2|mlp\.2)": "mm.2",
    r"^visual\.": "v.",
    r"patch_embed\.proj": "patch_embd",
    "pos_embed": "position_embd",
    "blocks": "blk",
    r"norm(\d)": r"ln\1",
    r"attn\.qkv": "attn_qkv",
    r"attn\.proj": "attn_out",
    r"mlp\.linear_fc1": "ffn_up",
    r"mlp\.linear_fc2": "ffn_down",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
}
# A patch spans two frames, and llama.cpp has a convolution for each.
FRAMES: dict[str, dict[str, Edit]] = {
    "patch_embd.weight": {
        "patch_embd.weight": lambda weight: weight[:, :, 0],
        "patch_embd.weight.1": lambda weight: weight[:, :, 1],
    }
}
QWEN_2_5 = Tower(
    "qwen2.5vl_merger",
    ("visual",),
    QWEN_NAMES,
    _windowed_qwen_settings,
    FRAMES | {"qkv": {part: _third(index) for index, part in enumerate("qkv")}},
)
QWEN_3 = Tower("qwen3vl_merger", ("visual",), QWEN_NAMES, _qwen_settings, FRAMES)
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
    {"patch_embd": {"patch_embd": _as_convolution}},
    pixels=(0.0, 1.0),
)
TOWERS = {"gemma3": GEMMA_3, "gemma4": GEMMA_4, "qwen2_5_vl": QWEN_2_5}
TOWERS |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QWEN_3)
