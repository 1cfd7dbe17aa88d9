"""FlashSVD: a low-rank model's forward, without its wide activations.

Shao et al. (2025), https://arxiv.org/abs/2508.01506.

Attention keeps only the thin outputs of the keys' and values' first factors, and rebuilds a tile
at a time. The MLP goes by tiles of tokens, where the paper slices its width: the kernels take whole
rows, and nothing wide outlives a tile either way.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import update_wrapper
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from compress.arch import Unsupported, describe
from compress.arch.spec import Attention, DenseMlp, Mixer
from compress.errors import CompressError
from compress.formats import Pivoted
from compress.kernels.base import NodeKernel
from compress.models.modules.packed import PackedLinear

# The keys are rebuilt once for each tile of queries.
QUERY_TOKENS, KEY_TOKENS = 512, 128

Rebuild = Callable[[slice], torch.Tensor]


def stream(model: PreTrainedModel) -> None:
    if not any(isinstance(getattr(module, "format", None), Pivoted) for module in model.modules()):
        raise CompressError("only low-rank models are streamed: make one with --decompose svd:0.2")
    try:
        spec = describe(model)
    except Unsupported as reason:
        raise CompressError(f"the model can't be streamed, because {reason}") from None
    for block in spec.blocks:
        layer = model.get_submodule(block.module)
        if isinstance(block.mlp, DenseMlp) and hasattr(layer, "mlp"):
            layer.mlp.forward = StreamedMlp(layer.mlp, vars(layer.mlp).get("forward"))
        if _can_stream(model, block.mixer) and "forward" not in vars(layer.self_attn):
            layer.self_attn.forward = StreamedAttention(layer.self_attn)


def _can_stream(model: PreTrainedModel, attention: Mixer | None) -> bool:
    """It takes three projections, RoPE, and norms of single heads or none."""
    if not isinstance(attention, Attention) or not attention.out.endswith("self_attn.o_proj"):
        return False
    if attention.sinks or attention.has_output_gate or attention.value_norm:
        return False
    norm = attention.query_norm
    is_per_head = not norm or len(model.get_submodule(norm.module).weight) == attention.head_dim
    return len(attention.qkv) == 3 and attention.rope is not None and is_per_head


class Streamed:
    """Stands in for a module's `forward`, and gives the same up to rounding."""

    def __init__(self, module: Any, replaced: Callable[..., Any] | None = None) -> None:
        self.module, self.replaced = module, replaced
        self._forward = replaced or type(module).forward.__get__(module)
        update_wrapper(self, self._forward, updated=())

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.module, self.replaced)

    def __call__(self, *args: Any, **given: Any) -> Any:
        raise NotImplementedError


class StreamedMlp(Streamed):
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        tiles = x.flatten(0, -2).split(QUERY_TOKENS)
        return torch.cat([self._forward(tile) for tile in tiles]).view(x.shape)


class StreamedAttention(Streamed):
    def __call__(self, *args: Any, **given: Any) -> Any:
        """A cache needs whole keys anyway, and so do gradients and attention weights."""
        module, x = self.module, given.get("hidden_states")
        mask = given.get("attention_mask")
        needs_whole = args or given.get("cache") is not None or module.training
        needs_whole = needs_whole or (mask is not None and mask.dtype != torch.bool)
        if (
            x is None
            or needs_whole
            or x.requires_grad
            or module.config._attn_implementation != "sdpa"
        ):
            return self._forward(*args, **given)
        keys, values = _thin(module.k_proj, x), _thin(module.v_proj, x)
        angles, out = given["position_embeddings"], torch.empty_like(x)
        for rows in _tiles(x.shape[1], QUERY_TOKENS):
            q = self._rotated(module.q_proj(x[:, rows]), "q_norm", angles, rows) * module.scaling
            total, peak, mixed = torch.zeros_like(q[..., :1]), q[..., :1] * 0 - 1e30, 0 * q
            for columns in _tiles(rows.stop if mask is None else x.shape[1], KEY_TOKENS):
                seen = _visible(mask, rows, columns, x.device)
                if mask is not None and not seen.any():
                    continue
                k = self._rotated(keys(columns), "k_norm", angles, columns)
                scores = _by_group(q, k.mT).masked_fill_(~seen, -torch.inf)
                before, peak = peak, peak.maximum(scores.amax(-1, keepdim=True))
                weights, fading = scores.sub_(peak).exp_(), (before - peak).exp_()
                total = total * fading + weights.sum(-1, keepdim=True)
                v = self._heads(values(columns)).transpose(1, 2).float()
                mixed.mul_(fading).add_(_by_group(weights, v))
            mixed /= total.clamp_(min=1e-30)  # Padding sees nothing.
            out[:, rows] = module.o_proj(mixed.transpose(1, 2).flatten(2).to(x.dtype))
        return out, None

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, self.module.head_dim))

    def _rotated(self, x: torch.Tensor, norm: str, angles: Any, tokens: slice) -> torch.Tensor:
        """FP32 [sequences, heads, tokens, width], by the family's own rotation."""
        heads = getattr(self.module, norm, nn.Identity())(self._heads(x)).transpose(1, 2)
        family: Any = inspect.getmodule(type(self.module))
        cos, sin = (table[:, tokens] for table in angles)
        rotated: torch.Tensor = family.apply_rotary_pos_emb(heads, heads[:, :0], cos, sin)[0]
        return rotated.float()


def _thin(projection: nn.Module, x: torch.Tensor) -> Rebuild:
    """Gives the projection of some of x's tokens. One that is not of low rank starts from x."""
    is_plain = isinstance(projection, PackedLinear) and projection.is_undisturbed
    kernel = projection.kernel if is_plain else None
    if not (isinstance(kernel, NodeKernel) and isinstance(format := kernel.format, Pivoted)):
        return lambda tokens: projection(x[:, tokens])
    basis, mix = kernel.parts
    thin = basis.multiply(x.flatten(0, 1)).unflatten(0, x.shape[:2])

    def rebuild(tokens: slice) -> torch.Tensor:
        y = format.apply(
            kernel.tensors, [lambda outputs: outputs, mix.multiply], thin[:, tokens].flatten(0, 1)
        )
        y = y if projection.bias is None else y + projection.bias
        return y.to(x.dtype).unflatten(0, (len(x), -1))

    return rebuild


def _tiles(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _visible(
    mask: torch.Tensor | None, rows: slice, columns: slice, device: torch.device
) -> torch.Tensor:
    if mask is None:
        queries, keys = (torch.arange(s.start, s.stop, device=device) for s in (rows, columns))
        return queries[:, None] >= keys
    return mask[..., rows, columns]


def _by_group(by_head: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    """The matmul of each head's matrix with that of its group."""
    stacked = by_head.reshape(*shared.shape[:2], -1, by_head.shape[-1]) @ shared
    return stacked.view(*by_head.shape[:3], -1)
