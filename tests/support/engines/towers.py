"""Tiny vision-language models, and their inputs for an image that needs no resizing."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import tiny
import torch
import transformers

from engines import families

PATCH = 16
SIZES = {"hidden_size": 64, "intermediate_size": 96, "patch_size": PATCH, "initializer_range": 0.1}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}


def patches(pixels, merge=1, size=PATCH):
    """[patches, colours, height, width], with those that are merged next to each other."""
    cells = pixels.shape[-1] // size // merge
    grid = pixels.view(3, cells, merge, size, cells, merge, size)
    return grid.permute(1, 4, 2, 5, 0, 3, 6).flatten(0, 3)


def gemma3_inputs(pixels, is_image):
    return {"pixel_values": 2 * pixels[None] - 1, "token_type_ids": is_image}


def qwen_inputs(pixels, is_image, size=PATCH):
    frames = patches(2 * pixels - 1, 2, size)[:, :, None].expand(-1, -1, 2, -1, -1)
    side = pixels.shape[-1] // size
    grid = torch.tensor([[1, side, side]])
    return {
        "pixel_values": frames.flatten(1),
        "image_grid_thw": grid,
        "mm_token_type_ids": is_image,
    }


def gemma4_inputs(pixels, is_image):
    steps = torch.arange(pixels.shape[-1] // PATCH)
    return {
        "pixel_values": patches(pixels).permute(0, 2, 3, 1).flatten(1)[None],
        "image_position_ids": torch.cartesian_prod(steps, steps).flip(1)[None],
        "mm_token_type_ids": is_image,
    }


@dataclass(frozen=True)
class Kind:
    family: str
    vision: dict
    config: dict
    marks: tuple  # The tokens before an image, within it and after it.
    side: int
    tokens: int
    inputs: Callable
    text: dict = field(default_factory=dict)


QWEN = {"depth": 2, "num_heads": 2, "out_hidden_size": 256, "num_position_embeddings": 64}
QWEN_MARKS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
M_ROPE = families.M_ROPE | {"mrope_section": [12, 10, 10]}
QWEN_3_5 = Kind("qwen3_5_text", QWEN, {}, QWEN_MARKS, 128, 16, qwen_inputs)
QWEN_3_VL = replace(
    QWEN_3_5,
    family="qwen3_vl_text",
    vision=QWEN | {"deepstack_visual_indexes": [1]},
    text={"rope_parameters": M_ROPE},
)
# Older builds of llama.cpp let an image see itself in every layer, and transformers only in those
# that slide. They agree if no other comes before the last.
GEMMA_4_TEXT = {"layer_types": 3 * ["sliding_attention"] + ["full_attention"]}
GEMMA_4_TEXT |= {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 0}
GEMMA_4_TEXT |= {"pad_token_id": 0}  # llama.cpp takes it for granted.
KINDS = {
    "gemma3": Kind(
        "gemma3_text",
        LAYERS | {"image_size": 128, "vision_use_head": False},
        {"mm_tokens_per_image": 16},
        ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
        128,
        16,
        gemma3_inputs,
    ),
    "qwen3_5": QWEN_3_5,
    "qwen3_vl": QWEN_3_VL,
    "qwen3_vl_moe": replace(
        QWEN_3_VL,
        family="qwen3_vl_moe_text",
        text=QWEN_3_VL.text | families.SHARED | {"num_experts": 4},
    ),
    "qwen2_5_vl": replace(
        QWEN_3_5,
        family="qwen2_5_vl_text",
        vision=QWEN | {"fullatt_block_indexes": [1], "patch_size": 14},
        text={"rope_parameters": M_ROPE},
        side=224,
        tokens=64,
        inputs=partial(qwen_inputs, size=14),
    ),
    "gemma4": Kind(
        "gemma4_text",
        LAYERS
        | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 64}
        | {"use_clipped_linears": True, "standardize": True},
        {},
        ("<|image>", "<|image|>", "<image|>"),
        768,
        256,
        gemma4_inputs,
        GEMMA_4_TEXT,
    ),
}


def model_and_tokenizer(name):
    kind = KINDS[name]
    tokenizer = families.tokenizer(kind.family)
    tokenizer.add_tokens(list(kind.marks), special_tokens=True)
    start, image, _ = tokenizer.convert_tokens_to_ids(kind.marks)
    text = (
        tiny.COMMON
        | tiny.SETTINGS.get(kind.family, {})
        | families.settings(kind.family)
        | kind.text
    )
    config = transformers.AutoConfig.for_model(
        name,
        text_config=text | {"sliding_window": 512},
        vision_config=SIZES | kind.vision,
        **kind.config,
    )
    config.image_token_id, config.vision_start_token_id = image, start
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for key, tensor in model.state_dict().items():
            if tensor.ndim == 0:  # A bound on a projection's inputs or outputs.
                tensor.fill_(2 if key.endswith("max") else -2)
            elif tensor.ndim == 1 or not tensor.std():
                tensor.add_(0.1 * torch.randn_like(tensor))
        if name == "gemma4":  # Older builds of llama.cpp normalise after this, and not before.
            weight = model.model.embed_vision.embedding_projection.weight
            torch.nn.init.orthogonal_(weight, gain=(len(weight) / weight.shape[1]) ** 0.5)
    return families.calmed(model).eval(), tokenizer
