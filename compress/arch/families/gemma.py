"""The Gemma families."""

from dataclasses import replace
from typing import Any

from compress.arch.families.registry import family
from compress.arch.parts import SANDWICH_NORMS, Parts, activation_of, gain_of
from compress.arch.spec import (
    Attention,
    BlockSpec,
    DecoderSpec,
    Gguf,
    LayerInput,
    PerLayerEmbedding,
    Router,
    SideBySide,
)


@family("gemma")
def gemma(parts: Parts) -> DecoderSpec:
    parts.norm_offset = 1.0
    differences = {"biases": parts.config.attention_bias, "untied head": not parts.is_tied}
    return parts.decoder(parts.block, gguf=Gguf("gemma", "gelu_tanh", differences=differences))


@family("gemma2")
def gemma2(parts: Parts) -> DecoderSpec:
    parts.norm_offset, config = 1.0, parts.config

    def block(layer: Any) -> BlockSpec:
        # transformers caps the scores with every attention but SDPA.
        is_capped = config._attn_implementation != "sdpa"
        softcap = layer.self_attn.attn_logit_softcapping if is_capped else None
        mixer = parts.attention(layer.self_attn, softcap=softcap)
        return parts.block(layer, mixer, norms=SANDWICH_NORMS)

    caps = ("attn_logit_softcapping", "final_logit_softcapping")
    differences = {
        "untied head": not parts.is_tied,
        "lack of soft caps": not all(getattr(config, cap) for cap in caps),
    }
    gguf = _gemma_gguf(parts, "gemma2", caps, differences, depth_of_27b=46)
    return parts.decoder(block, logit_softcap=config.final_logit_softcapping, gguf=gguf)


@family("gemma3_text")
def gemma3(parts: Parts) -> DecoderSpec:
    parts.norm_offset = 1.0

    def block(layer: Any) -> BlockSpec:
        rope = parts.rope(layer.self_attn.layer_type)
        mixer = parts.attention(layer.self_attn, rope=rope, sees_whole_images=True)
        return parts.block(layer, mixer, norms=SANDWICH_NORMS)

    gguf = _gemma_gguf(parts, "gemma3", ("final_logit_softcapping",), {}, depth_of_27b=62)
    return parts.decoder(block, logit_softcap=parts.config.final_logit_softcapping, gguf=gguf)


def _gemma_gguf(
    parts: Parts, name: str, caps: tuple[str, ...], differences: dict[str, bool], depth_of_27b: int
) -> Gguf:
    """llama.cpp knows the 27B by its depth, and scales its scores by another width."""
    config, width = parts.config, parts.config.head_dim
    if len(parts.layers) == depth_of_27b:
        width = config.hidden_size // config.num_attention_heads
    differences["query_pre_attn_scalar"] = config.query_pre_attn_scalar != width
    differences["biases"] = config.attention_bias
    settings = {cap: float(getattr(config, cap)) for cap in caps if getattr(config, cap)}
    return Gguf(name, "gelu_tanh", slides=True, settings=settings, differences=differences)


@family("gemma4_text")
def gemma4(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        layer_input = None
        if layer.hidden_size_per_layer_input:
            gate, down = map(parts.name, (layer.per_layer_input_gate, layer.per_layer_projection))
            norm = parts.norm(layer.post_per_layer_input_norm)
            layer_input = LayerInput(gate, down, norm, activation_of(layer))
        whole = parts.block(
            layer,
            _gemma4_attention(parts, layer.self_attn),
            _side_by_side(parts, layer) if layer.enable_moe_block else None,
            SANDWICH_NORMS,
            layer_input=layer_input,
            output_scale=f"{parts.name(layer)}.layer_scalar",
        )
        return replace(whole, before_mlp=None) if layer.enable_moe_block else whole

    body, per_layer = parts.body, None
    if body.hidden_size_per_layer_input:
        per_layer = PerLayerEmbedding(
            embedding=parts.name(body.embed_tokens_per_layer),
            embedding_gain=gain_of(body.embed_tokens_per_layer),
            projection=parts.name(body.per_layer_model_projection),
            projection_gain=body.per_layer_model_projection_scale,
            norm=parts.norm(body.per_layer_projection_norm),
            gain=body.per_layer_input_scale,
        )
    softcap = parts.config.final_logit_softcapping
    spec = parts.decoder(block, logit_softcap=softcap, per_layer_embedding=per_layer)
    return replace(spec, gguf=_gemma4_gguf(parts, spec.attentions))


def _gemma4_gguf(parts: Parts, attentions: list[Attention]) -> Gguf:
    """llama.cpp shares the last two caches, of which the first must be the sliding one."""
    config, own = parts.config, sum(each.shares is None for each in attentions)
    width = next((each for each in attentions if each.window), attentions[0]).head_dim
    settings = {
        "attention.shared_kv_layers": len(attentions) - own,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input or 0,
        "attention.key_length_swa": width,
        "attention.value_length_swa": width,
        "rope.dimension_count_swa": width,
        "final_logit_softcapping": float(config.final_logit_softcapping or 0),
    }
    differences = {
        "biases": config.attention_bias,
        "num_kv_shared_layers": own < 2
        or any(each.shares != own - 1 - bool(each.window) for each in attentions[own:]),
        "RoPE": config.rope_parameters["full_attention"]["rope_type"] != "proportional",
        "vocab_size_per_layer_input": bool(config.hidden_size_per_layer_input)
        and config.vocab_size_per_layer_input != config.vocab_size,
    }
    return Gguf(
        "gemma4", "gelu_tanh", slides="anywhere", settings=settings, differences=differences
    )


def _gemma4_attention(parts: Parts, module: Any) -> Attention:
    sees_images = module.is_sliding and parts.config.use_bidirectional_attention == "vision"
    rope = parts.rope(module.layer_type)
    attention = parts.attention(module, rope=rope, sees_whole_images=sees_images)
    if not module.is_kv_shared_layer:
        return replace(attention, keys_are_values=module.v_proj is None)
    source = next(
        other
        for other in (layer.self_attn for layer in parts.layers)
        if other.store_full_length_kv and other.layer_type == module.layer_type
    )
    return replace(attention, shares=source.layer_idx, kv_heads=parts.attention(source).kv_heads)


def _side_by_side(parts: Parts, layer: Any) -> SideBySide:
    gate = parts.name(layer.router)
    top_k = parts.config.top_k_experts
    router = Router(parts.name(layer.router.proj), top_k, expert_scales=f"{gate}.per_expert_scale")
    return SideBySide(
        dense=parts.mlp(layer.mlp),
        experts=parts.experts(layer.experts, router),
        before_dense=parts.norm(layer.pre_feedforward_layernorm),
        after_dense=parts.norm(layer.post_feedforward_layernorm_1),
        before_router=replace(parts.norm(layer.router.norm), module=gate, parameter="scale"),
        before_experts=parts.norm(layer.pre_feedforward_layernorm_2),
        after_experts=parts.norm(layer.post_feedforward_layernorm_2),
    )
