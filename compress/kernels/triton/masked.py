# mypy: disable-error-code="no-untyped-def"
"""Pruned weights on a GPU: loaded sparse and multiplied dense, as in Flash-LLM.

A weight's place among its row's values is the number of marks before it. With runs, that is known
at the start of every tile, so the inner dimension can be split. Otherwise a program counts along.
"""

import torch
import triton
import triton.language as tl

from compress.formats import Masked
from compress.kernels.base import Kernel
from compress.kernels.triton.decoders import Leaf, _fields, decode_scales, levels_of
from compress.kernels.triton.launch import launch
from compress.kernels.triton.product import PROGRAMS_TO_FILL_A_GPU

TILE_ROWS, TILE_COLUMNS = 64, 64


@triton.jit
def masked_product(
    x, y, bitmaps,
    codes, scales, zeros, extra, code_stride, scale_stride, zero_stride, scale_rows,
    tokens, rows, columns, kept, group_size,
    KIND: tl.constexpr, BITS: tl.constexpr, HAS_ZEROS: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    read, split = tl.minimum(row, rows - 1)[:, None], tl.program_id(2).to(tl.int64)
    share = tl.cdiv(tl.cdiv(columns, COLUMNS), tl.num_programs(2)) * COLUMNS
    before = tl.zeros((ROWS, 1), tl.int32) + (split * share * kept // columns).to(tl.int32)
    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for first in range(split * share, tl.minimum((split + 1) * share, columns), COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        marks = _fields(bitmaps + read * tl.cdiv(columns, 8), column, column < columns, 1)
        place = tl.minimum(before + tl.cumsum(marks, 1) - marks, kept - 1)
        before += tl.sum(marks, 1, keep_dims=True).to(tl.int32)
        if KIND == "dense":
            weights = tl.load(codes + read * code_stride + place).to(tl.float32)
        else:
            tile, group = (
                _fields(codes + read * code_stride, place, marks > 0, BITS),
                place // group_size,
            )
            levels = levels_of(
                tile, zeros + read * zero_stride, extra, read, group, KIND, BITS, HAS_ZEROS
            )
            at = scales + read // scale_rows * scale_stride + group
            weights = levels * decode_scales(at, extra, read, KIND)
        inside = (token < tokens) & (column < columns)
        inputs = tl.load(x + token * columns + column, mask=inside, other=0)
        weights = tl.where(marks > 0, weights, 0).to(inputs.dtype)
        total += tl.dot(inputs, tl.trans(weights), input_precision="ieee")
    out = y + (split * tokens + token) * rows + row[None, :]
    tl.store(out, total, mask=(token < tokens) & (row < rows)[None, :])


class MaskedKernel(Kernel):
    name = "triton"
    format: Masked

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        format, values = self.format, self.format.values
        if values.kind == "ternary":  # Its digits can't be read one at a time.
            return super().multiply(x)
        leaf, tile = Leaf.of(format.split(self.tensors)[0]), 16 if len(x) <= 16 else 64
        grid = triton.cdiv(len(x), tile), triton.cdiv(format.rows, TILE_ROWS)
        splits = 1
        if format.run and TILE_COLUMNS % format.run == 0:
            idle = PROGRAMS_TO_FILL_A_GPU // max(1, grid[0] * grid[1])
            splits = max(1, min(idle, format.columns // (4 * TILE_COLUMNS)))
        y = x.new_empty((splits, len(x), format.rows), dtype=torch.float32)
        launch(
            masked_product,
            (*grid, splits),
            *(x.contiguous(), y, self.tensors["mask"].contiguous(), *leaf.arguments),
            *(len(x), format.rows, format.columns, values.columns),
            getattr(values, "group_size", values.columns),
            KIND=leaf.kind,
            BITS=leaf.bits,
            HAS_ZEROS=leaf.has_zeros,
            TOKENS=tile,
            ROWS=TILE_ROWS,
            COLUMNS=TILE_COLUMNS,
        )
        return y.sum(0)
