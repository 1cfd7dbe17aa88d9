"""XQuant (Tomar et al., 2025), https://arxiv.org/abs/2508.10395.

It stores attention's input, and recomputes keys and values from it at each step. The two halves of
the stored input take the places of keys and values in a layer's pages.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from pydantic import Field
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from compress.errors import CompressError, first_line
from compress.formats import Tensors
from compress.formats.cache import Pages, Rows, narrow
from compress.kernels.attention import Scoring
from compress.kv import grids
from compress.kv.cache import CacheLayer, QuantizedKVCache
from compress.kv.forward import Inputs
from compress.kv.registry import CachedTokens, CacheQuantizer, register_cache
from compress.kv.state import LayerPlan, PackedKV

if TYPE_CHECKING:
    from compress.kv.factory import CacheFactory

TOLERANCE = 0.25  # Activations that are quantized to 4 bits make even equal inputs' keys differ.
PROBE_POSITION = 500  # Far enough on for a missing rotation to show.


@register_cache("xquant")
class XQuant(CacheQuantizer):
    """Attention's input in place of keys and values, which each step recomputes."""

    stores_keys: ClassVar[bool] = False
    across_layers: ClassVar[bool] = False

    bits: int = Field(default=4, ge=2, le=4)
    group: int = Field(default=128, ge=1)

    def for_layer(self, index: int) -> "XQuant":
        return self

    def fit(self, plans: list[LayerPlan], decoder: nn.Module) -> list[LayerPlan]:
        if any(plan.window for plan in plans) or not hasattr(decoder, "rotary_emb"):
            raise CompressError("keys are recomputed only for full attention with rotary positions")
        return [LayerPlan(None, self.for_layer(index), InputKV) for index in range(len(plans))]

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        """Narrow projections read only some `axes` of their input, so only those are stored."""
        attention: Any = samples[0].module
        if not all(hasattr(attention, name) for name in ("k_proj", "v_proj")):
            raise CompressError("its attention has no separate k_proj and v_proj")
        hidden, projections = attention.k_proj.in_features, (attention.k_proj, attention.v_proj)
        if sum(projection.out_features for projection in projections) >= hidden:
            return {}
        # They are run, so that packed and adapted projections work too.
        identity = torch.eye(hidden).to(samples[0].keys.device, attention.k_proj.weight.dtype)
        weights = [(p(identity) - p(0 * identity[:1])).float().T for p in projections]
        if self.across_layers:
            weights = [torch.cat(weights)]
        axes = torch.cat([torch.linalg.svd(w, full_matrices=False).Vh for w in weights]).T
        return {"axes": axes} if self.across_layers else {"axes": axes, "back": axes.pinverse()}

    def encode(
        self, keys: torch.Tensor, values: torch.Tensor, tables: Tensors
    ) -> tuple[Rows, Rows]:
        second = grids.per_token(values, self.bits, self.group)
        if "axes" in tables:
            return grids.per_channel(keys, self.bits), second
        return grids.per_token(keys, self.bits, self.group), second

    @contextmanager
    def during(self, inputs: Inputs, cache: QuantizedKVCache) -> Iterator[None]:
        """Hands each layer's states the input of its attention."""
        positions = inputs.positions(cache.get_seq_length())
        rotary = cache.factory.forward.decoder.rotary_emb
        rebuilt: list[list[torch.Tensor]] = [[] for _ in cache.rows]

        def hand_over(layer: CacheLayer, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            x = (args[0] if args else kwargs["hidden_states"]).detach()
            for row, (state, real) in enumerate(zip(layer.states, inputs.real, strict=True)):
                if isinstance(state, InputKV) and real.any():
                    last = int(positions[row].cpu()[real][-1])
                    new = x[row, torch.from_numpy(real).to(x.device)]
                    state.given = Given(new, rotary, last, rebuilt[row])

        with ExitStack() as hooks:
            modules = cache.factory.attention_modules
            for layer, module in zip(cache.attention_layers, modules, strict=True):
                hook = partial(hand_over, layer)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def verify(self, factory: "CacheFactory", ids: torch.Tensor) -> None:
        plans = [replace(plan, state=_CheckedInputKV) for plan in factory.plans]
        positions = PROBE_POSITION + torch.arange(ids.shape[1], device=ids.device)[None]
        cache = QuantizedKVCache(factory, factory.spec, plans)
        factory.forward(input_ids=ids, position_ids=positions, cache=cache)


@register_cache("xquant-cl")
class CrossLayerXQuant(XQuant):
    """The same, as differences from the layer before."""

    across_layers: ClassVar[bool] = True

    bits: int = Field(default=3, ge=2, le=4)
    wide_layers: int = Field(default=3, ge=0)  # The first ones take 4 bits.

    def for_layer(self, index: int) -> XQuant:
        return self.model_copy(update={"bits": 4}) if index < self.wide_layers else self


@dataclass(frozen=True)
class Given:
    """What one layer needs of a forward pass, beyond its queries."""

    inputs: torch.Tensor  # [tokens, hidden]
    rotary: nn.Module
    last_position: int
    # Across layers, its one item is the packed inputs as the layers so far have rebuilt them.
    rebuilt: list[torch.Tensor]


class InputKV(PackedKV):
    given: Given

    def attend(
        self,
        module: nn.Module,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring,
        to_come: int,
    ) -> torch.Tensor:
        given, halves = self.given, self._halves(self.given.inputs.float())
        if not self.length:
            self.start(q, halves[0].transpose(0, 1), scoring.scale)
        self.reserve(len(q))
        exact, past = self.store.exact, self.length - self.store.packed
        exact[:, :, past : past + len(q)] = narrow(halves, exact.dtype)
        packed, pages = self._packed_inputs(), self.store.pages
        recent = self._inputs(exact[:, :, : past + len(q)].float())
        inputs = torch.cat([packed, recent]).to(given.inputs.dtype)
        out = self._attend_to(module, inputs, q, k, v, scoring.scale)
        self.advance(len(q))
        if isinstance(self.plan.quantizer, CrossLayerXQuant):
            given.rebuilt[:] = [packed if self.store.pages is pages else self._packed_inputs()]
        del self.given
        return out

    def _attend_to(
        self,
        module: Any,
        inputs: torch.Tensor,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """For one token, the inputs are mixed first, and only the mixtures are projected."""
        keys = self._keys(module, inputs, k.shape[-1])
        if len(q) == 1:
            weights = (q.view(k.shape[1], -1, k.shape[2]) @ keys[0].mT * scale).softmax(-1)
            mixed = module.v_proj(weights @ inputs).unflatten(-1, v.shape[1:])
            return mixed.diagonal(dim1=0, dim2=2).permute(2, 0, 1).reshape(q.shape)
        values = module.v_proj(inputs).view(1, len(inputs), *v.shape[1:]).transpose(1, 2)
        visible = torch.ones(len(q), len(inputs), dtype=torch.bool, device=q.device)
        return scaled_dot_product_attention(
            q.transpose(0, 1)[None],
            keys,
            values,
            visible.tril(len(inputs) - len(q)),
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)

    def _keys(self, module: Any, inputs: torch.Tensor, width: int) -> torch.Tensor:
        """Those of all inputs, as [1, heads, tokens, width]."""
        ages = torch.arange(len(inputs) - 1, -1, -1, device=inputs.device)
        angles = self.given.rotary(inputs, (self.given.last_position - ages)[None])
        keys = module.k_proj(inputs)
        if (norm := getattr(module, "k_norm", None)) is not None:
            keys = norm(keys.view(len(inputs), -1, *norm.weight.shape))
        keys = keys.view(1, len(inputs), -1, width).transpose(1, 2)
        rotate = sys.modules[type(module).__module__].apply_rotary_pos_emb
        rotated: torch.Tensor = rotate(keys, keys[:, :0], *angles)[0]
        return rotated

    def new_pages(self, rows: torch.Tensor, first: int) -> Pages:
        """The difference is from what was rebuilt, so errors don't add up over the layers."""
        if self.given.rebuilt:
            rows = narrow(rows - self._halves(self.given.rebuilt[0][first:]), rows.dtype)
        return super().new_pages(rows, first)

    def _packed_inputs(self) -> torch.Tensor:
        """[tokens, hidden]."""
        parts = [self.store.exact[:, :, :0].float()]
        for page in self.store.pages:
            halves = [rows.decode(page.heads()) for rows in (page.keys, page.values)]
            parts.append(torch.stack(halves)[:, None])
        inputs, rebuilt = self._inputs(torch.cat(parts, dim=2)), self.given.rebuilt
        return inputs + rebuilt[0][: len(inputs)] if rebuilt else inputs

    def _halves(self, inputs: torch.Tensor) -> torch.Tensor:
        """Turns [tokens, hidden] into [2, 1, tokens, width]."""
        axes = self.plan.tables.get("axes")
        return torch.stack((inputs if axes is None else inputs @ axes).chunk(2, dim=-1))[:, None]

    def _inputs(self, halves: torch.Tensor) -> torch.Tensor:
        inputs, tables = torch.cat(list(halves[:, 0]), dim=-1), self.plan.tables
        return inputs @ tables.get("back", tables["axes"].T) if tables else inputs


class _CheckedInputKV(InputKV):
    """Compares what it recomputes for a first prompt with the model's own keys and values."""

    def _attend_to(
        self,
        module: Any,
        inputs: torch.Tensor,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        refusal = "its keys are more than a projection, a norm and RoPE"
        try:
            keys = self._keys(module, inputs, k.shape[-1])[0].transpose(0, 1)
        except (RuntimeError, ValueError) as error:  # Its RoPE takes other shapes or arguments.
            raise CompressError(f"{refusal} ({first_line(error)})") from error
        for found, expected in ((keys, k), (module.v_proj(inputs).view(v.shape), v)):
            if not (found - expected).float().norm() <= TOLERANCE * expected.float().norm():
                raise CompressError(refusal)
        return super()._attend_to(module, inputs, q, k, v, scale)
