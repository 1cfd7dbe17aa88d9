"""The blocks of encoders and of their decoders, for the native step and the exporters."""

from dataclasses import dataclass, replace

from transformers import PreTrainedConfig, PreTrainedModel

from compress.arch.spec import Unsupported

# Those of transformers, by the names that the native step has for them.
NONLINEARITIES = {"gelu": "gelu", "gelu_python": "gelu", "relu": "relu"}
NONLINEARITIES |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
NONLINEARITIES |= dict.fromkeys(("silu", "swish"), "silu")


@dataclass(frozen=True)
class Sublayer:
    """Attention or an MLP, by the names of its modules within a block.

    Attributes:
        first: The projections of its input: queries, keys and values, or any gate and up.
        second: The projection of its output.
        norm: Its layer norm.
        gains: A parameter that multiplies its output's channels.
    """

    first: tuple[str, ...]
    second: str
    norm: str
    gains: str | None = None


@dataclass(frozen=True)
class EncoderSpec:
    """A stack of equal blocks.

    Attributes:
        blocks: The name of their list, within the base model or, with two stacks, its encoder.
        attention: Each block's first sublayer.
        mlp: Its second.
        norms_first: Whether a norm comes before its sublayer, and not after the residual sum.
        heads: The config's entry for the number of heads.
        nonlinearity: Its entry for the MLP's function.
        has_position_bias: Whether a block's third argument is a bias for its attention scores.
            Such a block returns a tuple.
        bias_maker: The first block's module that computes this bias, if the stack doesn't.
        scales_scores: Whether scores are divided by the root of a head's width.
        cross: In a decoder, the attention to the encoder. Its first projection is the queries'.
    """

    blocks: str
    attention: Sublayer
    mlp: Sublayer
    norms_first: bool = False
    heads: str = "num_attention_heads"
    nonlinearity: str = "hidden_act"
    has_position_bias: bool = False
    bias_maker: str | None = None
    scales_scores: bool = True
    cross: Sublayer | None = None


def _sublayer(module: str, names: str, norm: str, gains: str | None = None) -> Sublayer:
    *first, second = (f"{module}.{name}" for name in names.split())
    return Sublayer(tuple(first), second, norm, gains)


def _t5_mlp(index: int, is_gated: bool) -> Sublayer:
    names = "wi_0 wi_1 wo" if is_gated else "wi wo"
    return _sublayer(f"layer.{index}.DenseReluDense", names, f"layer.{index}.layer_norm")


BERT = EncoderSpec(
    "encoder.layer",
    _sublayer(
        "attention", "self.query self.key self.value output.dense", "attention.output.LayerNorm"
    ),
    Sublayer(("intermediate.dense",), "output.dense", "output.LayerNorm"),
)
DISTILBERT = EncoderSpec(
    "transformer.layer",
    _sublayer("attention", "q_lin k_lin v_lin out_lin", "sa_layer_norm"),
    Sublayer(("ffn.lin1",), "ffn.lin2", "output_layer_norm"),
    nonlinearity="activation",
)
MPNET = replace(
    BERT,
    attention=_sublayer("attention.attn", "q k v o", "attention.LayerNorm"),
    has_position_bias=True,
)
VIT = EncoderSpec(
    "layers",
    _sublayer("attention", "q_proj k_proj v_proj o_proj", "layernorm_before"),
    Sublayer(("mlp.fc1",), "mlp.fc2", "layernorm_after"),
    norms_first=True,
)
DINOV2 = EncoderSpec(
    "encoder.layer",
    _sublayer("attention", "q_proj k_proj v_proj o_proj", "norm1", "layer_scale1.lambda1"),
    Sublayer(("mlp.fc1",), "mlp.fc2", "norm2", "layer_scale2.lambda1"),
    norms_first=True,
)
BART = EncoderSpec(
    "layers",
    _sublayer("self_attn", "q_proj k_proj v_proj out_proj", "self_attn_layer_norm"),
    Sublayer(("fc1",), "fc2", "final_layer_norm"),
    heads="encoder_attention_heads",
    nonlinearity="activation_function",
)
WAV2VEC2 = EncoderSpec(
    "encoder.layers",
    _sublayer("attention", "q_proj k_proj v_proj out_proj", "layer_norm"),
    Sublayer(("feed_forward.intermediate_dense",), "feed_forward.output_dense", "final_layer_norm"),
)
T5 = EncoderSpec(
    "block",
    _sublayer("layer.0.SelfAttention", "q k v o", "layer.0.layer_norm"),
    _t5_mlp(1, is_gated=False),
    norms_first=True,
    heads="num_heads",
    nonlinearity="dense_act_fn",
    has_position_bias=True,
    bias_maker="layer.0.SelfAttention",
    scales_scores=False,
)
WITH_DECODERS = ("bart", "whisper", "t5", "mt5")
ENCODERS = {
    **dict.fromkeys(("t5", "mt5"), T5),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), BERT),
    **dict.fromkeys(("vit", "deit"), VIT),
    "distilbert": DISTILBERT,
    "mpnet": MPNET,
    "dinov2": DINOV2,
    "bart": BART,
    "whisper": replace(BART, norms_first=True),
    "wav2vec2": WAV2VEC2,
}


def describe_encoder(config: PreTrainedConfig) -> EncoderSpec:
    """Raises `Unsupported` for a family or a setting that has no description."""
    spec = ENCODERS.get(config.model_type)
    if spec is None or getattr(config, "is_decoder", False) or getattr(config, "is_causal", False):
        raise Unsupported(f"the native step has no description of {config.model_type} blocks")
    for setting in ("use_swiglu_ffn", "adapter_attn_dim"):
        if getattr(config, setting, None):
            raise Unsupported(f"the native step has no description of {setting}")
    if (name := getattr(config, spec.nonlinearity)) not in NONLINEARITIES:
        raise Unsupported(f"the native step has no {name}")
    if getattr(config, "is_gated_act", False):
        return replace(spec, mlp=_t5_mlp(1, is_gated=True))
    if getattr(config, "do_stable_layer_norm", False):
        return replace(spec, norms_first=True)
    return spec


def describe_decoder(config: PreTrainedConfig) -> EncoderSpec:
    """The same for the decoder of a model with two stacks."""
    if config.model_type not in WITH_DECODERS:
        raise Unsupported(f"the native step has no description of a {config.model_type} decoder")
    spec = ENCODERS[config.model_type]
    if (name := getattr(config, spec.nonlinearity)) not in NONLINEARITIES:
        raise Unsupported(f"the native step has no {name}")
    if spec is T5:
        cross = _sublayer("layer.1.EncDecAttention", "q o", "layer.1.layer_norm")
        return replace(spec, cross=cross, mlp=_t5_mlp(2, config.is_gated_act))
    cross = _sublayer("encoder_attn", "q_proj out_proj", "encoder_attn_layer_norm")
    return replace(spec, cross=cross, heads="decoder_attention_heads")


def encoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part of a model that a description's names are within."""
    body: PreTrainedModel = model.base_model
    return getattr(body, "encoder", body) if model.config.model_type in WITH_DECODERS else body
