"""Attention over a packed cache: the interface, and the reference that decodes a page at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from compress.formats.cache import Page, Store, narrow

NO_WINDOW = 1 << 40

# Attention over some of the keys: its result [..., width], and the log of its total weight [...].
Part = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Place:
    """Where new tokens go."""

    past: int  # The slots of the exact part that are in use, padding included.
    seen: int  # All slots so far.
    visible: np.ndarray | None  # [sequences, past + new tokens], or None if there is no padding.


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int = NO_WINDOW
    softcap: float = 0.0
    sinks: torch.Tensor | None = None  # [heads]: the scores of keys that have no value.


class Attention:
    def __init__(self, store: Store) -> None:
        self.store = store

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, place: Place, scoring: Scoring
    ) -> torch.Tensor:
        """Stores k and v, and attends. All four are [sequences, tokens, heads, width]."""
        q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
        q = self._remember(q, k, v, place)
        out, total = self._exact_part(q, place, scoring)
        if scoring.sinks is not None:
            sinks = scoring.sinks.float().view(-1, q.shape[2], 1).expand_as(total)
            out, total = merge((out, total), (torch.zeros_like(out), sinks))
        for sequences, part in self._packed_parts(q, place, scoring):
            out[sequences], total[sequences] = merge((out[sequences], total[sequences]), part)
        if self.store.bases is not None:
            out = out @ self.store.bases[2, :, None]
        return out.flatten(1, 2).transpose(1, 2)

    def _remember(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, place: Place
    ) -> torch.Tensor:
        """Gives the queries in the keys' basis: [sequences, key heads, sharing, tokens, width]."""
        store, tokens = self.store, q.shape[2]
        if (ring := store.queries) is not None:
            latest = torch.arange(max(0, tokens - ring.shape[2]), tokens, device=q.device)
            ring[:, :, (place.seen + latest) % ring.shape[2]] = narrow(q[:, :, latest], ring.dtype)
        q = q.unflatten(1, (k.shape[1], -1))
        if store.bases is not None:
            q, k, v = q @ store.bases[0, :, None], k @ store.bases[0], v @ store.bases[1]
        new = narrow(torch.stack([k, v]), store.exact.dtype)
        store.exact[..., place.past : place.past + tokens, :] = new
        return q

    def _exact_part(self, q: torch.Tensor, place: Place, scoring: Scoring) -> Part:
        slots = torch.arange(place.past + q.shape[3], device=q.device)
        ages = slots[place.past :, None] - slots
        seen = (ages >= 0) & (ages < scoring.window)
        if place.visible is not None:
            seen = seen & torch.from_numpy(place.visible).to(q.device)[:, None, None, None]
        keys, values = self.store.exact[..., None, : len(slots), :].float()
        return _attend(q, keys, values, seen, scoring)

    def _packed_parts(
        self, q: torch.Tensor, place: Place, scoring: Scoring
    ) -> Iterator[tuple[int | slice, Part]]:
        for sequence, (pages, packed) in enumerate(
            zip(self.store.pages, self.store.packed, strict=True)
        ):
            tokens = packed + place.past + torch.arange(q.shape[3], device=q.device)
            for page in pages:
                yield sequence, _page_part(q[sequence], page, tokens, scoring)


def merge(first: Part, second: Part) -> Part:
    total = torch.logaddexp(first[1], second[1])
    shares = [(part[1] - total).exp().nan_to_num(0)[..., None] for part in (first, second)]
    return first[0] * shares[0] + second[0] * shares[1], total


def _page_part(q: torch.Tensor, page: Page, tokens: torch.Tensor, scoring: Scoring) -> Part:
    heads, ranks = page.heads(), page.ranks()
    padded = q.new_zeros(2, len(q), 1, max(page.counts), q.shape[-1])
    padded[:, heads, 0, ranks] = torch.stack([page.keys.decode(heads), page.values.decode(heads)])
    slots = torch.arange(padded.shape[3], device=q.device)
    held = slots < slots.new_tensor(page.counts)[:, None, None, None]
    near = tokens[:, None] - (page.first + slots) < scoring.window
    return _attend(q, padded[0], padded[1], held & near, scoring)


def _attend(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, seen: torch.Tensor, scoring: Scoring
) -> Part:
    scores = q @ keys.mT * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~seen, -torch.inf)
    return scores.softmax(-1).nan_to_num(0) @ values, scores.logsumexp(-1)
