"""Rotary positions as llama.cpp reads them: settings, and tensors of factors."""

from typing import TYPE_CHECKING, Any

import torch
from gguf import MODEL_TENSOR

from compress.arch.spec import Attention

if TYPE_CHECKING:
    from compress.exporters.gguf.architecture import Architecture

Settings = dict[str, Any]

# The architectures in which llama.cpp looks for a tensor of factors, for each such kind of RoPE.
TAKES_FACTORS = {"llama3": ("llama",), "longrope": ("phi3",), "proportional": ("gemma4",)}
KNOWN_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"}
KNOWN_KEYS |= {"original_max_position_embeddings", "mrope_section", "mrope_interleaved"}
USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
UNROTATED = 1e30  # As a divisor of a frequency.


def rope_settings(architecture: "Architecture") -> Settings:
    """The entries under `rope`."""
    if not architecture.spec.ropes:
        return {}
    rope, local = _parameters(architecture)
    settings: Settings = {"dimension_count": _rotated(architecture)}
    settings["freq_base"] = float(rope["rope_theta"])
    if local:
        if local["rope_type"] != "default":
            architecture.refuse(f"{local['rope_type']} RoPE in sliding layers")
        # llama.cpp reads the first, and Ollama's own engine the second.
        settings["freq_base_swa"] = settings["local.freq_base"] = float(local["rope_theta"])
    if sections := getattr(_rotary(architecture), "mrope_section", None):
        settings["dimension_sections"] = [*sections, 0]  # For time, height, width, and nothing.
    settings |= {f"scaling.{key}": value for key, value in _scaling(architecture, rope).items()}
    return {f"rope.{key}": value for key, value in settings.items()}


def rope_factors(architecture: "Architecture") -> dict[MODEL_TENSOR, torch.Tensor]:
    """What each frequency is divided by, for the kinds of RoPE that no setting describes."""
    rope = _parameters(architecture)[0] if architecture.spec.ropes else {}
    if rope.get("rope_type") == "longrope":
        return {
            MODEL_TENSOR.ROPE_FACTORS_LONG: torch.tensor(rope["long_factor"]),
            MODEL_TENSOR.ROPE_FACTORS_SHORT: torch.tensor(rope["short_factor"]),
        }
    if rope.get("rope_type") not in ("llama3", "proportional"):
        return {}
    width, rotary = _rotated(architecture), _rotary(architecture)
    plain = rope["rope_theta"] ** -(torch.arange(0, width, 2).double() / width)
    frequencies = getattr(rotary, "full_attention_inv_freq", None)
    factors = plain / (rotary.inv_freq if frequencies is None else frequencies)
    return {MODEL_TENSOR.ROPE_FREQS: factors.clamp(max=UNROTATED)}


def _parameters(architecture: "Architecture") -> tuple[Settings, Settings | None]:
    """Those of full attention, and those of sliding windows if they have their own."""
    both = architecture.config.rope_parameters
    return both.get("full_attention", both), both.get("sliding_attention")


def _rotated(architecture: "Architecture") -> int:
    """The channels of a head that llama.cpp rotates."""
    attention = architecture.attention
    if not isinstance(attention, Attention):
        return attention.rope_dim
    fraction = _parameters(architecture)[0].get("partial_rotary_factor", 1)
    return int(attention.head_dim * (fraction if architecture.family.partial_rope else 1))


def _rotary(architecture: "Architecture") -> Any:
    """A new rotary module, since the model's may have lost precision or be on meta."""
    module = architecture.model.get_submodule(architecture.spec.ropes[0].module)
    return type(module)(architecture.config)


def _scaling(architecture: "Architecture", rope: Settings) -> Settings:
    kind, name = rope["rope_type"], architecture.name
    original = {"original_context_length": rope.get("original_max_position_embeddings")}
    if kind == "default":
        return {}
    if name in TAKES_FACTORS.get(kind, ()):
        if kind != "longrope":
            return {}
        return original | {"attn_factor": float(_rotary(architecture).attention_scaling)}
    unusual = {
        key: value
        for key, value in rope.items()
        if key not in KNOWN_KEYS and value not in (None, USUAL_YARN.get(key))
    }
    settings = {"type": kind, "factor": float(rope.get("factor", 1))}
    if name == "gpt-oss" and unusual.pop("truncate", True) is False:
        settings["yarn_truncate"] = False
    if name == "deepseek2" and "mscale" in unusual and rope["mscale"] == rope.get("mscale_all_dim"):
        settings["yarn_log_multiplier"] = 0.1 * unusual.pop("mscale")
        del unusual["mscale_all_dim"]
    if kind not in ("linear", "yarn") or unusual:
        architecture.refuse(f"{kind} RoPE")
    return settings | (original if kind == "yarn" else {})
