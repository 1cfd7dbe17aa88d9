"""Stored forms of keys and values, and the plain torch that defines what they hold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self

import torch

from compress.formats.bits import unpack_bits

RowType = Literal["bfloat16", "float16", "int8", "float8", "table", "sparse"]

BY_ROW = ("codes", "scales", "offsets", "exponents")
BY_HEAD = ("levels", "channel_scales", "channel_offsets")


@dataclass(frozen=True)
class Rows:
    """Vectors of some heads: (level · scale + offset) · channel scale + channel offset.

    A row of `codes` is bytes. For `int8` a level is the byte less 128, for `float8` it is E4M3, and
    for `table` the codes are `bits` wide and index `levels`. A `sparse` row is a bitmap, followed
    by the FP16 values that it marks.

    A subclass may hold more tensors and decode otherwise. Only the reference attention reads it.
    """

    by_row: ClassVar[tuple[str, ...]] = BY_ROW

    type: RowType
    width: int
    codes: torch.Tensor
    bits: int = 0
    levels: torch.Tensor | None = None  # FP32 [heads, 16], which repeat after 2^bits.
    scales: torch.Tensor | None = None  # FP16 [rows, groups]
    offsets: torch.Tensor | None = None  # FP16 [rows, groups]
    exponents: torch.Tensor | None = None  # uint8 [rows, groups]: scales of 2^(e - 127)
    channel_scales: torch.Tensor | None = None  # FP16 [heads, width]
    channel_offsets: torch.Tensor | None = None  # FP16 [heads, width]

    @staticmethod
    def exact(x: torch.Tensor) -> "Rows":
        """For 16-bit x [..., width]."""
        codes = x.reshape(-1, x.shape[-1]).clone().view(torch.uint8)
        return Rows("bfloat16" if x.dtype == torch.bfloat16 else "float16", x.shape[-1], codes)

    def tensors(self, names: tuple[str, ...] = ()) -> dict[str, torch.Tensor]:
        names = names or self.by_row + BY_HEAD
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    @property
    def groups(self) -> int:
        scales = self.exponents if self.scales is None else self.scales
        return 1 if scales is None else scales.shape[1]

    def take(self, rows: torch.Tensor) -> Self:
        taken: dict[str, Any] = {name: x[rows] for name, x in self.tensors(self.by_row).items()}
        return replace(self, **taken)

    def decode(self, heads: torch.Tensor) -> torch.Tensor:
        """FP32 [rows, width]. `heads` [rows] tells which head each is from."""
        x = self._levels(heads).unflatten(1, (self.groups, -1))
        if self.scales is not None:
            x = x * self.scales[..., None]
        if self.exponents is not None:
            x = x * torch.exp2(self.exponents[..., None] - 127.0)
        if self.offsets is not None:
            x = x + self.offsets[..., None]
        x = x.flatten(1)
        if self.channel_scales is not None:
            x = x * self.channel_scales[heads]
        return x if self.channel_offsets is None else x + self.channel_offsets[heads]

    def _levels(self, heads: torch.Tensor) -> torch.Tensor:
        if self.type == "int8":
            return self.codes.float() - 128
        if self.type == "table":
            assert self.levels is not None
            return self.levels[heads].gather(
                1, unpack_bits(self.codes, self.bits, self.width).long()
            )
        if self.type == "sparse":
            marks = unpack_bits(self.codes[:, : self.width // 8], 1, self.width).bool()
            kept = self.codes[:, self.width // 8 :].clone().view(torch.float16).float()
            return kept.new_zeros(marks.shape).masked_scatter_(marks, kept)
        dtype = torch.float8_e4m3fn if self.type == "float8" else getattr(torch, self.type)
        return self.codes.view(dtype).float()


@dataclass(frozen=True, eq=False)
class Page:
    """Some tokens of one sequence. It never changes, so beams and copies of a cache share it."""

    keys: Rows
    values: Rows
    starts: tuple[int, ...]  # Head h has the rows from starts[h] to starts[h + 1].
    first: int  # The tokens before it. Padding is neither counted nor stored.
    places: torch.Tensor | None = None  # int32 [rows]: each one's token, once some are missing.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def counts(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.starts)]

    def heads(self) -> torch.Tensor:
        """The head of each row."""
        return torch.repeat_interleave(torch.tensor(self.counts)).to(self.keys.codes.device)

    def tokens(self) -> torch.Tensor:
        """The token of each row."""
        return self.first + self.ranks() if self.places is None else self.places.long()

    def ranks(self) -> torch.Tensor:
        """Each row's place among those of its head."""
        heads = self.heads()
        return torch.arange(len(heads), device=heads.device) - heads.new_tensor(self.starts)[heads]

    def keeping(self, kept: torch.Tensor) -> "Page":
        """With the rows that a mask marks."""
        if kept.all():
            return self
        counts = self.heads()[kept].bincount(minlength=len(self.counts))
        starts = (0, *counts.cumsum(0).tolist())
        places = self.tokens()[kept].int()
        return Page(self.keys.take(kept), self.values.take(kept), starts, self.first, places)

    def before(self, token: int) -> "Page":
        page = self.keeping(self.tokens() < token)
        return page if self.places is not None else replace(page, places=None)

    def tensors(self) -> Iterator[torch.Tensor]:
        yield from self.keys.tensors().values()
        yield from self.values.tensors().values()
        if self.places is not None:
            yield self.places


Pages = tuple[Page, ...]


@dataclass(frozen=True)
class Store:
    """All that one layer holds of one sequence: some pages, and after them the exact part."""

    exact: torch.Tensor  # [(keys, values), KV heads, capacity, width], of 16 bits
    pages: Pages = ()
    packed: int = 0  # The tokens that have left the exact part.
    # FP32 [(keys, values, values back), 1 or KV heads, width, width]. Pages and the exact part
    # hold x @ basis.
    bases: torch.Tensor | None = None
    queries: torch.Tensor | None = None  # [heads, count, width]: a ring of the latest.

    def tensors(self) -> Iterator[torch.Tensor]:
        yield from (x for x in (self.exact, self.bases, self.queries) if x is not None)
        for page in self.pages:
            yield from page.tensors()


def narrow(x: torch.Tensor, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """Values past the type's range saturate."""
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).contiguous()
