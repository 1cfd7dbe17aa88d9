"""The description of a decoder. It names modules and holds no weights, so a skeleton can give it.

h = embedding(tokens) * embedding_gain
for each block:
    h += after_mixer(mixer(before_mixer(h))) * residual_gain
    h += after_mlp(mlp(before_mlp(h))) * residual_gain
    h = (h + layer_input(h)) * output_scale
logits = softcap(head(norm(h)) * logit_scale)
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any, Literal

Activation = Literal["silu", "gelu_tanh", "relu2"]


class Unsupported(Exception):
    """Gives the reason why a model has no description, or why a backend can't run it."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm, which multiplies by its module's weight plus `offset`."""

    module: str
    eps: float
    offset: float = 0.0
    parameter: str | None = "weight"  # What the module calls its weight, if it has one.


@dataclass(frozen=True)
class Rope:
    """Rotary positions. The model's own module computes the angles, whatever their scaling."""

    module: str
    layer_type: str | None = None  # Where the module has a table for each type of layer.
    repeats: bool = True  # Whether the module gives each angle twice, once for each half.


@dataclass(frozen=True)
class Attention:
    """Causal attention with grouped queries."""

    qkv: tuple[str, ...]  # One fused projection, or three.
    out: str
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    # Each is over one head, or over all heads at once, as the size of its weight tells.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    window: int | None = None
    softcap: float | None = None
    value_norm: Norm | None = None
    sinks: str | None = None  # A tensor with each head's score for a key that has no value.
    # Each head's query is followed by a gate, whose sigmoid multiplies the head's output.
    has_output_gate: bool = False
    keys_are_values: bool = False  # Until their norms. There is then no projection for values.
    shares: int | None = None  # The block whose keys and values it reads. It projects only queries.
    sees_whole_images: bool = False  # An image's tokens attend to its later ones too.


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's attention, in which all heads' keys and values come from one small vector."""

    query: str  # It gives the queries, or else what `query_norm` and `query_up` make them from.
    query_norm: Norm | None
    query_up: str | None
    latent: str  # It gives the latent, and then the part of the key that is rotated.
    latent_norm: Norm
    latent_up: str  # It gives each head's unrotated part of the key, and then its value.
    out: str
    heads: int
    latent_dim: int
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope
    interleaved_rope: bool  # It rotates neighbouring channels, and not the two halves.


@dataclass(frozen=True)
class Convolution:
    """A causal convolution of each channel by itself, over the last few tokens."""

    module: str
    channels: int
    taps: int


@dataclass(frozen=True)
class ShortConv:
    """LFM2's mixer: out(c * convolution(b * x)), where `inputs` gives b, c and x."""

    inputs: str
    convolution: Convolution
    out: str


@dataclass(frozen=True)
class Recurrence:
    """A state of [key_dim, value_dim] for each head. Neighbouring heads share their keys."""

    module: str  # It holds `A_log` and `dt_bias`, which say how fast each state decays.
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class GatedDeltaNet:
    """Yang et al. (2024), https://arxiv.org/abs/2412.06464."""

    # They give the queries, keys, values, output gates, write strengths and decays, in this order.
    inputs: tuple[str, ...]
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    out: str
    by_key_head: bool = False  # Each projection gives its parts for one key head after another.


@dataclass(frozen=True)
class Mamba2:
    """Dao and Gu (2024), https://arxiv.org/abs/2405.21060. Its B, C and x are k, q and v."""

    inputs: str  # It gives the output gates, x, B, C and the time steps.
    convolution: Convolution
    recurrence: Recurrence
    norm: Norm
    out: str
    step_limits: tuple[float, float]


@dataclass(frozen=True)
class DenseMlp:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it has no gate."""

    inputs: tuple[str, ...]  # The gate and then the up projection, which may be fused.
    down: str
    width: int
    activation: Activation


@dataclass(frozen=True)
class Router:
    """Chooses the `top_k` experts with the highest scores, which become their weights."""

    module: str
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # The chosen experts' weights then add up to `scale`.
    scale: float = 1.0
    bias: str | None = None  # A tensor that is added to the scores for choosing only.
    # Experts are chosen only from the `top_groups` groups whose two best scores are the highest.
    groups: int = 1
    top_groups: int = 1
    expert_scales: str | None = None  # A tensor that multiplies the chosen experts' weights.


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's gate, g * sigmoid(alpha * g) * (u + 1), whose g and u alternate and are clamped."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Experts:
    """A mixture of MLPs, and perhaps a shared one that every token takes."""

    router: Router
    module: str
    count: int
    activation: Activation | Clamp
    shared: DenseMlp | None = None
    shared_gate: str | None = None  # The shared MLP is scaled by this projection's sigmoid.
    latent: tuple[str, str] | None = None  # Projections to a narrower width for them, and back.


@dataclass(frozen=True)
class SideBySide:
    """Gemma 4's sum of a dense MLP and a mixture, which have norms of their own."""

    dense: DenseMlp
    experts: Experts
    before_dense: Norm
    after_dense: Norm
    before_router: Norm  # Its result is divided by the root of its width.
    before_experts: Norm
    after_experts: Norm


@dataclass(frozen=True)
class LayerInput:
    """norm(down(activation(gate(h)) * this block's part of the per-layer embedding))."""

    gate: str
    down: str
    norm: Norm
    activation: Activation


@dataclass(frozen=True)
class PerLayerEmbedding:
    """(embedding(tokens) + norm(projection(h) * projection_gain)) * gain, a part for each block."""

    embedding: str
    embedding_gain: float
    projection: str
    projection_gain: float
    norm: Norm
    gain: float


Recurrent = GatedDeltaNet | Mamba2 | ShortConv
Mixer = Attention | LatentAttention | Recurrent
Mlp = DenseMlp | Experts | SideBySide


@dataclass(frozen=True)
class BlockSpec:
    module: str
    mixer: Mixer | None
    mlp: Mlp | None
    before_mixer: Norm | None = None
    after_mixer: Norm | None = None
    before_mlp: Norm | None = None
    after_mlp: Norm | None = None
    residual_gain: float = 1.0
    layer_input: LayerInput | None = None
    output_scale: str | None = None  # A tensor of one number.


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp knows a family. The GGUF export reads all else from the blocks."""

    architecture: str
    activation: Activation = "silu"
    interleaved_rope: bool = False  # It rotates neighbouring channels, where we pair the halves.
    # It can slide a window in all but every n-th layer, or in any.
    slides: bool | Literal["anywhere"] = False
    needs_head: bool = False  # It wants a copy of the embedding where the head is tied.
    partial_rope: bool = False  # It can leave the last channels of a head unrotated.
    normalises_routing: bool | None = True  # None if it reads how the router scores from the file.
    leading_dense_blocks: bool = False  # It can give the first blocks of a mixture no experts.
    settings: Mapping[str, int | float] = field(default_factory=dict)
    # What it takes for granted, each with whether this model differs.
    differences: Mapping[str, bool] = field(default_factory=dict)


@dataclass(frozen=True)
class DecoderSpec:
    family: str
    embedding: str
    blocks: tuple[BlockSpec, ...]
    norm: Norm
    head: str
    embedding_gain: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    per_layer_embedding: PerLayerEmbedding | None = None
    gguf: Gguf | None = None

    @property
    def mixers(self) -> list[Mixer | None]:
        return [block.mixer for block in self.blocks]

    @property
    def attentions(self) -> list[Attention]:
        return [part for part in _parts_of(self) if isinstance(part, Attention)]

    @property
    def mixtures(self) -> list[Experts]:
        return [part for part in _parts_of(self) if isinstance(part, Experts)]

    @property
    def norms(self) -> list[Norm]:
        return [part for part in _parts_of(self) if isinstance(part, Norm)]

    @property
    def ropes(self) -> list[Rope]:
        """The different tables of angles that the blocks take."""
        return list(dict.fromkeys(part for part in _parts_of(self) if isinstance(part, Rope)))


def _parts_of(whole: Any) -> Iterator[Any]:
    """The description itself, and all that it is made of."""
    yield whole
    for value in vars(whole).values():
        for part in value if isinstance(value, tuple) else (value,):
            if is_dataclass(part):
                yield from _parts_of(part)
