"""Families whose blocks are attention and a dense MLP."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from compress.arch.families.registry import family
from compress.arch.parts import POST_NORMS, Parts, gain_of
from compress.arch.spec import BlockSpec, DecoderSpec, Gguf


@family("llama")
def llama(parts: Parts) -> DecoderSpec:
    return parts.decoder(parts.block, gguf=Gguf("llama", interleaved_rope=True))


@family("mistral")
def mistral(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        mixer = parts.attention(layer.self_attn, window=parts.config.sliding_window)
        return parts.block(layer, mixer)

    return parts.decoder(block, gguf=Gguf("llama", interleaved_rope=True))


@family("phi3")
def phi3(parts: Parts) -> DecoderSpec:
    differences = {"head_dim": parts.has_own_head_dim}
    return replace(mistral(parts), gguf=Gguf("phi3", partial_rope=True, differences=differences))


@family("qwen2")
def qwen2(parts: Parts) -> DecoderSpec:
    differences = {"head_dim": parts.has_own_head_dim}
    return parts.decoder(parts.block, gguf=Gguf("qwen2", differences=differences))


@family("qwen3")
def qwen3(parts: Parts) -> DecoderSpec:
    differences = {"biases": parts.config.attention_bias}
    return parts.decoder(parts.block, gguf=Gguf("qwen3", differences=differences))


@family("granite")
def granite(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        mlp = None
        if mixture := getattr(layer, "block_sparse_moe", None):
            mlp = parts.experts(mixture.experts, parts.router(mixture.router))
        return parts.block(layer, mlp=mlp, residual_gain=layer.residual_multiplier)

    return with_multipliers(parts, block, Gguf("granite", interleaved_rope=True))


def with_multipliers(parts: Parts, block: Callable[[Any], BlockSpec], gguf: Gguf) -> DecoderSpec:
    """A decoder that scales its embeddings and logits, as all of Granite's do."""
    config = parts.config
    settings = {
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "attention.scale": float(config.attention_multiplier),
        "logit_scale": float(config.logits_scaling),
    }
    return parts.decoder(
        block,
        embedding_gain=gain_of(parts.embedding) * parts.body.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
        gguf=replace(gguf, settings={**gguf.settings, **settings}),
    )


@family("smollm3")
def smollm3(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        rope = parts.rope() if layer.self_attn.use_rope else None
        return parts.block(layer, parts.attention(layer.self_attn, rope=rope))

    rotates = [bool(layer.self_attn.use_rope) for layer in parts.layers]
    differences = {
        "layers without RoPE": rotates != [index % 4 != 3 for index in range(len(rotates))],
        "biases": parts.config.attention_bias or parts.config.mlp_bias,
    }
    gguf = Gguf("smollm3", interleaved_rope=True, differences=differences)
    return parts.decoder(block, gguf=gguf)


@family("olmo2")
def olmo2(parts: Parts) -> DecoderSpec:
    differences = {"biases": parts.config.attention_bias, "head_dim": parts.has_own_head_dim}
    return parts.decoder(
        lambda layer: parts.block(layer, norms=POST_NORMS),
        gguf=Gguf("olmo2", differences=differences, needs_head=True),
    )


@family("qwen2_5_vl_text")
def qwen2_5_vl(parts: Parts) -> DecoderSpec:
    differences = {"head_dim": parts.has_own_head_dim}
    return parts.decoder(parts.block, gguf=Gguf("qwen2vl", differences=differences))


@family("qwen3_vl_text")
def qwen3_vl(parts: Parts) -> DecoderSpec:
    return parts.decoder(parts.block, gguf=with_deepstack(parts, "qwen3vl"))


def with_deepstack(parts: Parts, architecture: str) -> Gguf:
    """Qwen3-VL's tower also adds some of its blocks' outputs to the decoder's first blocks."""
    tower = getattr(parts.model.config, "vision_config", None)
    settings = {"n_deepstack_layers": len(tower.deepstack_visual_indexes) if tower else 0}
    return Gguf(
        architecture, settings=settings, differences={"biases": parts.config.attention_bias}
    )
