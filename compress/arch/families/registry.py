"""The list of families, and the description of a model by the one that it belongs to."""

from collections.abc import Callable

from transformers import PreTrainedConfig, PreTrainedModel

from compress.arch.parts import Parts
from compress.arch.spec import DecoderSpec, Unsupported

Family = Callable[[Parts], DecoderSpec]

FAMILIES: dict[str, Family] = {}
# Vision-language models that give their language model embeddings and positions, and do no more.
WITH_TOWERS = {"gemma3", "gemma4", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
WITH_TOWERS |= {"qwen3_5", "qwen3_5_moe"}


def is_listed(config: PreTrainedConfig) -> bool:
    """Whether a description covers all that the model does with its tokens."""
    is_known = config.model_type in FAMILIES or config.model_type in WITH_TOWERS
    return is_known and config.get_text_config().model_type in FAMILIES


def describe(model: PreTrainedModel) -> DecoderSpec:
    """Describes a causal language model, or the one inside a vision-language model.

    Args:
        model: A loaded model, packed or not, or a skeleton on the meta device.

    Raises:
        Unsupported: With the reason, if its family is not listed or its modules are unusual.
    """
    config = model.config.get_text_config()
    if config.model_type not in FAMILIES:
        raise Unsupported(f"there is no description of {config.model_type} blocks")
    if not model.can_generate():
        raise Unsupported("it is not a causal language model")
    is_bidirectional = getattr(config, "use_bidirectional_attention", False) in (True, "all")
    if is_bidirectional or not getattr(config, "is_causal", True):
        raise Unsupported("its attention is not causal")
    try:
        return FAMILIES[config.model_type](Parts(model))
    except AttributeError as error:
        raise Unsupported(f"its modules are not those of {config.model_type}: {error}") from error


def family(*model_types: str) -> Callable[[Family], Family]:
    def register(function: Family) -> Family:
        FAMILIES.update(dict.fromkeys(model_types, function))
        return function

    return register
