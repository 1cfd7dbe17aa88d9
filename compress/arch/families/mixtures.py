"""Families whose blocks are attention and a mixture of experts."""

from dataclasses import replace
from typing import Any

from compress.arch.families.dense import granite, with_deepstack
from compress.arch.families.registry import family
from compress.arch.parts import Parts
from compress.arch.spec import (
    BlockSpec,
    Clamp,
    DecoderSpec,
    Experts,
    Gguf,
    LatentAttention,
    Unsupported,
)


@family("mixtral")
def mixtral(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        mixer = parts.attention(layer.self_attn, window=parts.config.sliding_window)
        return parts.block(layer, mixer, parts.mixture_or_mlp(layer.mlp))

    return parts.decoder(block, gguf=Gguf("llama", interleaved_rope=True))


@family("qwen2_moe")
def qwen2_moe(parts: Parts) -> DecoderSpec:
    differences = {"head_dim": parts.has_own_head_dim}
    gguf = Gguf("qwen2moe", needs_head=True, normalises_routing=False, differences=differences)
    return _mixture(parts, gguf)


@family("qwen3_moe")
def qwen3_moe(parts: Parts) -> DecoderSpec:
    return _mixture(parts, Gguf("qwen3moe", differences={"biases": parts.config.attention_bias}))


@family("qwen3_vl_moe_text")
def qwen3_vl_moe(parts: Parts) -> DecoderSpec:
    return _mixture(parts, with_deepstack(parts, "qwen3vlmoe"))


@family("olmoe")
def olmoe(parts: Parts) -> DecoderSpec:
    config = parts.config
    if config.clip_qkv is not None:
        raise Unsupported("it clips its queries, keys and values")
    differences = {
        "biases": config.attention_bias,
        "grouped queries": config.num_key_value_heads != config.num_attention_heads,
    }
    gguf = Gguf("olmoe", needs_head=True, normalises_routing=False, differences=differences)
    return _mixture(parts, gguf)


@family("granitemoe")
def granite_moe(parts: Parts) -> DecoderSpec:
    spec = granite(parts)
    return replace(spec, gguf=spec.gguf and replace(spec.gguf, architecture="granitemoe"))


@family("glm4_moe")
def glm4_moe(parts: Parts) -> DecoderSpec:
    gguf = Gguf(
        "glm4moe",
        partial_rope=True,
        normalises_routing=None,
        leading_dense_blocks=True,
        settings={"expert_shared_count": parts.config.n_shared_experts},
    )
    return _mixture(parts, gguf)


@family("gpt_oss")
def gpt_oss(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        attention, experts = layer.self_attn, layer.mlp.experts
        sinks = f"{parts.name(attention)}.sinks"
        mixer = parts.attention(attention, rope=parts.rope(repeats=False), sinks=sinks)
        clamp = Clamp(parts.config.swiglu_alpha, parts.config.swiglu_limit)
        router = parts.router(layer.mlp.router)
        mlp = Experts(router, parts.name(experts), experts.num_experts, clamp)
        return parts.block(layer, mixer, mlp)

    slides = [bool(layer.self_attn.sliding_window) for layer in parts.layers]
    differences = {
        "order of sliding layers": slides != [index % 2 == 0 for index in range(len(slides))],
        "lack of biases": not parts.config.attention_bias,
    }
    gguf = Gguf("gpt-oss", slides=True, needs_head=True, differences=differences)
    return parts.decoder(block, gguf=gguf)


@family("deepseek_v3", "glm4_moe_lite")
def deepseek_v3(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        module = layer.self_attn
        is_factored = module.q_proj is None
        mixer = LatentAttention(
            query=parts.name(module.q_a_proj if is_factored else module.q_proj),
            query_norm=parts.norm(module.q_a_layernorm) if is_factored else None,
            query_up=parts.name(module.q_b_proj) if is_factored else None,
            latent=parts.name(module.kv_a_proj_with_mqa),
            latent_norm=parts.norm(module.kv_a_layernorm),
            latent_up=parts.name(module.kv_b_proj),
            out=parts.name(module.o_proj),
            heads=module.num_heads,
            latent_dim=module.kv_lora_rank,
            rope_dim=module.qk_rope_head_dim,
            value_dim=module.v_head_dim,
            scale=module.scaling,
            rope=parts.rope(),
            interleaved_rope=bool(parts.config.rope_interleave),
        )
        return parts.block(layer, mixer, parts.mixture_or_mlp(layer.mlp))

    config = parts.config
    differences = {
        "biases": config.attention_bias,
        # llama.cpp takes any model of these depths for DeepSeek V2 Lite.
        "q_lora_rank": bool(config.q_lora_rank) and len(parts.layers) in (26, 27),
    }
    gguf = Gguf(
        "deepseek2",
        normalises_routing=None,
        leading_dense_blocks=True,
        settings={"expert_shared_count": config.n_shared_experts},
        differences=differences,
    )
    return parts.decoder(block, gguf=gguf)


def _mixture(parts: Parts, gguf: Gguf) -> DecoderSpec:
    return parts.decoder(
        lambda layer: parts.block(layer, mlp=parts.mixture_or_mlp(layer.mlp)), gguf=gguf
    )
