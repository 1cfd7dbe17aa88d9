"""What an encoder's blocks are made of, for the native step and the exporters."""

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
        first: The projections of its input: queries, keys and values, or the one up.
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
    """A stack of equal blocks, in which every token attends to all.

    Attributes:
        blocks: The name of their list, within the base model or, with two stacks, its encoder.
        attention: Each block's first sublayer.
        mlp: Its second.
        norms_first: Whether a norm comes before its sublayer, and not after the residual sum.
        heads: The config's entry for the number of heads.
        nonlinearity: Its entry for the MLP's function.
        has_position_bias: Whether a block's third argument is a bias for its attention scores.
            Such a block returns a tuple.
    """

    blocks: str
    attention: Sublayer
    mlp: Sublayer
    norms_first: bool = False
    heads: str = "num_attention_heads"
    nonlinearity: str = "hidden_act"
    has_position_bias: bool = False


def _attention(module: str, names: str, norm: str, gains: str | None = None) -> Sublayer:
    *first, second = (f"{module}.{name}" for name in names.split())
    return Sublayer(tuple(first), second, norm, gains)


BERT = EncoderSpec(
    "encoder.layer",
    _attention(
        "attention", "self.query self.key self.value output.dense", "attention.output.LayerNorm"
    ),
    Sublayer(("intermediate.dense",), "output.dense", "output.LayerNorm"),
)
DISTILBERT = EncoderSpec(
    "transformer.layer",
    _attention("attention", "q_lin k_lin v_lin out_lin", "sa_layer_norm"),
    Sublayer(("ffn.lin1",), "ffn.lin2", "output_layer_norm"),
    nonlinearity="activation",
)
MPNET = replace(
    BERT,
    attention=_attention("attention.attn", "q k v o", "attention.LayerNorm"),
    has_position_bias=True,
)
VIT = EncoderSpec(
    "layers",
    _attention("attention", "q_proj k_proj v_proj o_proj", "layernorm_before"),
    Sublayer(("mlp.fc1",), "mlp.fc2", "layernorm_after"),
    norms_first=True,
)
DINOV2 = EncoderSpec(
    "encoder.layer",
    _attention("attention", "q_proj k_proj v_proj o_proj", "norm1", "layer_scale1.lambda1"),
    Sublayer(("mlp.fc1",), "mlp.fc2", "norm2", "layer_scale2.lambda1"),
    norms_first=True,
)
BART = EncoderSpec(
    "layers",
    _attention("self_attn", "q_proj k_proj v_proj out_proj", "self_attn_layer_norm"),
    Sublayer(("fc1",), "fc2", "final_layer_norm"),
    heads="encoder_attention_heads",
    nonlinearity="activation_function",
)
WAV2VEC2 = EncoderSpec(
    "encoder.layers",
    _attention("attention", "q_proj k_proj v_proj out_proj", "layer_norm"),
    Sublayer(("feed_forward.intermediate_dense",), "feed_forward.output_dense", "final_layer_norm"),
)
ENCODERS = {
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
    return (
        replace(spec, norms_first=True) if getattr(config, "do_stable_layer_norm", False) else spec
    )


def encoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part of a model that a description's names are within."""
    body: PreTrainedModel = model.base_model
    return body.encoder if hasattr(body, "decoder") and hasattr(body, "encoder") else body
