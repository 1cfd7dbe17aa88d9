"""The two kinds of method: quantizers store tokens, and eviction policies choose which to keep."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import torch
from pydantic import Field, field_validator
from torch import nn

from compress.errors import CompressError
from compress.formats import Tensors
from compress.formats.cache import Rows
from compress.plugins import Registry
from compress.solve import Options

if TYPE_CHECKING:
    from compress.kv.cache import QuantizedKVCache
    from compress.kv.factory import CacheFactory
    from compress.kv.forward import Inputs
    from compress.kv.state import LayerPlan

DEFAULT_FRACTION = 0.5


@dataclass(frozen=True)
class CachedTokens:
    """What one layer has of one sequence, oldest first. Shorter heads are padded at the end."""

    tokens: torch.Tensor  # [heads, rows]: each row's place in the text, or -1.
    keys: torch.Tensor  # [heads, rows, width], after RoPE.
    values: Callable[[], torch.Tensor]
    queries: torch.Tensor  # [heads, sharing, count, width]: those of the latest tokens.
    length: int  # Of the text.
    scale: float  # Of attention's scores.
    # Only in `prepare`: RoPE's frequencies, and the layer's attention module.
    frequencies: torch.Tensor | None = None
    module: nn.Module | None = None

    def attention(self, count: int) -> torch.Tensor:
        """[heads, rows]: the attention that each gets from the last `count` queries."""
        queries = self.queries[:, :, -count:]
        places = torch.arange(self.length - queries.shape[2], self.length, device=queries.device)
        tokens = self.tokens[:, None, None]
        scores = queries @ self.keys[:, None].mT * self.scale
        hidden = (tokens < 0) | (tokens > places[:, None])
        return scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num(0).sum((1, 2))


class CacheMethod(Options):
    """Its fields are the options of a spec, and the first line of its docstring describes it."""

    name: ClassVar[str]
    main_option: ClassVar[str] = "bits"  # The one that needs no name, as in `kivi:2`.
    calibrated: ClassVar[bool] = False
    recommended: ClassVar[bool] = False  # `compress list` shows the others as for comparison.

    def prepare(self, samples: list[CachedTokens]) -> Tensors:
        """The tables for one layer. Unless the method is calibrated, it sees random tokens."""
        return {}

    # The hooks below are for methods that do more than encode or score tokens.

    def fit(self, plans: list["LayerPlan"], decoder: nn.Module) -> list["LayerPlan"]:
        """Adapts the layers' plans, or raises `CompressError` for a model that it can't serve."""
        return plans

    def verify(self, factory: "CacheFactory", ids: torch.Tensor) -> None:
        """Tries the finished factory on a few tokens, and raises `CompressError` if it is wrong."""

    def rewrite(self, inputs: "Inputs", cache: "QuantizedKVCache") -> "Inputs":
        """Changes a call of the decoder before it runs."""
        return inputs

    def during(self, inputs: "Inputs", cache: "QuantizedKVCache") -> AbstractContextManager[None]:
        """A context around each pass of the decoder."""
        return nullcontext()


class CacheQuantizer(CacheMethod):
    """Keeps 16 bits."""

    name: ClassVar[str] = "16bit"
    stores_keys: ClassVar[bool] = True  # Otherwise no policy and no attention kernel can read it.

    sinks: int = Field(default=4, ge=0)  # The first tokens stay exact,
    window: int = Field(default=16, ge=0, le=4096)  # and so do the latest.
    step: int = Field(default=32, ge=1, le=1024)  # Tokens are packed this many at a time.
    page: int = Field(default=128, ge=1)  # The most tokens that share their channels' factors.

    def encode(
        self, keys: torch.Tensor, values: torch.Tensor, tables: Tensors
    ) -> tuple[Rows, Rows]:
        """Both are [heads, tokens, width], in the tables' `bases` if they have any."""
        return Rows.exact(keys), Rows.exact(values)


class Selection(NamedTuple):
    kept: torch.Tensor  # [heads, rows]
    # Rows to store afresh: a mask, and keys and values in the shape of the old ones.
    rewritten: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None = None


class CachePolicy(CacheMethod):
    main_option: ClassVar[str] = "budget"
    reads_queries: ClassVar[bool] = False

    budget: int | float = DEFAULT_FRACTION  # Tokens for each head, or a fraction of the text.
    sinks: int = Field(default=4, ge=0)  # The first tokens are always kept,
    window: int = Field(default=32, ge=1, le=4096)  # and so are the latest.

    @field_validator("budget", mode="before")
    @classmethod
    def _read_budget(cls, given: Any) -> int | float:
        text = str(given).strip()
        try:
            number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        except ValueError:
            number = 0.0
        if text.isdecimal():
            return int(text)
        if not 0 < number <= 1:
            raise ValueError("give a number of tokens, or a fraction such as 0.25 or 25%")
        return number

    def fit(self, plans: list["LayerPlan"], decoder: nn.Module) -> list["LayerPlan"]:
        if all(plan.window for plan in plans):
            raise CompressError("every layer has a sliding window, so there is nothing to evict")
        queries = self.window if self.reads_queries else 0
        return [
            plan
            if plan.window
            else replace(plan, policy=self, kept_queries=max(queries, plan.kept_queries))
            for plan in plans
        ]

    def budget_for(self, length: int) -> int:
        if isinstance(self.budget, int):
            return self.budget
        return max(round(self.budget * length), self.sinks + self.window)

    def scores(self, cached: CachedTokens, tables: Tensors) -> torch.Tensor:
        """Gives each row a score, as [heads, rows]. The highest are kept."""
        raise NotImplementedError

    def select(self, cached: CachedTokens, budget: int, tables: Tensors) -> Selection:
        return Selection(self.best(cached, self.scores(cached, tables), budget))

    def protected(self, cached: CachedTokens) -> torch.Tensor:
        tokens = cached.tokens
        return (tokens >= 0) & ((tokens < self.sinks) | (tokens >= cached.length - self.window))

    def best(
        self, cached: CachedTokens, scores: torch.Tensor, count: int | torch.Tensor
    ) -> torch.Tensor:
        """Marks `count` rows of each head: the protected ones, then those that score highest."""
        scores = scores.masked_fill(self.protected(cached), torch.inf)
        order = scores.masked_fill(cached.tokens < 0, -torch.inf).argsort(
            descending=True, stable=True
        )
        return (order.argsort() < count) & (cached.tokens >= 0)


CACHE_METHODS: Registry[type[CacheMethod]] = Registry("KV cache", "compress.caches")

M = TypeVar("M", bound=type[CacheMethod])


def register_cache(name: str) -> Callable[[M], M]:
    """Makes a subclass of `CacheQuantizer` or `CachePolicy` usable in a spec."""

    def register(method: M) -> M:
        method.name = name
        CACHE_METHODS.add(name, method)
        return method

    return register


register_cache("16bit")(CacheQuantizer)
