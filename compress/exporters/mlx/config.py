"""A config's settings as mlx-lm spells them. Without these, it would take its own defaults."""

from typing import Any

from transformers import PreTrainedConfig

# mlx-lm knows these language models only as parts of a vision-language model.
WHOLE_TYPES = {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}
GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}


def older_keys(config: PreTrainedConfig) -> dict[str, Any]:
    """The entries to add to a language model's config."""
    keys = _rope_keys(config) | _family_keys(config)
    for name in ("num_experts", "num_local_experts"):
        if isinstance(count := getattr(config, name, None), int):
            keys[name] = count
    return keys


def _rope_keys(config: PreTrainedConfig) -> dict[str, Any]:
    if config.model_type == "gemma4_text":  # It is newer than the old spelling.
        return {}
    both = getattr(config, "rope_parameters", None) or {}
    rope, keys = both.get("full_attention", both), {}
    if "rope_theta" in rope:
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        is_scaled = rope["rope_type"] != "default"
        keys["rope_theta"] = rope["rope_theta"]
        keys["rope_scaling"] = scaling | {"type": rope["rope_type"]} if is_scaled else None
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if "sliding_attention" in both:
        keys["rope_local_base_freq"] = both["sliding_attention"]["rope_theta"]
        keys["sliding_window_pattern"] = _period(config)
    return keys


def _family_keys(config: PreTrainedConfig) -> dict[str, Any]:
    match config.model_type:
        case "qwen3_next" | "qwen3_5_text" | "qwen3_5_moe_text":
            return {"full_attention_interval": _period(config)}
        case "lfm2":
            return {"block_dim": config.hidden_size}
        case "granitemoehybrid":
            keys = {
                "layer_types": [GRANITE_LAYERS.get(each, each) for each in config.layer_types],
                "position_embedding_type": config.position_embedding_type or "nope",
            }
            is_dense = not config.num_local_experts
            return keys | (
                {"intermediate_size": config.shared_intermediate_size} if is_dense else {}
            )
        case "gemma4_text":
            full = config.per_layer_config[_period(config) - 1]
            return {
                "global_head_dim": full.head_dim,
                "num_global_key_value_heads": full.num_key_value_heads,
            }
    return {}


def _period(config: PreTrainedConfig) -> int:
    """The n for which every n-th block has full attention."""
    return [*config.layer_types, "full_attention"].index("full_attention") + 1
