"""The tensors that llama.cpp names, cuts or orders otherwise than the `gguf` package's map says."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from gguf import MODEL_TENSOR
from transformers import PreTrainedModel

from compress.arch import Unsupported, describe
from compress.arch.spec import (
    Attention,
    BlockSpec,
    DecoderSpec,
    DenseMlp,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    Mamba2,
    Recurrence,
    ShortConv,
    SideBySide,
)
from compress.exporters.experts import stacks_of
from compress.exporters.gguf.architecture import Architecture

STACKS = {
    "gate": MODEL_TENSOR.FFN_GATE_EXP,
    "up": MODEL_TENSOR.FFN_UP_EXP,
    "down": MODEL_TENSOR.FFN_DOWN_EXP,
}
DENSE = MODEL_TENSOR.FFN_GATE, MODEL_TENSOR.FFN_UP, MODEL_TENSOR.FFN_DOWN
SHARED = MODEL_TENSOR.FFN_GATE_SHEXP, MODEL_TENSOR.FFN_UP_SHEXP, MODEL_TENSOR.FFN_DOWN_SHEXP


@dataclass(frozen=True)
class Piece:
    """A tensor of the file, and how it is made from one of the model's.

    Attributes:
        kind: What llama.cpp takes it for.
        suffix: The end of its name.
        rows: The rows that it takes, in their new order. A vector's rows are its values.
        column_runs: The new order of equal runs of columns.
        edit: What is then done to its values. Only a tensor that is not packed can have one.
        is_exact: Whether it is FP32 even if the model's tensor is a matrix.
    """

    kind: MODEL_TENSOR
    suffix: str = ".weight"
    rows: torch.Tensor | None = None
    column_runs: torch.Tensor | None = None
    edit: Callable[[torch.Tensor], torch.Tensor] | None = None
    is_exact: bool = False

    def of(self, values: torch.Tensor) -> torch.Tensor:
        if self.rows is not None:
            values = values[self.rows]
        if (runs := self.column_runs) is not None:
            values = values.unflatten(1, (len(runs), -1))[:, runs].flatten(1)
        return self.edit(values) if self.edit else values


# The name of one of the model's tensors, and a piece that is made of it.
Pieces = Iterator[tuple[str, Piece]]


def pieces_of(architecture: Architecture) -> dict[str, list[Piece]]:
    """The pieces of each tensor that does more than change its name by the map."""
    found: dict[str, list[Piece]] = {}
    for block in architecture.spec.blocks:
        for name, piece in (*_mixer(architecture, block), *_mlp(architecture, block)):
            found.setdefault(name, []).append(piece)
        if block.output_scale:
            found[block.output_scale] = [Piece(MODEL_TENSOR.LAYER_OUT_SCALE)]
    return found


def unquantized(spec: DecoderSpec) -> set[str]:
    """The modules that choose and weigh experts, and those that llama.cpp takes transposed."""
    gates = {name for mlp in spec.mixtures for name in (mlp.router.module, mlp.shared_gate) if name}
    return gates | {mixer.latent_up for mixer in spec.mixers if isinstance(mixer, LatentAttention)}


@lru_cache(maxsize=1)  # A target's search asks for each of its trials.
def reordered_columns(model: PreTrainedModel) -> dict[str, int]:
    """The matrices whose columns llama.cpp wants in another order, with the width of a run."""
    with suppress(Unsupported):
        mixers = [mixer for mixer in describe(model).mixers if isinstance(mixer, GatedDeltaNet)]
        return {m.out: m.recurrence.value_dim for m in mixers if _head_order(m) is not None}
    return {}


def _mixer(architecture: Architecture, block: BlockSpec) -> Pieces:
    match mixer := block.mixer:
        case Attention():
            yield from _attention(mixer, architecture.family.interleaved_rope)
        case LatentAttention():
            yield from _latent_attention(mixer)
        case GatedDeltaNet():
            yield from _gated_delta_net(mixer)
        case Mamba2():
            yield from _mamba2(mixer)
        case ShortConv():
            yield f"{mixer.convolution.module}.weight", _taps(MODEL_TENSOR.SHORTCONV_CONV)


def _attention(attention: Attention, interleaves: bool) -> Pieces:
    if attention.sinks:
        yield attention.sinks, Piece(MODEL_TENSOR.ATTN_SINKS)
    rotated = (MODEL_TENSOR.ATTN_Q, attention.heads), (MODEL_TENSOR.ATTN_K, attention.kv_heads)
    for module, (kind, heads) in zip(attention.qkv, rotated if interleaves else (), strict=False):
        halves = torch.arange(heads * attention.head_dim).view(heads, 2, -1)
        for suffix in (".weight", ".bias"):
            yield module + suffix, Piece(kind, suffix, rows=halves.mT.flatten())


def _latent_attention(attention: LatentAttention) -> Pieces:
    """llama.cpp takes queries to the latent's space, so it wants the keys' part transposed."""
    name, heads, values = (
        f"{attention.latent_up}.weight",
        (attention.heads, -1),
        attention.value_dim,
    )
    yield name, Piece(MODEL_TENSOR.ATTN_K_B, edit=lambda w: w.unflatten(0, heads)[:, :-values].mT)
    yield name, Piece(MODEL_TENSOR.ATTN_V_B, edit=lambda w: w.unflatten(0, heads)[:, -values:])


def _gated_delta_net(mixer: GatedDeltaNet) -> Pieces:
    state, heads = mixer.recurrence, _head_order(mixer)
    inputs = [f"{module}.weight" for module in mixer.inputs]
    channels = None
    if mixer.by_key_head:
        values = state.heads // state.key_heads * state.value_dim
        widths = [state.key_dim, state.key_dim, values, values]
        rows = torch.arange(state.key_heads * sum(widths)).view(state.key_heads, -1)
        *qkv, gates = (part.flatten() for part in rows.split(widths, 1))
        yield inputs[0], Piece(MODEL_TENSOR.ATTN_QKV, rows=torch.cat(qkv))
        yield inputs[0], Piece(MODEL_TENSOR.ATTN_GATE, rows=gates)
    elif heads is not None:
        by_value = (
            torch.arange(state.heads * state.value_dim).view(state.heads, -1)[heads].flatten()
        )
        keys = 2 * state.key_heads * state.key_dim
        channels = torch.cat([torch.arange(keys), keys + by_value])
        yield inputs[0], Piece(MODEL_TENSOR.ATTN_QKV, rows=channels)
        yield inputs[1], Piece(MODEL_TENSOR.ATTN_GATE, rows=by_value)
        yield inputs[2], Piece(MODEL_TENSOR.SSM_BETA, rows=heads)
        yield inputs[3], Piece(MODEL_TENSOR.SSM_ALPHA, rows=heads)
        yield f"{mixer.out}.weight", Piece(MODEL_TENSOR.SSM_OUT, column_runs=heads)
    yield f"{mixer.convolution.module}.weight", _taps(MODEL_TENSOR.SSM_CONV1D, channels)
    yield from _decay(state, (-1,), heads)


def _head_order(mixer: GatedDeltaNet) -> torch.Tensor | None:
    """In Qwen3.5, neighbouring heads share a key, and llama.cpp takes the keys in turn."""
    state = mixer.recurrence
    if mixer.by_key_head or state.key_heads in (1, state.heads):
        return None
    return torch.arange(state.heads).view(state.key_heads, -1).T.flatten()


def _mamba2(mixer: Mamba2) -> Pieces:
    state = mixer.recurrence
    yield f"{mixer.convolution.module}.weight", _taps(MODEL_TENSOR.SSM_CONV1D)
    yield f"{state.module}.D", Piece(MODEL_TENSOR.SSM_D, "", edit=lambda skip: skip[:, None])
    by_group = partial(torch.reshape, shape=(state.key_heads, -1))
    yield f"{mixer.norm.module}.weight", Piece(MODEL_TENSOR.SSM_NORM, edit=by_group)
    yield from _decay(state, (-1, 1))


def _decay(state: Recurrence, shape: tuple[int, ...], heads: torch.Tensor | None = None) -> Pieces:
    rates = Piece(MODEL_TENSOR.SSM_A, "", heads, edit=lambda logs: -logs.exp().view(shape))
    yield f"{state.module}.A_log", rates
    yield f"{state.module}.dt_bias", Piece(MODEL_TENSOR.SSM_DT, ".bias", heads)


def _taps(kind: MODEL_TENSOR, channels: torch.Tensor | None = None) -> Piece:
    return Piece(kind, rows=channels, edit=lambda weight: weight.squeeze(1), is_exact=True)


def _mlp(architecture: Architecture, block: BlockSpec) -> Pieces:
    match mlp := block.mlp:
        case DenseMlp() if architecture.name != "phi3":  # Its gate stays fused.
            yield from _unfused(mlp, DENSE)
        case Experts():
            yield from _experts(architecture, mlp)
        case SideBySide():
            scale = f"{mlp.before_router.module}.{mlp.before_router.parameter}"
            yield scale, Piece(MODEL_TENSOR.FFN_GATE_INP, ".scale")
            yield from _experts(architecture, mlp.experts)


def _unfused(mlp: DenseMlp, kinds: tuple[MODEL_TENSOR, ...]) -> Pieces:
    """Cuts a fused gate from the up projection. An MLP with ReLU² has no gate."""
    if len(mlp.inputs) == 1 and mlp.activation != "relu2":
        for kind, rows in zip(kinds[:2], torch.arange(2 * mlp.width).chunk(2), strict=True):
            yield f"{mlp.inputs[0]}.weight", Piece(kind, rows=rows)
        yield f"{mlp.down}.weight", Piece(kinds[2])


def _experts(architecture: Architecture, experts: Experts) -> Pieces:
    router = experts.router
    for suffix in (".weight", ".bias"):
        yield router.module + suffix, Piece(MODEL_TENSOR.FFN_GATE_INP, suffix, is_exact=True)
    if router.bias:
        yield router.bias, Piece(MODEL_TENSOR.FFN_EXP_PROBS_B, ".bias")
    if router.expert_scales:
        yield router.expert_scales, Piece(MODEL_TENSOR.FFN_DOWN_EXP, ".scale")
    if experts.shared:
        yield from _unfused(experts.shared, SHARED)
    if experts.shared_gate:
        gate = Piece(MODEL_TENSOR.FFN_GATE_INP_SHEXP, edit=torch.flatten, is_exact=True)
        yield f"{experts.shared_gate}.weight", gate
    for stack in stacks_of(experts.module, architecture.model.get_submodule(experts.module)):
        cut = partial(lambda rows, biases: biases[:, rows], stack.rows)
        yield f"{stack.parameter}_bias", Piece(STACKS[stack.role], ".bias", edit=cut, is_exact=True)
