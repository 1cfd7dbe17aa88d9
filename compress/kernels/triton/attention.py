# mypy: disable-error-code="no-untyped-def"
"""Decode attention over packed pages, on a GPU. It is bound by reading the codes.

Pages stay where they were allocated, and the kernel finds them through a table of addresses. A
program takes one query and every few pages, and the programs' partial results are merged after.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from compress.formats.cache import BY_HEAD, BY_ROW, Page, Rows
from compress.kernels.attention import Attention, Part, Scoring
from compress.kernels.triton.fields import fields, small_float
from compress.kernels.triton.launch import launch

TILE_KEYS, MOST_SPLITS = 32, 16
MOST_QUERIES = 16  # For more, decoding each page once for a dense product is less work.

# A page's row of the table: the addresses of its keys' tensors, those of its values', its first
# token, and the starts of its heads.
TENSORS = BY_ROW + BY_HEAD
FIELDS = tl.constexpr(len(TENSORS))


class Layout(NamedTuple):
    type: str
    bits: int
    row_bytes: int
    groups: int
    scales: bool
    offsets: bool
    exponents: bool
    channel_scales: bool
    channel_offsets: bool

    @staticmethod
    def of(rows: Rows) -> "Layout":
        present = (getattr(rows, name) is not None for name in Layout._fields[4:])
        return Layout(rows.type, rows.bits, rows.codes.shape[1], rows.groups, *present)


@triton.jit
def _read(entry, field: tl.constexpr, dtype: tl.constexpr, index, inside):
    address = tl.load(entry + field).to(tl.pointer_type(dtype))
    return tl.load(address + index, mask=inside, other=0)


@triton.jit
def _levels(entry, head, row, column, inside, WIDTH: tl.constexpr, L: tl.constexpr):
    codes = tl.load(entry).to(tl.pointer_type(tl.uint8)) + row * L.row_bytes
    if L.type == "table":
        index = head * 16 + fields(codes, column, inside, L.bits)
        x = _read(entry, 4, tl.float32, index, inside)
    elif L.type == "int8":
        x = fields(codes, column, inside, 8).to(tl.float32) - 128
    elif L.type == "float8":
        x = small_float(fields(codes, column, inside, 8), 8, 3).to(tl.float32)
    elif L.type == "sparse":
        marks = fields(codes, column, inside, 1).to(tl.int32)
        index = row * (L.row_bytes // 2) + WIDTH // 16 + tl.cumsum(marks, 1) - 1
        x = _read(entry, 0, tl.float16, index, inside & (marks > 0)).to(tl.float32)
    elif L.type == "float16":
        x = _read(entry, 0, tl.float16, row * WIDTH + column, inside).to(tl.float32)
    else:
        bits = _read(entry, 0, tl.uint16, row * WIDTH + column, inside).to(tl.uint32)
        x = (bits << 16).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _decode(entry, head, row, column, inside, WIDTH: tl.constexpr, L: tl.constexpr):
    x = _levels(entry, head, row, column, inside, WIDTH, L)
    group = row * L.groups + column // (WIDTH // L.groups)
    channel, real = head * WIDTH + column, column < WIDTH
    if L.scales:
        x *= _read(entry, 1, tl.float16, group, inside).to(tl.float32)
    if L.exponents:
        x *= tl.exp2(_read(entry, 3, tl.uint8, group, inside).to(tl.float32) - 127)
    if L.offsets:
        x += _read(entry, 2, tl.float16, group, inside).to(tl.float32)
    if L.channel_scales:
        x *= _read(entry, 5, tl.float16, channel, real).to(tl.float32)
    if L.channel_offsets:
        x += _read(entry, 6, tl.float16, channel, real).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["pages", "past"])  # They grow, and must cause no compilation.
def attend_pages(
    q, out, totals, table, pages, kv_heads, sharing, tokens, past, window, scale, softcap,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    number, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head = number // (tokens * sharing)
    oldest = past + number % tokens + 1 - window
    column = tl.arange(0, COLUMNS)[None, :]
    query = tl.load(q + number * WIDTH + column, mask=column < WIDTH, other=0) * scale
    peak, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    sums = tl.zeros((1, COLUMNS), tl.float32)
    for page in range(split, pages, tl.num_programs(1)):
        entry = table + page * (2 * FIELDS + 2 + kv_heads)
        start, stop = tl.load(entry + 2 * FIELDS + 1 + head), tl.load(entry + 2 * FIELDS + 2 + head)
        start += tl.maximum(oldest - tl.load(entry + 2 * FIELDS), 0)
        for first in range(start, stop, ROWS):
            row = first + tl.arange(0, ROWS)[:, None]
            inside = (row < stop) & (column < WIDTH)
            keys = _decode(entry, head, row, column, inside, WIDTH, KEYS)
            scores = tl.sum(query * keys, 1, keep_dims=True)
            if softcap > 0:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
            scores = tl.where(row < stop, scores, -3e38)
            higher = tl.maximum(peak, tl.max(scores))
            keep, weights = tl.exp(peak - higher), tl.exp(scores - higher)
            values = _decode(entry + FIELDS, head, row, column, inside, WIDTH, VALUES)
            sums = sums * keep + tl.sum(weights * values, 0, keep_dims=True)
            total, peak = total * keep + tl.sum(weights), higher
    at = split * tl.num_programs(0) + number
    total = tl.maximum(total, 1e-30)  # A program may have had no keys.
    tl.store(out + at * WIDTH + column, sums / total, mask=column < WIDTH)
    tl.store(totals + at, peak + tl.log(total))


class TritonAttention(Attention):
    def _packed_parts(self, q: torch.Tensor, past: int, scoring: Scoring) -> Iterator[Part]:
        kv_heads, sharing, tokens, width = q.shape
        if tokens > MOST_QUERIES:
            yield from super()._packed_parts(q, past, scoring)
            return
        for (keys, values), table in self._tables.items():
            splits = min(MOST_SPLITS, len(table))
            out, totals = (q.new_empty(splits, *shape) for shape in (q.shape, q.shape[:-1]))
            launch(
                attend_pages,
                (q.numel() // width, splits),
                *(q.contiguous(), out, totals, table, len(table)),
                *(kv_heads, sharing, tokens, past, scoring.window),
                *(scoring.scale, scoring.softcap),
                WIDTH=width,
                COLUMNS=triton.next_power_of_2(width),
                ROWS=TILE_KEYS,
                KEYS=keys,
                VALUES=values,
            )
            yield (out * totals.softmax(0)[..., None]).sum(0), totals.logsumexp(0)

    @cached_property
    def _tables(self) -> dict[tuple[Layout, Layout], torch.Tensor]:
        """A table of pages for each pair of layouts that their keys and values have."""
        entries = defaultdict(list)
        for page in self.store.pages:
            entries[Layout.of(page.keys), Layout.of(page.values)].append(_entry(page))
        device = self.store.exact.device
        return {layouts: torch.tensor(rows, device=device) for layouts, rows in entries.items()}


def _entry(page: Page) -> list[int]:
    tensors = [getattr(rows, name) for rows in (page.keys, page.values) for name in TENSORS]
    return [*(0 if x is None else x.data_ptr() for x in tensors), page.first, *page.starts]
