"""What one layer of a quantized KV cache remembers of one sequence.

New tokens are stored exactly, in 16 bits. Every `step` tokens, those older than the quantizer's
`window` are packed into pages, and an eviction policy may then drop some. Each sequence counts its
own tokens, so it is packed alike whether it runs alone or in a batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import nn

from compress.formats import Tensors
from compress.formats.cache import Pages, Store
from compress.kernels import prepare_attention
from compress.kernels.attention import Attention, Scoring
from compress.kv.base import LayerState
from compress.kv.pages import RowsByHead, new_pages
from compress.kv.registry import CachedTokens, CachePolicy, CacheQuantizer
from compress.util.memory import return_freed_memory

WORTH_RETURNING = 1 << 21  # In bytes of exact rows. Their pages would pin the heap around them.
CROP_MARGIN = 64  # A sliding layer keeps this many more, so that a draft can be taken back.


@dataclass(frozen=True)
class LayerPlan:
    """What is fixed about a layer. All caches from one factory share it."""

    window: int | None
    quantizer: CacheQuantizer
    state: type["PackedKV"]
    policy: CachePolicy | None = None
    tables: Tensors = field(default_factory=dict)
    policy_tables: Tensors = field(default_factory=dict)
    kept_queries: int = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "LayerPlan":
        return self


class PackedKV(LayerState):
    """Its first tokens come through `attend`, or through the native step after `start`."""

    store: Store

    def __init__(self, plan: LayerPlan) -> None:
        super().__init__()
        self.plan = plan
        self.to_come = 0  # The prompt's tokens in later chunks, which a policy's budget goes by.
        self._until_packing = self._expected = 0
        self._kernel: Attention | None = None
        self._scale = 1.0

    def attend(
        self,
        module: nn.Module,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        scoring: Scoring,
        to_come: int,
    ) -> torch.Tensor:
        """Adds tokens, and attends. The tensors and the result are [tokens, heads, width]."""
        self.to_come = to_come
        if not self.length:
            self.start(q, k, scoring.scale)
        self.reserve(len(q))
        out = self.kernel(q, k, v, self.length, scoring)
        self.advance(len(q))
        return out

    @property
    def kernel(self) -> Attention:
        if self._kernel is None or self._kernel.store is not self.store:
            self._kernel = prepare_attention(self.store)
        return self._kernel

    @property
    def native(self) -> Any:
        """The cache as the C++ step takes it."""
        kernel: Any = self.kernel
        return kernel.cache

    @property
    def exact_rows(self) -> torch.Tensor:
        """[(keys, values), heads, tokens, width] of the tokens that are not packed."""
        return self.store.exact[:, :, : self.length - self.store.packed]

    @property
    def undoable(self) -> float:
        """Packing can't be undone, and neither can a change to the ring of queries."""
        return 0 if self.plan.kept_queries else max(0, self._until_packing - 1)

    def expect(self, tokens: int) -> None:
        """Nothing is packed until they have all come, so they attend to each other exactly."""
        self.reserve(tokens)
        self._expected = self.length + tokens

    def reserve(self, tokens: int, guesses: int = 0) -> None:
        needed = self.length - self.store.packed + tokens
        if needed > self.store.exact.shape[2]:
            self.store = replace(self.store, exact=self._with_room(self.exact_rows, needed))

    def advance(self, tokens: int) -> None:
        self.length += tokens
        self._until_packing -= tokens
        if self._until_packing <= 0 and self.length >= self._expected:
            self._pack(self.length + self.to_come)
            self._until_packing = self.plan.quantizer.step

    def can_return_to(self, length: int) -> bool:
        window = self.plan.window
        if window is None or not 0 < length < self.store.packed or not self.store.pages:
            return True
        return self.store.pages[0].first <= max(0, length - window + 1)

    def drop(self, tokens: int) -> None:
        self.length, self._expected = self.length - tokens, 0
        self._until_packing = min(self.plan.quantizer.step, self._until_packing + tokens)
        if not self.length:
            self._until_packing = 0
        elif self.length < self.store.packed:
            pages = (page.before(self.length) for page in self.store.pages)
            remaining = tuple(page for page in pages if page.starts[-1])
            self.store = replace(self.store, pages=remaining, packed=self.length)

    def copy(self) -> Self:
        """The two share their pages, which never change."""
        twin = type(self)(self.plan)
        vars(twin).update(self.__getstate__())
        if self.length:
            queries = None if self.store.queries is None else self.store.queries.clone()
            twin.store = replace(self.store, exact=self.store.exact.clone(), queries=queries)
        return twin

    def copy_from(self, other: Self, tokens: int) -> None:
        vars(self).update(vars(other.copy()))
        self.drop(other.length - tokens)

    def cached_tokens(self) -> tuple[RowsByHead, CachedTokens]:
        """All that the layer holds, decoded for a policy."""
        store = self.store
        rows = RowsByHead(store.pages, self.exact_rows, store.packed, store.bases)
        queries = store.exact[0, :, :0]
        if store.queries is not None:
            queries = store.queries.roll(-self.length, dims=1)[:, -rows.length :]
        return rows, rows.cached_tokens(queries, self._scale)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kernel": None}

    def tensors(self) -> Iterator[torch.Tensor]:
        if self.length:
            yield from self.store.tensors()
            yield from (*self.plan.tables.values(), *self.plan.policy_tables.values())

    def start(self, q: torch.Tensor, k: torch.Tensor, scale: float) -> None:
        """Makes an empty store for queries and keys like these."""
        self._scale = scale
        _, kv_heads, width = k.shape
        dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float16
        queries = None
        if self.plan.kept_queries:
            queries = k.new_zeros((q.shape[1], self.plan.kept_queries, width), dtype=dtype)
        exact = k.new_zeros((2, kv_heads, 0, width), dtype=dtype)
        self.store = Store(exact, bases=self.plan.tables.get("bases"), queries=queries)

    def _pack(self, text_length: int) -> None:
        """Packs what has left the window, and evicts what is not to be kept."""
        plan, rows, exact_bytes = self.plan, self.exact_rows, self.store.exact.nbytes
        leaving = max(0, rows.shape[2] - plan.quantizer.window)
        first = self.store.packed
        self.store = replace(
            self.store,
            exact=self._with_room(rows[:, :, leaving:], 0),
            pages=self.store.pages + self.new_pages(rows[:, :, :leaving], first),
            packed=first + leaving,
        )
        self._kernel = None  # It would hold the prompt's exact rows until the next pass.
        self.store = replace(self.store, pages=self._pages_to_keep(text_length))
        if rows.is_cpu and exact_bytes >= WORTH_RETURNING:
            del rows
            return_freed_memory()

    def new_pages(self, rows: torch.Tensor, first: int) -> Pages:
        """Packs exact rows that follow `first` tokens. A method's own state may do it otherwise."""
        return new_pages(rows, first, self.plan.quantizer, self.plan.tables)

    def _pages_to_keep(self, text_length: int) -> Pages:
        plan, pages = self.plan, self.store.pages
        if plan.window is not None:
            oldest = self.store.packed - plan.window - CROP_MARGIN
            return tuple(page for page in pages if page.first + page.starts[1] > oldest)
        if plan.policy is None or not pages:
            return pages
        budget = plan.policy.budget_for(text_length)
        # The queries that say what matters are the prompt's last.
        awaits_queries = plan.policy.reads_queries and text_length > self.length
        if self.length <= budget or awaits_queries:
            return pages
        rows, cached = self.cached_tokens()
        selection = plan.policy.select(cached, budget, plan.policy_tables)
        return rows.pages_after(selection, plan.quantizer, plan.tables)

    def _with_room(self, rows: torch.Tensor, capacity: int) -> torch.Tensor:
        capacity = max(capacity, self.plan.quantizer.window + self.plan.quantizer.step)
        # Outside inference mode too, since a cache that began in it may go on without.
        with torch.inference_mode(False):
            exact = rows.new_zeros((*rows.shape[:2], capacity, rows.shape[3]))
        exact[:, :, : rows.shape[2]] = rows
        return exact
