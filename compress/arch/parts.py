"""Reads the usual parts of a decoder from its modules, for the families to put together.

Sizes come from the modules and not from the config, because pruning can leave each block its own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from compress.arch.spec import (
    Activation,
    Attention,
    BlockSpec,
    Convolution,
    DecoderSpec,
    DenseMlp,
    Experts,
    Mixer,
    Mlp,
    Norm,
    Rope,
    Router,
    Unsupported,
)
from compress.models.modules.packed import PackedEmbedding

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}
# Where a block has its norms, by their roles in a BlockSpec.
PRE_NORMS = {"before_mixer": "input_layernorm", "before_mlp": "post_attention_layernorm"}
POST_NORMS = {"after_mixer": "post_attention_layernorm", "after_mlp": "post_feedforward_layernorm"}
SANDWICH_NORMS = PRE_NORMS | POST_NORMS | {"before_mlp": "pre_feedforward_layernorm"}


class Parts:
    """Each method describes one module. Its keywords overrule what it would read from there."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.body = model.get_decoder()
        self.layers = list(self.body.layers[: self.config.num_hidden_layers])
        self.embedding = _one_of(self.body, "embed_tokens", "embeddings")
        self.norm_offset = 0.0
        self._names = {module: name for name, module in model.named_modules()}

    def name(self, module: nn.Module) -> str:
        return self._names[module]

    def decoder(self, block: Callable[[Any], BlockSpec], **changes: Any) -> DecoderSpec:
        """The whole decoder, where `block` describes each of its layers."""
        fields: dict[str, Any] = {"embedding_gain": gain_of(self.embedding)} | changes
        return DecoderSpec(
            family=self.config.model_type,
            embedding=self.name(self.embedding),
            blocks=tuple(map(block, self.layers)),
            norm=self.norm(_one_of(self.body, "norm", "embedding_norm", "norm_f")),
            head=self.name(self.model.lm_head),
            **fields,
        )

    def block(
        self,
        layer: Any,
        mixer: Mixer | None = None,
        mlp: Mlp | None = None,
        norms: dict[str, str] = PRE_NORMS,
        **changes: Any,
    ) -> BlockSpec:
        """A block, which is Llama's unless other parts are given."""
        changes |= {role: self.norm(getattr(layer, name)) for role, name in norms.items()}
        return BlockSpec(
            self.name(layer),
            mixer or self.attention(layer.self_attn),
            mlp or self.mlp(layer.mlp),
            **changes,
        )

    def attention(self, module: Any, **changes: Any) -> Attention:
        qkv = _present(module, "qkv_proj", "q_proj", "k_proj", "v_proj")
        out, width = _one_of(module, "o_proj", "out_proj"), module.head_dim
        heads = out.in_features // width
        keys = qkv[1].out_features if qkv[1:] else (qkv[0].out_features - out.in_features) // 2
        fields: dict[str, Any] = {
            "kv_heads": keys // width,
            "rope": self.rope() if getattr(self.body, "rotary_emb", None) else None,
            "window": getattr(module, "sliding_window", None),
            "scale": module.scaling,
        }
        for role, side in {"query_norm": "q", "key_norm": "k", "value_norm": "v"}.items():
            for norm in _present(module, f"{side}_norm", f"{side}_layernorm"):
                fields[role] = self.norm(norm)
        names = tuple(map(self.name, qkv))
        return Attention(names, self.name(out), heads, head_dim=width, **fields | changes)

    def rope(self, layer_type: str | None = None, **changes: Any) -> Rope:
        return Rope(self.name(self.body.rotary_emb), layer_type, **changes)

    def convolution(self, module: Any) -> Convolution:
        return Convolution(self.name(module), module.out_channels, module.kernel_size[0])

    def mlp(self, module: Any) -> DenseMlp:
        inputs = _present(module, "gate_up_proj", "gate_proj", "up_proj", "input_linear")
        down = _one_of(module, "down_proj", "output_linear")
        names = tuple(map(self.name, inputs))
        return DenseMlp(names, self.name(down), down.in_features, activation_of(module))

    def router(self, module: Any, **changes: Any) -> Router:
        fields: dict[str, Any] = {"normalise": getattr(module, "norm_topk_prob", True)} | changes
        return Router(self.name(module), module.top_k, **fields)

    def grouped_router(self, module: Any) -> Router:
        """DeepSeek V3's, which other families have taken over."""
        return self.router(
            module,
            scoring="sigmoid",
            scale=module.routed_scaling_factor,
            bias=f"{self.name(module)}.e_score_correction_bias",
            groups=module.num_group,
            top_groups=module.topk_group,
        )

    def experts(self, module: Any, router: Router, **changes: Any) -> Experts:
        activation = activation_of(module)
        return Experts(router, self.name(module), module.num_experts, activation, **changes)

    def mixture_or_mlp(self, module: Any) -> Mlp:
        """Mixtures often have a few dense blocks."""
        if not hasattr(module, "experts"):
            return self.mlp(module)
        if hasattr(module, "shared_experts"):
            shared = self.mlp(module.shared_experts)
            return self.experts(module.experts, self.grouped_router(module.gate), shared=shared)
        experts = self.experts(module.experts, self.router(module.gate))
        if not hasattr(module, "shared_expert"):
            return experts
        gate = self.name(module.shared_expert_gate)
        return replace(experts, shared=self.mlp(module.shared_expert), shared_gate=gate)

    def norm(self, module: Any) -> Norm:
        if "RMSNorm" not in type(module).__name__:
            raise Unsupported(f"{self.name(module)} is not an RMS norm")
        eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
        parameter = "weight" if hasattr(module, "weight") else None
        return Norm(self.name(module), eps, self.norm_offset, parameter)

    @property
    def has_own_head_dim(self) -> bool:
        """Whether the heads together are wider or narrower than the hidden states."""
        return bool(self.layers[0].self_attn.o_proj.in_features != self.config.hidden_size)

    @property
    def is_tied(self) -> bool:
        head = self.model.lm_head
        return getattr(head, "is_tied", False) or head.weight is self.embedding.weight


def gain_of(embedding: Any) -> float:
    """The factor that an embedding's own module applies, as it rounds it."""
    if isinstance(embedding, PackedEmbedding):
        return embedding.gain
    scale = getattr(embedding, "embed_scale", None)
    if scale is None:
        return 1.0
    if scale.is_meta:
        return float(embedding.scalar_embed_scale)
    return float(scale.to(embedding.weight.dtype))


def activation_of(mlp: Any) -> Activation:
    """Configs have several names for each function, so it is recognised by its values."""
    function = _one_of(mlp, "act_fn", "activation_fn", "activation")
    is_learned = isinstance(function, nn.Module) and list(function.parameters())
    x = torch.linspace(-4, 4, 33, dtype=torch.float32, device="cpu")
    for name, known in ACTIVATIONS.items():
        if not is_learned and torch.allclose(function(x + 0), known(x), atol=1e-5):
            return name
    raise Unsupported(f"its activation, {type(function).__name__}, is not SiLU, GELU or ReLU²")


def _present(module: nn.Module, *names: str) -> list[Any]:
    return [part for name in names if (part := getattr(module, name, None)) is not None]


def _one_of(module: nn.Module, *names: str) -> Any:
    """A part that families have different names for."""
    return (_present(module, *names) or [getattr(module, names[0])])[0]
