"""Fits a spec to a model: what the model can't have is refused, and each layer gets its tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from compress.arch import Unsupported
from compress.arch.memory import attention_shapes, keyless_mixers
from compress.errors import CompressError, first_line
from compress.formats import Tensors
from compress.kernels.attention import Scoring
from compress.kernels.cpu.attention import is_served
from compress.kv.base import LayerState
from compress.kv.cache import CacheLayer, QuantizedKVCache
from compress.kv.forward import CHUNK_TOKENS, QuantizedForward
from compress.kv.recurrent import state_without_keys
from compress.kv.registry import CachedTokens, CacheMethod, CacheQuantizer
from compress.kv.spec import Spec
from compress.kv.state import LayerPlan, PackedKV

PROBE_TOKENS = 16

# Takes a layer's index among those that attend, and what the layer sees of each sample.
Observe = Callable[[int, list[CachedTokens]], None]


def check_config(model: PreTrainedModel, spec: Spec) -> None:
    """Refuses what the config rules out. Only making a factory shows that a model can have it."""
    with _refusing(model, spec):
        _plans(model, spec)


def random_tokens(model: PreTrainedModel) -> torch.Tensor:
    """[1, PROBE_TOKENS] on the model's device, the same at every call."""
    vocabulary = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (1, PROBE_TOKENS), generator=generator, device="cpu")
    return ids.to(model.device)


class CacheFactory:
    """Makes caches of one kind for one model."""

    def __init__(
        self,
        model: PreTrainedModel,
        spec: Spec,
        samples: torch.Tensor | None = None,
        calibration: Tensors | None = None,
    ) -> None:
        """A calibrated spec needs `samples` of tokens, or the `calibration` that they once gave."""
        self.spec = spec
        self.attention_modules: list[nn.Module] = []
        self._keys: list[torch.Tensor] = []  # One token's, for each layer.
        self._queries: list[tuple[torch.Tensor, float]] = []  # Their shape, and their scale.
        self._dtype = model.dtype
        with _refusing(model, spec), torch.no_grad():
            self.plans = _plans(model, spec)
            mixers = keyless_mixers(model)
            self.has_recurrent_layers = any(mixers.values())
            # What makes a state, for each block that has no plan.
            self.keyless = {
                index: partial(state_without_keys, mixer, model.dtype, model.device)
                for index, mixer in mixers.items()
            }
            self.forward = QuantizedForward.of(model.get_decoder())
            ids = random_tokens(model)
            self._observe(ids, partial(self._prepare_without_text, calibration))
            if len(self.attention_modules) != len(self.plans):
                raise CompressError("not every layer stores keys once and attends to them")
            if spec.calibrated and calibration is None:
                assert samples is not None
                self._observe(samples[:, :CHUNK_TOKENS].to(model.device), self._calibrate)
            for method in spec.methods.values():
                method.verify(self, ids)
        self.has_cpu_kernel = spec.quantizer.stores_keys and all(
            map(_has_cpu_kernel, self.plans, self._keys)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "CacheFactory":
        return self

    @property
    def values_per_token(self) -> int:
        """The number of values that an ordinary cache would store for each token."""
        return sum(2 * keys.numel() for keys in self._keys)

    @property
    def keeps_every_token(self) -> bool:
        return self.spec.policy is None and not any(plan.window for plan in self.plans)

    @property
    def has_hooks(self) -> bool:
        """Whether a method needs prompts to go through the modules."""
        hooks = (CacheMethod.rewrite, CacheMethod.during)
        return any((type(m).rewrite, type(m).during) != hooks for m in self.spec.methods.values())

    def start(self, states: list[LayerState]) -> None:
        """Prepares one sequence's empty states for the native step."""
        packed = [state for state in states if isinstance(state, PackedKV)]
        for state, keys, (queries, scale) in zip(packed, self._keys, self._queries, strict=True):
            state.start(queries, keys.transpose(0, 1), scale)

    def bytes_per_token(self) -> float:
        """The most that a packed token takes, as a page of each layer shows, without eviction."""
        if not self.spec.quantizer.stores_keys:
            return 2.0 * self.values_per_token
        nbytes = 0.0
        for plan, keys in zip(self.plans, self._keys, strict=True):
            # Large noise, since a method may spend fewer bytes on keys that are small or alike.
            shape = len(keys), plan.quantizer.step, keys.shape[-1]
            page = (100 * torch.randn(shape, generator=torch.Generator(), device="cpu")).to(
                keys.device, torch.bfloat16
            )
            for rows in plan.quantizer.encode(page, page, plan.tables):
                nbytes += sum(t.nbytes for t in rows.tensors().values()) / plan.quantizer.step
        return nbytes

    def new_cache(self) -> QuantizedKVCache:
        return QuantizedKVCache(self, self.spec, self.plans)

    def calibration(self) -> Tensors:
        """The tables that came from text, by `layer.role.name`."""
        return {
            f"{index}.{role}.{name}": table.cpu().contiguous()
            for index, plan in enumerate(self.plans)
            for role, method, tables in _roles(plan)
            if method.calibrated
            for name, table in tables.items()
        }

    def _prepare_without_text(
        self, stored: Tensors | None, index: int, samples: list[CachedTokens]
    ) -> None:
        assert samples[0].module is not None
        self.attention_modules.append(samples[0].module)
        self._keys.append(samples[0].keys[:, :1].clone())
        queries = samples[0].queries.flatten(0, 1)[:, :0].transpose(0, 1)
        self._queries.append((queries.to(self._dtype, copy=True), samples[0].scale))
        for role, method, tables in _roles(self.plans[index]):
            if not method.calibrated or stored is not None:
                tables |= method.prepare(samples)
            if method.calibrated and stored is not None:
                _restore(tables, stored, f"{index}.{role}.")

    def _calibrate(self, index: int, samples: list[CachedTokens]) -> None:
        for _, method, tables in _roles(self.plans[index]):
            if method.calibrated:
                tables |= method.prepare(samples)

    def _observe(self, ids: torch.Tensor, observe: Observe) -> None:
        """Shows each layer's keys, values and queries to `observe`, and keeps none."""
        rotary = getattr(self.forward.decoder, "rotary_emb", None)
        frequencies = getattr(rotary, "inv_freq", None)
        exact = CacheQuantizer(window=ids.shape[1], step=1)
        plans = [LayerPlan(plan.window, exact, PackedKV) for plan in self.plans]
        cache = QuantizedKVCache(self, Spec(exact, None), plans)
        for number, layer in enumerate(cache.attention_layers):
            cache.layers[layer.index] = _ObservedLayer(layer, partial(observe, number), frequencies)
        self.forward(input_ids=ids, cache=cache)


class _ObservedLayer(CacheLayer):
    def __init__(
        self,
        layer: CacheLayer,
        observe: Callable[[list[CachedTokens]], None],
        frequencies: torch.Tensor | None,
    ) -> None:
        super().__init__(layer.index, layer.plan, layer._columns)
        self._observe, self._frequencies = observe, frequencies

    def attend(
        self, module: nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        _, length, heads, _ = k.shape
        frequencies = None if self._frequencies is None else self._frequencies.float().to(k.device)
        samples = [
            CachedTokens(
                tokens=torch.arange(length, device=k.device).expand(heads, length),
                keys=keys.float(),
                values=values.float,
                queries=queries.float().unflatten(0, (heads, -1)),
                length=length,
                scale=scoring.scale,
                frequencies=frequencies,
                module=module,
            )
            for queries, keys, values in zip(*(x.transpose(1, 2) for x in (q, k, v)), strict=True)
        ]
        self._observe(samples)
        sequences = zip(q, k, v, strict=True)
        outputs = [PackedKV(self.plan).attend(module, *qkv, scoring, 0) for qkv in sequences]
        return torch.stack(outputs).to(q.dtype)


@contextmanager
def _refusing(model: PreTrainedModel, spec: Spec) -> Iterator[None]:
    refusal = f"{type(model).__name__} can't have the KV cache {spec}"
    try:
        yield
    except (CompressError, Unsupported) as error:
        raise CompressError(f"{refusal}: {first_line(error)}") from error
    except (AttributeError, TypeError) as error:  # It took our stand-ins for keys as tensors.
        raise CompressError(
            f"{refusal}: its attention works on the keys in a way of its own ({first_line(error)})"
        ) from error


def _plans(model: PreTrainedModel, spec: Spec) -> list[LayerPlan]:
    plans = [LayerPlan(shape.window, spec.quantizer, PackedKV) for shape in attention_shapes(model)]
    for method in spec.methods.values():
        plans = method.fit(plans, model.get_decoder())
    return plans


def _roles(plan: LayerPlan) -> list[tuple[str, CacheMethod, Tensors]]:
    roles: list[tuple[str, CacheMethod, Tensors]] = [("quantizer", plan.quantizer, plan.tables)]
    return [*roles, ("policy", plan.policy, plan.policy_tables)] if plan.policy else roles


def _has_cpu_kernel(plan: LayerPlan, keys: torch.Tensor) -> bool:
    rows = plan.quantizer.encode(keys.half(), keys.half(), plan.tables)
    return keys.is_cpu and is_served(keys.shape[-1], rows)


def _restore(tables: Tensors, stored: Tensors, prefix: str) -> None:
    """Takes the stored tables, which must be shaped like those that random tokens gave."""
    for name, like in tables.items():
        table = stored.get(prefix + name)
        if table is None or table.shape != like.shape or not table.isfinite().all():
            raise CompressError(f"the stored calibration has no fitting {prefix}{name}")
        tables[name] = table.to(like).contiguous()
