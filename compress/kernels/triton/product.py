# mypy: disable-error-code="no-untyped-def"
"""The product that all leaves share on a GPU.

Few tokens are bound by reading the codes, so the inner dimension is split until every
multiprocessor has work. Many tokens are bound by the tensor cores. Levels meet the inputs first,
and the scales apply to the sum. Inputs are rounded only if the scheme says so: they then come as
levels and steps too, and where both sides are bytes the product is in integers.
"""

import math

import torch
import triton
import triton.language as tl

from compress.kernels.base import Kernel
from compress.kernels.triton.decoders import Leaf, decode_levels, decode_scales, has_byte_levels
from compress.kernels.triton.launch import launch

PROGRAMS_TO_FILL_A_GPU = 512
WIDEST_TILE = 128
NARROWEST_BYTE_TILE = 32  # That the integer tensor cores take.


@triton.jit
def product(
    x, steps, y,
    codes, scales, zeros, extra, code_stride, scale_stride, zero_stride, scale_rows,
    tokens, rows, columns, span, group_size, step_width,
    KIND: tl.constexpr, BITS: tl.constexpr, HAS_ZEROS: tl.constexpr, STEPPED: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """y[split, tokens, rows] = each split's share of x[tokens, span] W[:, :span]ᵀ."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    split, splits = tl.program_id(2).to(tl.int64), tl.num_programs(2)
    read = tl.minimum(row, rows - 1)  # Rows past the end repeat the last, and are not stored.
    row_codes, row_zeros = codes + read * code_stride, zeros + read * zero_stride
    row_scales = scales + read // scale_rows * scale_stride

    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for tile in range(tl.program_id(2), tl.cdiv(span, COLUMNS), splits):
        first = tile * COLUMNS
        column, group = first + tl.arange(0, COLUMNS), first // group_size
        inside = (token < tokens)[:, None] & (column < span)[None, :]
        inputs = tl.load(x + token[:, None] * span + column[None, :], mask=inside, other=0)
        levels = decode_levels(
            row_codes, row_zeros, extra, read, first, group, columns, KIND, BITS, HAS_ZEROS, COLUMNS
        )
        if inputs.dtype == tl.int8:
            sums = tl.dot(inputs, tl.trans(levels.to(tl.int8)), out_dtype=tl.int32).to(tl.float32)
        else:
            sums = tl.dot(inputs, tl.trans(levels.to(inputs.dtype)), input_precision="ieee")
        if STEPPED:
            step = steps + token * tl.cdiv(span, step_width) + first // step_width
            sums *= tl.load(step, mask=token < tokens, other=0)[:, None]
        total += sums * decode_scales(row_scales + group, extra, read, KIND)[None, :]

    out = y + (split * tokens + token[:, None]) * rows + row[None, :]
    tl.store(out, total, mask=(token < tokens)[:, None] & (row < rows)[None, :])


class LeafKernel(Kernel):
    name = "triton"

    @property
    def _group(self) -> int:
        return getattr(self.format, "group_size", self.format.columns)

    def _leaf(self) -> Leaf:
        return Leaf.of(self.stored())

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        return self._product(x.contiguous(), None, self.format.columns, x.dtype)

    def multiply_rounded(
        self, levels: torch.Tensor, steps: torch.Tensor, width: int
    ) -> torch.Tensor:
        """The inputs are levels · steps, with a step for `width` columns. They may stop short."""
        return self._product(levels, steps, width, torch.float32)

    def takes_bytes(self, width: int) -> bool:
        return has_byte_levels(self.format) and self._tile(width) >= NARROWEST_BYTE_TILE

    def _tile(self, width: int) -> int:
        sizes = [size for size in (self._group, width) if size < self.format.columns]
        return math.gcd(WIDEST_TILE, *sizes)

    def _product(
        self, x: torch.Tensor, steps: torch.Tensor | None, width: int, dtype: torch.dtype
    ) -> torch.Tensor:
        format, leaf, (tokens, span) = self.format, self._leaf(), x.shape
        tile = {"TOKENS": 16 if tokens <= 16 else 64, "ROWS": 64, "COLUMNS": self._tile(width)}
        grid = triton.cdiv(tokens, tile["TOKENS"]), triton.cdiv(format.rows, tile["ROWS"])
        idle = PROGRAMS_TO_FILL_A_GPU // max(1, math.prod(grid))
        splits = max(1, min(idle, triton.cdiv(span, tile["COLUMNS"]) // 4))
        y = x.new_empty((splits, tokens, format.rows), dtype=torch.float32 if splits > 1 else dtype)
        launch(
            product,
            (*grid, splits),
            *(x, x if steps is None else steps, y, *leaf.arguments),
            *(tokens, format.rows, format.columns, span, self._group, width),
            KIND=leaf.kind,
            BITS=leaf.bits,
            HAS_ZEROS=leaf.has_zeros,
            STEPPED=steps is not None,
            **tile,
        )
        return y[0] if splits == 1 else y.sum(0)


class SignedKernel(LeafKernel):
    """A stack of one level."""

    def _leaf(self) -> Leaf:
        signs, left, right = (self.tensors[name].contiguous() for name in self.format.specs())
        arguments = (signs, left, left, right, signs.shape[1], 0, left.shape[1], 1)
        return Leaf("signed", len(right), False, arguments)
