"""Which models the native step covers, as far as a config and the formats tell."""

from collections.abc import Mapping

import torch
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from compress.formats import Format
from compress.kernels import cpu
from compress.kernels.base import has_kernels

# A list, because a short comparison can't see what a family does at long range.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class NotCovered(Exception):
    """The reason why a model runs module by module."""


def check_covered(config: PreTrainedConfig, formats: Mapping[str, Format]) -> None:
    if cpu.native is None:
        raise NotCovered("the CPU kernels were not built")
    check_family(config)
    for name, format in formats.items():
        if not has_kernels(format):
            raise NotCovered(f"{name} is {format.label}, which has no CPU kernel")


def check_family(config: PreTrainedConfig) -> None:
    if config.model_type not in FAMILIES:
        raise NotCovered(f"the native step has no description of {config.model_type} blocks")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        raise NotCovered("its attention is not causal")
    activation_of(ACT2FN[getattr(config, "hidden_activation", None) or config.hidden_act])


def why_not_covered(config: PreTrainedConfig, formats: Mapping[str, Format]) -> str | None:
    try:
        check_covered(config, formats)
    except NotCovered as reason:
        return str(reason)
    return None


def activation_of(function: torch.nn.Module) -> str:
    x = torch.linspace(-4, 4, 33, dtype=torch.float32, device="cpu")
    for name, known in ACTIVATIONS.items():
        if torch.allclose(function(x.clone()), known(x), atol=1e-5):
            return name
    raise NotCovered(f"the native step lacks its activation, {type(function).__name__}")
