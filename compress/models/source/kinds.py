"""Which class a model is, and what it takes as input."""

from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from compress.errors import CompressError
from compress.formats import Tensors

# None stands for the class that AutoModelForCausalLM chooses, which may be the model's own code.
ModelClass = type[PreTrainedModel] | None

TEXT, IMAGES, AUDIO = "text", "images", "audio"
OTHER = "other inputs"
INPUTS = {"input_ids": TEXT, "pixel_values": IMAGES, "input_features": AUDIO, "input_values": AUDIO}
PROBE_TOKENS = 4
PROBE_SAMPLES = 4000  # A quarter of a second of sound.


def class_of(config: PreTrainedConfig) -> ModelClass:
    """The class that the config names, so that no head or tower is left out."""
    name = next(iter(config.architectures or ()), "")
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    # A decoder that was saved without its head still has one, if that is tied to its embedding.
    has_tied_head = (
        name.endswith("Model")
        and causal_class_name(config) is not None
        and getattr(config, "tie_word_embeddings", False)
    )
    if causal and (name == causal or name.endswith("ForCausalLM") or has_tied_head):
        return None
    if not name and config.model_type == "timm_wrapper" and config.num_labels:
        name = "TimmWrapperForImageClassification"
    if not (name or causal):
        name = str(modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type))
    return known_class(name) if not hasattr(config, "auto_map") or causal else None


def causal_class_name(config: PreTrainedConfig) -> str | None:
    """The family's causal language model, if the family is one of plain decoders."""
    family = config.model_type
    if (
        family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        or family in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        or getattr(config, "is_encoder_decoder", False)
    ):
        return None
    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)


def class_named(name: str | None) -> ModelClass:
    """The class that a manifest names. An unknown one is an error."""
    if name is not None and known_class(name) is None:
        raise CompressError(f"transformers has no model class {name[:80]}: upgrade it")
    return None if name is None else known_class(name)


def known_class(name: str) -> ModelClass:
    """The model class of this name in transformers, or None."""
    found = getattr(transformers, name, None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


def check_class(model: PreTrainedModel) -> None:
    """Refuses a model whose config names a head that it lacks."""
    classes = model.config.architectures or []
    if classes and not any(
        name == type(model).__name__ or name.endswith(("ForCausalLM", "Generation", "Model"))
        for name in classes
    ):
        raise CompressError(f"transformers has no model class {classes[0]}: upgrade it")


def input_kind(model: PreTrainedModel) -> str:
    """Whether the model takes text, images, audio or other inputs."""
    return INPUTS.get(str(model.main_input_name), OTHER)


def known_input_kind(model: PreTrainedModel) -> str:
    """As `input_kind`, for a caller that must make the inputs."""
    if (kind := input_kind(model)) == OTHER:
        raise CompressError(
            f"{type(model).__name__} takes {model.main_input_name}: "
            "give a model of text, images or audio, or compress it with --entropy alone"
        )
    return kind


def continues_text(model: PreTrainedModel) -> bool:
    """Whether it is a causal language model, perhaps with towers for other inputs."""
    return (
        model.can_generate() and model.main_input_name == "input_ids" and not has_two_stacks(model)
    )


def no_language_model(name: object) -> CompressError:
    """The error for a model that is asked to continue text, and can't."""
    return CompressError(f"{name} is no causal language model: run it with compress.load instead")


def has_recurrent_layers(model: PreTrainedModel) -> bool:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return any(kind in ("linear_attention", "hybrid") for kind in kinds)


def has_two_stacks(model: PreTrainedModel) -> bool:
    """Whether it has both an encoder and a decoder."""
    is_decoder_alone = type(model).__name__.endswith("ForCausalLM")
    return bool(getattr(model.config, "is_encoder_decoder", False)) and not is_decoder_alone


def probe_inputs(model: PreTrainedModel) -> Tensors:
    """A small input that reaches every block."""
    config, name, kind = model.config, model.main_input_name, known_input_kind(model)
    ids = torch.zeros(1, PROBE_TOKENS, dtype=torch.long)
    if kind == TEXT:
        main = ids.clone()
        # The classifiers of BART and T5 read the state of the end token, so there must be one.
        if has_two_stacks(model) and isinstance(end := getattr(config, "eos_token_id", None), int):
            main[0, -1] = end
    elif kind == IMAGES:
        config = getattr(config, "encoder", config)
        stated = (getattr(config, "pretrained_cfg", None) or {}).get("input_size")  # By timm.
        side: Any = stated[1:] if stated else getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        main = torch.zeros(1, getattr(config, "num_channels", 3), *sides)
    elif name == "input_features":
        frames = 2 * getattr(config, "max_source_positions", 8)
        main = torch.zeros(1, getattr(config, "num_mel_bins", 80), frames)
    else:
        main = torch.zeros(1, PROBE_SAMPLES)
    return {name: main, "decoder_input_ids": ids} if has_two_stacks(model) else {name: main}
