# mypy: disable-error-code="no-untyped-def"
"""All of a decoder's step that is not a matmul. Each is bound by its launch, so neighbours fuse.

A row of the step is one token. `table` is [rows, layers, 3], and an attention layer's entry has the
address of its cache [2, KV heads, capacity, width], that capacity, and the token's place in it. No
shape depends on the sequences, so a CUDA graph can replay a step for any of them.
"""

import triton
import triton.language as tl


@triton.jit
def _normalised(x, weight, column, eps, WIDTH: tl.constexpr):
    gain = tl.load(weight + column, mask=column < WIDTH, other=0)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain


@triton.jit
def add_and_normalise(
    hidden, added, after, before, out, after_eps, before_eps, gain, scale,
    ADDS: tl.constexpr, HAS_AFTER: tl.constexpr, HAS_BEFORE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """hidden = scale * (hidden + gain * after(added)), and out = before(hidden)."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(hidden + at, mask=inside, other=0)
    if ADDS:
        more = tl.load(added + at, mask=inside, other=0).to(tl.float32)
        if HAS_AFTER:
            more = _normalised(more, after, column, after_eps, WIDTH)
        x = scale * (x + gain * more)
        tl.store(hidden + at, x, mask=inside)
    if HAS_BEFORE:
        x = _normalised(x, before, column, before_eps, WIDTH)
    tl.store(out + at, x, mask=inside)


@triton.jit
def gate(
    inputs, out, width, alpha, limit,
    ACTIVATION: tl.constexpr, SIDES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first = inputs + SIDES * token * width + (2 * column if ACTIVATION == "clamp" else column)
    x = tl.load(first, mask=column < width, other=0).to(tl.float32)
    if ACTIVATION == "clamp":
        up = tl.load(first + 1, mask=column < width, other=0).to(tl.float32)
        x = tl.minimum(x, limit)
        y = x * tl.sigmoid(alpha * x) * (tl.clamp(up, -limit, limit) + 1)
    else:
        if ACTIVATION == "relu2":
            y = tl.maximum(x, 0) * x
        elif ACTIVATION == "gelu_tanh":
            y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        else:
            y = x * tl.sigmoid(x)
        if SIDES == 2:
            y *= tl.load(first + width, mask=column < width, other=0).to(tl.float32)
    tl.store(out + token * width + column, y, mask=column < width)


@triton.jit
def _cache_of(table, stride, layer, row, like):
    """A row's place in its cache, that cache's capacity, and the cache."""
    entry = table + row * stride + 3 * layer
    cache = tl.load(entry).to(tl.pointer_type(like.dtype.element_ty))
    return tl.load(entry + 2).to(tl.int32), tl.load(entry + 1), tl.multiple_of(cache, 16)


@triton.jit
def _mean_square(heads, count, column, WIDTH: tl.constexpr):
    squares = tl.zeros(column.shape, tl.float32)
    for head in range(count):
        x = tl.load(heads + head * WIDTH + column, mask=column < WIDTH, other=0).to(tl.float32)
        squares += x * x
    return tl.sum(squares) / (count * WIDTH)


@triton.jit(do_not_specialize=["layer"])
def store(
    qkv, queries, table, stride, layer, rotation, rotation_stride,
    query_norm, key_norm, eps, heads, kv_heads,
    NORMED: tl.constexpr, NORMS_ALL_HEADS: tl.constexpr, HALF: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Normalises and rotates one head. Keys and values go to the cache."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, BLOCK)
    all_heads = qkv + row * (heads + 2 * kv_heads) * WIDTH
    source, inside = all_heads + head * WIDTH, column < WIDTH
    x = tl.load(source + column, mask=inside, other=0).to(tl.float32)
    if head < heads + kv_heads:
        turns = column < 2 * HALF
        partner = tl.where(column < HALF, column + HALF, column - HALF)
        other = tl.load(source + partner, mask=turns, other=0).to(tl.float32)
        if NORMED:
            norm = query_norm if head < heads else key_norm
            if NORMS_ALL_HEADS:
                first = tl.where(head < heads, 0, heads)
                count = tl.where(head < heads, heads, kv_heads)
                mean_square = _mean_square(all_heads + first * WIDTH, count, column, WIDTH)
                norm += (head - first) * WIDTH
            else:
                mean_square = tl.sum(x * x) / WIDTH
            size = tl.rsqrt(mean_square + eps)
            x *= size * tl.load(norm + column, mask=inside, other=0)
            other *= size * tl.load(norm + partner, mask=turns, other=0)
        if HALF > 0:
            angle = rotation + row * rotation_stride + column % HALF
            cos = tl.load(angle, mask=turns, other=1)
            sin = tl.load(angle + HALF, mask=turns, other=0)
            x = x * cos + tl.where(column < HALF, -other, other) * sin
    if head < heads:
        tl.store(queries + (row * heads + head) * WIDTH + column, x, mask=inside)
    else:
        past, capacity, cache = _cache_of(table, stride, layer, row, queries)
        tl.store(cache + ((head - heads) * capacity + past) * WIDTH + column, x, mask=inside)


@triton.jit(do_not_specialize=["layer"])
def attend(
    queries, table, stride, layer, parts, totals, kv_heads, window, scale, softcap,
    SHARING: tl.constexpr, SPREAD: tl.constexpr, LATENT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Some queries of one KV head, which has SPREAD such programs, over a split's tokens."""
    number, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    member, column = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    head, real = number * SHARING + member, (member < SHARING) & (column < WIDTH)
    query = tl.load(queries + head * WIDTH + column, mask=real, other=0)
    past, capacity, cache = _cache_of(table, stride, layer, number // SPREAD // kv_heads, queries)
    keys = cache + number // SPREAD % kv_heads * capacity * WIDTH
    values = keys if LATENT else keys + kv_heads * capacity * WIDTH
    stop = past + 1
    peak, total = tl.full((QUERIES, 1), -3e38, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    sums = tl.zeros((QUERIES, BLOCK), tl.float32)
    for first in range(tl.maximum(stop - window, 0) + split * KEYS, stop, splits * KEYS):
        token = first + tl.arange(0, KEYS)
        seen = token < stop
        at, inside = token[:, None] * WIDTH + column, seen[:, None] & (column < WIDTH)
        tile = tl.load(keys + at, mask=inside, other=0)
        if QUERIES == 1:
            scores = tl.sum(query.to(tl.float32) * tile, 1)[None, :] * scale
        else:
            scores = tl.dot(query, tl.trans(tile), input_precision="tf32x3") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        scores = tl.where(seen[None, :], scores, -3e38)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        keep = tl.exp(peak - higher)
        weights = tl.where(seen[None, :], tl.exp(scores - higher), 0)
        tile = tl.load(values + at, mask=inside, other=0)
        if QUERIES == 1:
            sums = sums * keep + tl.sum(tl.trans(weights) * tile, 0, keep_dims=True)
        else:
            sums = tl.dot(weights.to(tile.dtype), tile, sums * keep, input_precision="tf32x3")
        total, peak = total * keep + tl.sum(weights, 1, keep_dims=True), higher
    total = tl.maximum(total, 1e-30)  # A split may have had no tokens.
    tl.store(parts + (head * splits + split) * WIDTH + column, sums / total, mask=real)
    tl.store(totals + head * splits + split, peak + tl.log(total), mask=member < SHARING)


@triton.jit
def merge(
    parts, totals, sinks, heads, out,
    HAS_SINKS: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    split = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(totals + split)
    weights = tl.exp(logs - tl.max(logs))
    total = tl.sum(weights)
    if HAS_SINKS:
        total += tl.exp(tl.load(sinks + head % heads) - tl.max(logs))
    at = split[:, None] * WIDTH + column[None, :]
    results = tl.load(parts + at, mask=(column < WIDTH)[None, :])
    merged = tl.sum(results * weights[:, None], 0) / total
    tl.store(out + head * WIDTH + column, merged, mask=column < WIDTH)
