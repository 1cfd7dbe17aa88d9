"""A weight of any format, with the tensors that its format calls trainable."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from compress.formats import Format, Integer, KQuant, Masked, Node, Rounded, Tensors, Weight
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.factored import Factored
from compress.formats.k_quants import BLOCK
from compress.models.modules.packed import PackedLinear

VALUE_UNIT = 0.2  # A row's values all move the same way at first, which adds up.
SCALE_UNIT, VECTOR_UNIT = 1.0, 0.45  # Longer steps add more noise than they remove.
FACTOR_PACE = 0.2  # One factor amplifies the noise in the other's steps.
CODE_UNIT = 30.0  # Codes must move by half a step to change at all.
QUIET_STEPS = 5  # At that unit, so many steps of pure noise change next to no code.


class Offset(nn.Module):
    """A tensor trained as start + unit · change. One learning rate then suits every magnitude."""

    def __init__(self, start: torch.Tensor, unit: torch.Tensor | float) -> None:
        super().__init__()
        self.start = start
        self.unit = unit
        self.change = nn.Parameter(torch.zeros_like(start, dtype=torch.float32))

    @staticmethod
    def of(name: str, start: torch.Tensor, pace: float = 1.0) -> "Offset":
        if start.ndim < 2 or "scales" in name:
            unit = VECTOR_UNIT if start.ndim < 2 else SCALE_UNIT
            return Offset(start, pace * unit * start.float().abs())
        return Offset(start, pace * VALUE_UNIT * start.float().square().mean(-1, True).sqrt())

    def forward(self) -> torch.Tensor:
        return self.start + self.unit * self.change

    def stored(self) -> torch.Tensor:
        return self().detach().to(self.start.dtype)


class Tunable(nn.Module):
    """A linear layer that decodes its weight at each call. Training keeps it in its format.

    Args:
        weight: The compressed weight. Its masks and permutations never change.
        bias: It is not trained.
        trains_codes: Whether integer codes are trained, straight through their rounding.
        in_bf16: Whether it multiplies in BF16 while gradients are on.
        keeps_indices: Whether a sparse weight keeps its column indices, at 8 bytes a value.
    """

    def __init__(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        trains_codes: bool,
        in_bf16: bool,
        keeps_indices: bool,
    ) -> None:
        super().__init__()
        self.format = weight.format
        self.bias = bias
        self._tensors = weight.tensors
        names = [name for name in weight.format.trainable() if name != "static_scale"]
        pace = FACTOR_PACE if isinstance(weight.format, Factored) else 1.0
        self.offsets = {name: Offset.of(name, weight.tensors[name], pace) for name in names}
        leaves = weight.format.leaves() if trains_codes else ()
        self._grids = {f"{prefix}codes": leaf for prefix, leaf in leaves if type(leaf) is Integer}
        for name, grid in self._grids.items():
            codes = unpack_bits(weight.tensors[name], grid.bits, grid.columns)
            self.offsets[name] = Offset(codes, CODE_UNIT)
        # A K type's scales are integers, so it trains one factor for each of its blocks.
        self._blocked = {
            f"{prefix}scales": leaf
            for prefix, leaf in weight.format.leaves()
            if isinstance(leaf, KQuant)
        }
        for name, leaf in self._blocked.items():
            ones = torch.ones(leaf.size // BLOCK, device=weight.tensors[name].device)
            self.offsets[name] = Offset(ones, SCALE_UNIT)
        self.rounds_codes = True  # If not, steps see them as real numbers. Checks never do.
        self._in_bf16 = in_bf16
        self._keeps_indices = keeps_indices
        self._indices: torch.Tensor | None = None
        self._registered = nn.ModuleList(self.offsets.values())

    @property
    def weight(self) -> torch.Tensor:
        """Some families read their dtype from it."""
        return next(iter(self._tensors.values())).new_empty(0, dtype=torch.float32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        is_step, rows = torch.is_grad_enabled(), x.reshape(-1, x.shape[-1])
        dtype = torch.bfloat16 if self._in_bf16 and is_step else x.dtype
        is_rounded = self.rounds_codes or not is_step

        def matrix() -> torch.Tensor:
            return self._decoded(self._current(is_rounded)).to(dtype)

        if any(offset.change.requires_grad for offset in self.offsets.values()):
            y = (rows.to(dtype) @ matrix().T).to(x.dtype)
        else:
            y = _FrozenProduct.apply(rows.to(dtype), matrix).to(x.dtype)
        if _rounds_inputs(self.format):
            with torch.no_grad():
                rounding = self.format.reference(self._current(is_rounded), rows) - y
            y = y + rounding
        return (y if self.bias is None else y + self.bias).view(*x.shape[:-1], self.format.rows)

    def pace_codes(self, steps: float) -> None:
        """Shortens the codes' steps, so that noise alone changes none in this many of them.

        Noise adds up with the root of the steps, and a code that it changes undoes the solver.
        """
        for name in self._grids:
            self.offsets[name].unit = CODE_UNIT * min(1.0, (QUIET_STEPS / steps) ** 0.5)

    def centred_codes(self) -> list[torch.Tensor]:
        """The integer codes that are being trained, unrounded and less their middle one."""
        return [self.offsets[name]() - 2 ** (grid.bits - 1) for name, grid in self._grids.items()]

    def _current(self, is_rounded: bool) -> Tensors:
        tensors = self._tensors | {name: offset() for name, offset in self.offsets.items()}
        for name, grid in self._grids.items():
            latent = tensors[name]  # The gradient goes straight through its rounding.
            codes = (latent.round() if is_rounded else latent).clamp(0, 2**grid.bits - 1)
            tensors[name] = latent + (codes - latent).detach()
        for name, leaf in self._blocked.items():
            tensors[name] = leaf.with_factors({"scales": self._tensors[name]}, tensors[name])
        return tensors

    def _decoded(self, tensors: Tensors) -> torch.Tensor:
        """Scatters a sparse weight by indices, which is several times as fast as by its mask."""
        if not isinstance(format := self.format, Masked):
            return format.decode(tensors)
        indices = self._indices
        if indices is None:
            indices = format.mask(tensors).nonzero()[:, 1].view(format.rows, -1).clone()
        if self._keeps_indices:
            self._indices = indices
        values = format.split(tensors)[0].decode()
        return values.new_zeros(format.rows, format.columns).scatter_(1, indices, values)

    def stored(self) -> Tensors:
        """Returns the tensors that may have changed."""
        tensors = {
            name: offset.stored()
            for name, offset in self.offsets.items()
            if name not in self._grids
        }
        for name, grid in self._grids.items():
            codes = self.offsets[name]().detach().round().clamp(0, 2**grid.bits - 1)
            tensors[name] = pack_bits(codes.to(torch.uint8), grid.bits)
        for name, leaf in self._blocked.items():
            tensors[name] = leaf.rescaled({"scales": self._tensors[name]}, tensors[name])
        return tensors


class _FrozenProduct(torch.autograd.Function):
    """x Wᵀ for a matrix that is not trained. It is decoded again, so that nothing is kept."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, matrix: Callable[[], torch.Tensor]) -> torch.Tensor:
        ctx.matrix = matrix
        return x @ matrix().T

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0] @ ctx.matrix(), None


class Bf16Head(nn.Module):
    """A head that is not trained, as a BF16 matrix while gradients are on."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.head = head
        self.weight = head.weight
        matrix = head.stored().decode() if isinstance(head, PackedLinear) else head.weight
        self._matrix = matrix.detach().to(head.weight.device, torch.bfloat16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            exact: torch.Tensor = self.head(x)
            return exact
        y = x.bfloat16() @ self._matrix.T
        return y if self.head.bias is None else y + self.head.bias


def _rounds_inputs(format: Format) -> bool:
    parts = format.parts.values() if isinstance(format, Node) else ()
    return isinstance(format, Rounded) or any(map(_rounds_inputs, parts))
