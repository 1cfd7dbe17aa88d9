# mypy: disable-error-code="no-untyped-def"
"""The short convolution, and the recurrence that Gated DeltaNet and Mamba-2 share.

A recurrent layer's entry in a step's table has the address of the state before the row's token,
that of the state after it, and a count. The first row of a sequence counts all of its rows, and its
programs take them in turn. The other rows count none. kv/recurrent.py gives the states' layout.
"""

import triton
import triton.language as tl


@triton.jit
def _state(entry, field: tl.constexpr):
    return tl.load(entry + field).to(tl.pointer_type(tl.float32))


@triton.jit(do_not_specialize=["layer"])
def convolve(
    x, x_stride, weight, bias, out, table, stride, layer, channels,
    TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < channels
    for row in range(first, first + tl.load(table + first * stride + 3 * layer + 2)):
        entry = table + row * stride + 3 * layer
        before, after = _state(entry, 0) + channel, _state(entry, 1) + channel
        newer = tl.load(x + row * x_stride + channel, mask=inside, other=0).to(tl.float32)
        total = tl.load(bias + channel, mask=inside, other=0)
        for tap in tl.static_range(TAPS - 1, -1, -1):
            total += newer * tl.load(weight + tap * channels + channel, mask=inside, other=0)
            if tap > 0:
                older = tl.load(before + (tap - 1) * channels, mask=inside, other=0)
                tl.debug_barrier()  # The two states may be one.
                tl.store(after + (tap - 1) * channels, newer, mask=inside)
                newer = older
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + row * channels + channel, total, mask=inside)
        tl.debug_barrier()


@triton.jit(do_not_specialize=["layer"])
def scan(
    queries, keys, values, channels, decays, strengths, out, table, stride, layer, offset, sharing,
    DELTA: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """One strip of one head's state, which stays in registers from row to row."""
    first, head, strip = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    heads, line, lane = (
        tl.num_programs(1),
        tl.arange(0, ROWS)[:, None],
        tl.arange(0, STRIP)[None, :],
    )
    column, real = strip * STRIP + lane, line < KEY_DIM
    cells = offset + ((head * tl.num_programs(2) + strip) * KEY_DIM + line) * STRIP + lane
    key_at, value_at = head // sharing * KEY_DIM + line, head * VALUE_DIM + column
    count = tl.load(table + first * stride + 3 * layer + 2)
    before = _state(table + first * stride + 3 * layer, 0)
    state = tl.load(before + cells, mask=real & (count > 0), other=0)
    for row in range(first, first + count):
        query = tl.load(queries + row * channels + key_at, mask=real, other=0)
        key = tl.load(keys + row * channels + key_at, mask=real, other=0)
        value = tl.load(values + row * channels + value_at, mask=column < VALUE_DIM, other=0)
        if DELTA:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        state *= tl.load(decays + row * heads + head)
        if DELTA:
            value -= tl.sum(state * key, 0, keep_dims=True)
        state += key * (value * tl.load(strengths + row * heads + head))
        result = tl.sum(state * query, 0, keep_dims=True)
        tl.store(out + row * heads * VALUE_DIM + value_at, result, mask=column < VALUE_DIM)
        tl.store(_state(table + row * stride + 3 * layer, 1) + cells, state, mask=real)
