"""Launching the shared product: for one leaf, for several that share an input, and for experts."""

from collections.abc import Sequence
from typing import Any

import torch
from triton import cdiv

from compress.formats import Format, Integer, Masked, Weight
from compress.kernels.base import Grouped, Kernel
from compress.kernels.triton import launch as launching
from compress.kernels.triton.launch import DECODED_FROM, PROMPTS, launch, settings_for
from compress.kernels.triton.layout import TILE_COLUMNS, Code, code_of, operands, portable, repacked
from compress.kernels.triton.product import add_splits, decode_rows, product

DECODED_VALUES = 1 << 26  # In one slab of a long prompt's product.
DECODED_ROWS = 16  # In one program.
LEAST_TILES = 4  # In a split.
BULKY = ("dense", "nf4", "iq4_nl", "codebook", "trellis")


class LeafKernel(Kernel):
    name = "triton"

    def __init__(self, weight: Weight) -> None:
        self.format, self.tensors = weight.format, repacked(weight)
        self.code = code_of(weight.format)

    @property
    def operands(self) -> tuple[torch.Tensor, ...]:
        own = operands(self.format, self.tensors)
        return (*own, own[0])

    @property
    def tile_columns(self) -> int:
        return TILE_COLUMNS * (2 if self.code.two_of_four else 1)

    def stored(self) -> Weight:
        return portable(self.format, self.tensors)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) < DECODED_FROM:
            return multiply_leaves(self, x.contiguous(), x.dtype, self.format.rows)
        parts = [x @ self.decoded(rows, x.dtype).T for rows in self._slabs(x.device)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def multiply_transposed(self, y: torch.Tensor) -> torch.Tensor:
        x = y.new_zeros((len(y), self.format.columns), dtype=torch.float32)
        for rows in self._slabs(y.device):
            x += y[:, rows] @ self.decoded(rows, y.dtype)
        return x

    def takes_bytes(self, dtype: torch.dtype, step: int) -> bool:
        """Whether inputs of this type, with a step for so many columns, meet it undecoded."""
        format, code = self.format, self.code
        if code.two_of_four or code.group % TILE_COLUMNS:
            return False
        if step % TILE_COLUMNS and step < format.columns:
            return False
        if dtype != torch.int8:
            return code.kind == "float8"
        is_narrow = isinstance(format, Integer) and (format.symmetric or format.bits < 8)
        return is_narrow or code.kind in ("nested_integer", "ternary")

    def decoded_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return self.decoded(rows, torch.float32)

    def decoded(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        format = self.format
        out = rows.new_empty((len(rows), format.columns), dtype=dtype)
        launch(
            decode_rows,
            (cdiv(len(rows), DECODED_ROWS), cdiv(format.columns, self.tile_columns)),
            *(out, rows.long().contiguous(), *self.operands, len(rows), format.rows),
            COLUMNS=format.columns,
            C=self.code,
            ROWS=DECODED_ROWS,
        )
        return out

    def _slabs(self, device: torch.device) -> Sequence[torch.Tensor]:
        count = max(1, DECODED_VALUES // self.format.columns // 256) * 256
        return torch.arange(self.format.rows, device=device).split(count)


class TwoOfFourKernel(LeafKernel):
    """Its kept values are a leaf, and each tile has its zeros put back in registers."""

    format: Masked

    def __init__(self, weight: Weight) -> None:
        self.format, (values,) = weight.format, weight.format.split(weight.tensors)  # type: ignore[attr-defined,assignment]
        self.tensors = repacked(values) | {"mask": weight.tensors["mask"].contiguous()}
        self.code = code_of(values.format)._replace(two_of_four=True)

    @staticmethod
    def serves(format: Format) -> bool:
        is_half = isinstance(format, Masked) and 2 * format.values.columns == format.columns
        return is_half and getattr(format, "run", 0) == 4 and format.columns % 8 == 0

    @property
    def operands(self) -> tuple[torch.Tensor, ...]:
        return (*operands(self.format.values, self.tensors), self.tensors["mask"])

    def stored(self) -> Weight:
        own = {name: tensor for name, tensor in self.tensors.items() if name != "mask"}
        return self.format.holding(self.tensors, portable(self.format.values, own))


class SignedKernel(LeafKernel):
    """A stack of one level."""

    def __init__(self, weight: Weight) -> None:
        Kernel.__init__(self, weight)
        self.code = Code("signed", len(self.operands[2]))

    @property
    def operands(self) -> tuple[torch.Tensor, ...]:
        signs, left, right = (self.tensors[name].contiguous() for name in self.format.specs())
        return signs, left, right, signs, signs


def are_alike(kernels: Sequence[Any]) -> bool:
    """Whether one compiled product serves them all."""
    return (
        all(isinstance(kernel, LeafKernel) for kernel in kernels)
        and len({(k.code, k.format.columns, *(t.dtype for t in k.operands)) for k in kernels}) == 1
    )


def _table(kernels: Sequence[LeafKernel]) -> torch.Tensor:
    entries = [[*(t.data_ptr() for t in k.operands), k.format.rows] for k in kernels]
    return torch.tensor(entries, device=kernels[0].operands[0].device)


class Stacked:
    """Weights that read one input, with their outputs side by side. Each keeps its own memory."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self._rows = list(parts), sum(part.format.rows for part in parts)
        whole_tiles = all(part.format.rows % PROMPTS.rows == 0 for part in parts[:-1])
        self._table = _table(parts) if parts[1:] and whole_tiles and are_alike(parts) else None

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        if self._table is not None and len(x) < DECODED_FROM:
            return multiply_leaves(self._parts[0], x, x.dtype, self._rows, table=self._table)
        outputs = [part.multiply(x).to(x.dtype) for part in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


class TritonGrouped(Grouped):
    """One launch for all experts. The host never learns which were chosen, so it never waits."""

    def __init__(self, experts: Sequence[LeafKernel]) -> None:
        super().__init__(experts)
        self._first, self._table = experts[0], _table(experts)

    def multiply(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        count = len(self.experts)
        usual = cdiv(len(x), count)
        size = settings_for(usual, launching.gpu_of(x.device)).tokens
        bounds = torch.searchsorted(chosen, torch.arange(count + 1, device=x.device))
        tiles = (bounds.diff() + size - 1) // size
        ends, tile = (
            tiles.cumsum(0),
            torch.arange(min(len(x), len(x) // size + count), device=x.device),
        )
        expert = torch.searchsorted(ends, tile, right=True).clamp_(max=count - 1)
        starts = bounds[expert] + (tile - (ends - tiles)[expert]) * size
        runs = torch.stack([expert, starts, bounds[expert + 1]], dim=1)
        inputs = x.contiguous()
        return multiply_leaves(
            self._first, inputs, torch.float32, self.rows, table=self._table, runs=(runs, usual)
        )


def multiply_leaves(
    leaf: LeafKernel,
    x: torch.Tensor,
    dtype: torch.dtype,
    rows: int,
    steps: tuple[torch.Tensor, int] | None = None,
    table: torch.Tensor | None = None,
    runs: tuple[torch.Tensor, int] | None = None,
) -> torch.Tensor:
    """`steps` come with the columns of each, and `runs` with their usual length."""
    (tokens, columns), gpu = x.shape, launching.gpu_of(x.device)
    by_token = steps is not None and steps[1] >= columns and not leaf.code.group
    own = settings_for(runs[1] if runs else tokens, gpu, by_token and leaf.code.bits == 8)
    if x.dtype == torch.float8_e4m3fn:  # From sm_90 on, a narrower product is widened to FP16.
        own = own._replace(tokens=max(own.tokens, 16))
    grid = len(runs[0]) if runs else cdiv(tokens, own.tokens), cdiv(rows, own.rows)
    idle = cdiv(own.programs * gpu.processors, max(1, grid[0] * grid[1]))
    splits = max(1, min(idle, cdiv(columns, leaf.tile_columns) // LEAST_TILES))
    make = x.new_zeros if runs else x.new_empty
    y = make((splits, tokens, rows), dtype=torch.float32 if splits > 1 else dtype)
    # Wide inputs, wide tiles and looked-up levels leave shared memory for fewer stages.
    is_bulky = x.dtype == torch.float32 or leaf.code.two_of_four or leaf.code.kind in BULKY
    launch(
        product,
        (*grid, splits),
        *(x, steps[0] if steps else x, y, *leaf.operands),
        *(x if table is None else table, runs[0] if runs else x, tokens, rows),
        COLUMNS=columns,
        C=leaf.code,
        STEP=steps[1] if steps else 0,
        STAGES=2 if is_bulky else own.stages,
        RAGGED=rows % own.rows > 0,
        STACKED=0 if table is None or runs else len(table),
        GROUPED=runs is not None,
        TOKENS=own.tokens,
        ROWS=own.rows,
        num_warps=8 if leaf.code.kind == "signed" else own.warps,
    )
    if splits == 1:
        return y[0]
    total = y.new_empty((tokens, rows), dtype=dtype)
    launch(add_splits, (cdiv(total.numel(), 1024),), y, total, total.numel(), splits, BLOCK=1024)
    return total
