# mypy: disable-error-code="no-untyped-def"
"""All of a decoder's step that is no product, for one token of each sequence.

Each is bound by its launch, so neighbours are fused. The cache is [2, sequences, key heads,
capacity, width], and `slot` points at the number of tokens that it held before this step. Shapes
never change, so a CUDA graph can replay them.
"""

import triton
import triton.language as tl


@triton.jit
def _normalised(x, weight, column, eps, WIDTH: tl.constexpr):
    gain = tl.load(weight + column, mask=column < WIDTH, other=0)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain


@triton.jit
def add_and_normalise(
    hidden, added, after, before, out, after_eps, before_eps,
    ADDS: tl.constexpr, HAS_AFTER: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """hidden += after(added), and out = before(hidden)."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(hidden + at, mask=inside, other=0)
    if ADDS:
        more = tl.load(added + at, mask=inside, other=0).to(tl.float32)
        if HAS_AFTER:
            more = _normalised(more, after, column, after_eps, WIDTH)
        x += more
        tl.store(hidden + at, x, mask=inside)
    tl.store(out + at, _normalised(x, before, column, before_eps, WIDTH), mask=inside)


@triton.jit
def gate(both, out, width, GELU: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(both + 2 * token * width + column, mask=column < width).to(tl.float32)
    up = tl.load(both + (2 * token + 1) * width + column, mask=column < width).to(tl.float32)
    inner = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(out + token * width + column, x * tl.sigmoid(inner) * up, mask=column < width)


@triton.jit
def remember(
    qkv, queries, cache, slot, rotation, query_norm, key_norm, eps, heads, key_heads, capacity,
    NORMED: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Normalises and rotates one head. Keys and values go to the cache."""
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, BLOCK)
    own, inside = qkv + (sequence * (heads + 2 * key_heads) + head) * WIDTH, column < WIDTH
    x = tl.load(own + column, mask=inside, other=0).to(tl.float32)
    if head < heads + key_heads:
        turns = column < 2 * HALF
        partner = tl.where(column < HALF, column + HALF, column - HALF)
        other = tl.load(own + partner, mask=turns, other=0).to(tl.float32)
        if NORMED:
            norm = query_norm if head < heads else key_norm
            size = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
            x *= size * tl.load(norm + column, mask=inside, other=0)
            other *= size * tl.load(norm + partner, mask=turns, other=0)
        angle = rotation + sequence * 2 * HALF + column % HALF
        cos, sin = tl.load(angle, mask=turns, other=1), tl.load(angle + HALF, mask=turns, other=0)
        x = x * cos + tl.where(column < HALF, -other, other) * sin
    if head < heads:
        tl.store(queries + (sequence * heads + head) * WIDTH + column, x, mask=inside)
    else:
        side, key_head = (head - heads) // key_heads, (head - heads) % key_heads
        place = ((side * tl.num_programs(0) + sequence) * key_heads + key_head) * capacity
        tl.store(cache + (place + tl.load(slot)) * WIDTH + column, x, mask=inside)


@triton.jit
def attend(
    queries, cache, slot, visible, parts, totals, key_heads, capacity, window, scale, softcap,
    SHARING: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The queries of one key head, over one split's share of the tokens."""
    number, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    own, column = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    head, real = number * SHARING + own, (own < SHARING) & (column < WIDTH)
    query = tl.load(queries + head * WIDTH + column, mask=real, other=0)
    keys = cache + number * capacity * WIDTH
    values = keys + tl.num_programs(0).to(tl.int64) * capacity * WIDTH
    stop = tl.load(slot) + 1
    peak, total = tl.full((QUERIES, 1), -3e38, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    sums = tl.zeros((QUERIES, BLOCK), tl.float32)
    for first in range(tl.maximum(stop - window, 0) + split * KEYS, stop, splits * KEYS):
        token = first + tl.arange(0, KEYS)
        seen = tl.load(visible + number // key_heads * capacity + token, mask=token < stop, other=0)
        at, inside = token[:, None] * WIDTH + column, (token < stop)[:, None] & (column < WIDTH)
        tile = tl.trans(tl.load(keys + at, mask=inside, other=0))
        scores = tl.dot(query, tile, input_precision="tf32x3") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        scores = tl.where(seen[None, :] != 0, scores, -3e38)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        keep = tl.exp(peak - higher)
        shares = tl.where(seen[None, :] != 0, tl.exp(scores - higher), 0)
        tile = tl.load(values + at, mask=inside, other=0)
        sums = tl.dot(shares.to(tile.dtype), tile, sums * keep, input_precision="tf32x3")
        total, peak = total * keep + tl.sum(shares, 1, keep_dims=True), higher
    total = tl.maximum(total, 1e-30)  # A split may have had no tokens.
    tl.store(parts + (head * splits + split) * WIDTH + column, sums / total, mask=real)
    tl.store(totals + head * splits + split, peak + tl.log(total), mask=own < SHARING)


@triton.jit
def merge(parts, totals, out, SPLITS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    split = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(totals + split)
    shares = tl.exp(logs - tl.max(logs))
    own = tl.load(parts + split[:, None] * WIDTH + column[None, :], mask=(column < WIDTH)[None, :])
    merged = tl.sum(own * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + head * WIDTH + column, merged, mask=column < WIDTH)
