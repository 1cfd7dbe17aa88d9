"""What a model remembers of each token, and for how long, which caches and estimates go by.

A family with a description is read from that. Any other is read from its config.
"""

from typing import NamedTuple

from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from compress.arch.families import describe
from compress.arch.spec import Attention, LatentAttention, Mixer, Recurrent, Unsupported


class KVShape(NamedTuple):
    kv_heads: int
    head_dim: int
    window: int | None
    sides: int = 2  # Keys and values, or one latent that stands for both.

    @staticmethod
    def of(mixer: Mixer | None) -> "KVShape | None":
        """None if the mixer stores nothing for each token."""
        if isinstance(mixer, LatentAttention):
            return KVShape(1, mixer.latent_dim + mixer.rope_dim, None, sides=1)
        if isinstance(mixer, Attention) and mixer.shares is None:
            return KVShape(mixer.kv_heads, mixer.head_dim, mixer.window)
        return None


def kv_shapes(model: PreTrainedModel) -> list[KVShape | None]:
    """The keys that each layer stores. Without a description, all layers count as attention."""
    try:
        return list(map(KVShape.of, describe(model).mixers))
    except Unsupported:
        return _shapes_by_config(model.config.get_text_config(decoder=True))


def kv_bytes(model: PreTrainedModel, tokens: int, itemsize: int) -> int:
    """The size of an ordinary cache that keeps all of one sequence's tokens."""
    shapes = filter(None, kv_shapes(model))
    return itemsize * tokens * sum(s.sides * s.kv_heads * s.head_dim for s in shapes)


def attention_shapes(model: PreTrainedModel) -> list[KVShape]:
    """The keys that a quantized cache would hold. Raises `Unsupported` if there can be none."""
    if not keyless_mixers(model):
        check_stores_keys(model)
    if not (shapes := list(filter(None, kv_shapes(model)))):
        raise Unsupported("none of its layers attends")
    return shapes


def keyless_mixers(model: PreTrainedModel) -> dict[int, Recurrent | None]:
    """The blocks of a described hybrid that don't attend, by their indices."""
    try:
        mixers = describe(model).mixers
    except Unsupported:
        return {}
    return {i: mixer for i, mixer in enumerate(mixers) if isinstance(mixer, Recurrent | None)}


def check_stores_keys(model: PreTrainedModel) -> None:
    """Raises `Unsupported` unless every layer attends to keys and values of its own."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or not model.can_generate():
        raise Unsupported("it is not a causal language model")
    if getattr(config, "kv_lora_rank", None):
        raise Unsupported("its latent attention stores no keys and values")
    if getattr(config, "num_kv_shared_layers", 0):
        raise Unsupported("its layers share keys")
    if getattr(config, "attention_chunk_size", None):
        raise Unsupported("its attention is in chunks")
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    if kinds - {DynamicLayer, DynamicSlidingWindowLayer} or getattr(model, "_is_stateful", False):
        raise Unsupported("it has recurrent layers, or others without keys and values of their own")


def _shapes_by_config(config: PreTrainedConfig) -> list[KVShape | None]:
    heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    layers = DynamicCache(config=config).layers
    return [KVShape(kv_heads, head_dim, getattr(layer, "sliding_window", None)) for layer in layers]
