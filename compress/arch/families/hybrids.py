"""Families in which most blocks keep a state of fixed size, and only a few attend."""

import math
from dataclasses import replace
from typing import Any

from compress.arch.families.dense import with_multipliers
from compress.arch.families.registry import family
from compress.arch.parts import Parts
from compress.arch.spec import (
    BlockSpec,
    DecoderSpec,
    DenseMlp,
    Experts,
    GatedDeltaNet,
    Gguf,
    Mamba2,
    Mixer,
    Mlp,
    Recurrence,
    ShortConv,
    Unsupported,
)


@family("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
def qwen3_5(parts: Parts) -> DecoderSpec:
    parts.norm_offset = 1.0

    def block(layer: Any) -> BlockSpec:
        mixer: Mixer
        if hasattr(layer, "linear_attn"):
            mixer = _gated_delta_net(parts, layer.linear_attn)
        else:
            mixer = parts.attention(layer.self_attn, has_output_gate=True)
        return parts.block(layer, mixer, parts.mixture_or_mlp(layer.mlp))

    names = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}
    differences = {"biases": parts.config.attention_bias}
    gguf = Gguf(names[parts.config.model_type], partial_rope=True, differences=differences)
    return parts.decoder(block, gguf=gguf)


def _gated_delta_net(parts: Parts, module: Any) -> GatedDeltaNet:
    _check_silu(module)
    by_key_head = hasattr(module, "in_proj_qkvz")
    suffixes = ("qkvz", "ba") if by_key_head else ("qkv", "z", "b", "a")
    sizes = module.num_v_heads, module.num_k_heads, module.head_k_dim, module.head_v_dim
    return GatedDeltaNet(
        inputs=tuple(parts.name(getattr(module, f"in_proj_{suffix}")) for suffix in suffixes),
        convolution=parts.convolution(module.conv1d),
        recurrence=Recurrence(parts.name(module), *sizes),
        norm=replace(parts.norm(module.norm), offset=0.0),
        out=parts.name(module.out_proj),
        by_key_head=by_key_head,
    )


@family("lfm2", "lfm2_moe")
def lfm2(parts: Parts) -> DecoderSpec:
    def mlp(module: Any) -> Mlp:
        if not hasattr(module, "experts"):
            inputs = parts.name(module.w1), parts.name(module.w3)
            return DenseMlp(inputs, parts.name(module.w2), module.w2.in_features, "silu")
        gate = module.gate
        bias = f"{parts.name(module)}.expert_bias" if module.use_expert_bias else None
        router = parts.router(gate, scoring="sigmoid", scale=gate.routed_scaling_factor, bias=bias)
        return Experts(router, parts.name(module.experts), module.experts.num_experts, "silu")

    def block(layer: Any) -> BlockSpec:
        mixer = None
        if not layer.is_attention_layer:
            inputs, out = parts.name(layer.conv.in_proj), parts.name(layer.conv.out_proj)
            mixer = ShortConv(inputs, parts.convolution(layer.conv.conv), out)
        norms = {"before_mixer": "operator_norm", "before_mlp": "ffn_norm"}
        return parts.block(layer, mixer, mlp(layer.feed_forward), norms)

    config = parts.config
    differences = {"biases": config.conv_bias}
    if config.model_type == "lfm2":
        return parts.decoder(block, gguf=Gguf("lfm2", differences=differences))
    differences["routed_scaling_factor"] = config.routed_scaling_factor != 1
    differences["use_expert_bias"] = not config.use_expert_bias
    differences["norm_topk_prob"] = not config.norm_topk_prob
    gguf = Gguf(
        "lfm2moe", normalises_routing=None, leading_dense_blocks=True, differences=differences
    )
    return parts.decoder(block, gguf=gguf)


@family("granitemoehybrid")
def granite_4(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        mixer = None if layer.mamba is None else _mamba2(parts, layer.mamba)
        mlp: Mlp = parts.mlp(layer.shared_mlp)
        if mixture := layer.block_sparse_moe:
            mlp = parts.experts(mixture.experts, parts.router(mixture.router), shared=mlp)
        return parts.block(layer, mixer, mlp, residual_gain=layer.residual_multiplier)

    config, mambas = parts.config, [layer.mamba for layer in parts.layers if layer.mamba]
    name = "granitehybrid" if mambas else "granitemoe" if config.num_local_experts else "granite"
    differences = {
        "mamba_expand": bool(mambas) and config.mamba_expand != 2,
        "biases": config.mamba_proj_bias,
    }
    settings = {"rope.scaling.finetuned": config.position_embedding_type == "rope"}
    gguf = Gguf(name, interleaved_rope=True, settings=settings, differences=differences)
    return with_multipliers(parts, block, gguf)


@family("nemotron_h")
def nemotron_h(parts: Parts) -> DecoderSpec:
    def block(layer: Any) -> BlockSpec:
        name, part, norm = parts.name(layer), layer.mixer, parts.norm(layer.norm)
        if layer.block_type == "linear_attention":
            return BlockSpec(name, _mamba2(parts, part), None, before_mixer=norm)
        if layer.block_type == "full_attention":
            return BlockSpec(name, parts.attention(part), None, before_mixer=norm)
        mlp = parts.mixture_or_mlp(part)
        if isinstance(mlp, Experts) and parts.config.moe_latent_size:
            latent = parts.name(part.fc1_latent_proj), parts.name(part.fc2_latent_proj)
            mlp = replace(mlp, latent=latent)
        return BlockSpec(name, None, mlp, before_mlp=norm)

    config = parts.config
    gguf = Gguf(
        "nemotron_h_moe" if "moe" in config.layers_block_type else "nemotron_h",
        "relu2",
        normalises_routing=None,
        settings={"attention.layer_norm_epsilon": float(config.layer_norm_epsilon)},
        differences={"biases": config.use_bias or config.mlp_bias},
    )
    return parts.decoder(block, gguf=gguf)


def _mamba2(parts: Parts, module: Any) -> Mamba2:
    _check_silu(module)
    sizes = module.num_heads, module.n_groups, module.ssm_state_size, module.head_dim
    shortest, longest = module.time_step_limit or (0, math.inf)
    return Mamba2(
        inputs=parts.name(module.in_proj),
        convolution=parts.convolution(module.conv1d),
        recurrence=Recurrence(parts.name(module), *sizes),
        norm=parts.norm(module.norm),
        out=parts.name(module.out_proj),
        step_limits=(float(shortest), float(longest)),
    )


def _check_silu(mixer: Any) -> None:
    if mixer.activation not in ("silu", "swish"):
        raise Unsupported(f"its convolutions end in {mixer.activation}, and not in SiLU")
