"""llama.cpp's IQ3_S, which codes four adjacent weights, a quad, by one entry of a codebook."""

from functools import cache
from typing import ClassVar, Literal

import torch

from compress.formats.base import Tensors, register_format
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.grid import SMALLEST_HALF
from compress.formats.k_quants import BLOCK, SignedKQuant

QUAD, ENTRIES, LARGEST = 4, 512, 15
NEIGHBOURS = 4  # The entries that a search tries.


@cache
def quad_codebook(device: torch.device) -> torch.Tensor:
    """The entries' magnitudes, which are odd numbers up to LARGEST, as uint8 [ENTRIES, QUAD]."""
    from gguf.quants import IQ3_S

    IQ3_S.init_grid()
    return torch.tensor(IQ3_S.grid, device=device).view(ENTRIES, QUAD).to(torch.uint8)


def _cells(magnitudes: torch.Tensor) -> torch.Tensor:
    """Numbers the unit cubes in which quads [QUAD, count] lie."""
    places = magnitudes.new_tensor([4096, 256, 16, 1])
    return (magnitudes.nan_to_num().clamp_(max=LARGEST).floor_() * places[:, None]).sum(0).long()


@cache
def _neighbours(device: torch.device) -> torch.Tensor:
    """The entries nearest each cube's centre, as uint8 [cubes, QUAD, NEIGHBOURS]."""
    book = quad_codebook(device)
    centres = torch.cartesian_prod(*[torch.arange(LARGEST + 1, device=device) + 0.5] * QUAD)
    distances = (torch.cdist(some, book.float()) for some in centres.split(4096))
    nearest = torch.cat([each.topk(NEIGHBOURS, largest=False).indices for each in distances])
    return book[nearest].transpose(1, 2).contiguous()


@cache
def _entries(device: torch.device) -> torch.Tensor:
    """The index of the entry that lies in each cube."""
    indices = torch.zeros((LARGEST + 1) ** QUAD, dtype=torch.int16, device=device)
    indices[_cells(quad_codebook(device).T.float())] = torch.arange(ENTRIES).to(indices)
    return indices


@register_format
class IQ3S(SignedKQuant):
    """weight = unit · (2 · scale + 1) · ±entry, with a scale of 4 bits for each group.

    It is stored in the shape of Q3_K. A weight's 3 bits are two of its quad's index, lowest first,
    and then its sign. Each 16 columns have a field of 6 bits: the ninth bits of their quads'
    indices, and then two bits of their group's scale. A solver's codes number the 16 signed levels.
    """

    kind, bits, scale_bits = "iq3_s", 3, 6
    group_size: Literal[32] = 32
    span: ClassVar[int] = QUAD
    headroom, searched = 1.1, (1.0, 0.82, 0.9, 1.09, 1.18, 1.3)

    @property
    def field_columns(self) -> int:
        return 16

    def fields(self, tensors: Tensors) -> torch.Tensor:
        low, high = (
            (self._stored_fields(tensors) >> QUAD).view(-1, 1, self.block_groups, 2).unbind(3)
        )
        return 2 * (low | high << 2) + 1

    def quads(self, tensors: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
        """The quads' indices [count], and whether their weights are negative [count, QUAD]."""
        codes = unpack_bits(tensors["codes"], self.bits, self.columns).view(-1, QUAD)
        low = pack_bits(codes & 3, 2).flatten()
        return low.int() | self.ninth_bits(tensors).flatten().int() << 8, codes >= 4

    def ninth_bits(self, tensors: Tensors) -> torch.Tensor:
        """Those of the quads' indices, as uint8 [blocks, quads]."""
        return unpack_bits(self._stored_fields(tensors).view(-1, 1), 1, QUAD).view(
            -1, BLOCK // QUAD
        )

    def _stored_fields(self, tensors: Tensors) -> torch.Tensor:
        count = BLOCK // self.field_columns
        return unpack_bits(self.headers(tensors)[:, :-2], self.scale_bits, count)

    def decode(self, tensors: Tensors) -> torch.Tensor:
        indices, is_negative = self.quads(tensors)
        levels = quad_codebook(indices.device)[indices] * torch.where(is_negative, -1.0, 1.0)
        groups = levels.view(-1, self.block_groups, self.group_size)
        return (groups * self.steps(tensors).transpose(1, 2)).view(self.rows, self.columns)

    def _needs(self, groups: torch.Tensor) -> torch.Tensor:
        return groups.abs().amax(2) / (LARGEST * 31)

    def _fit(
        self, group: torch.Tensor, stretch: torch.Tensor | float, frame: torch.Tensor
    ) -> torch.Tensor:
        wanted = group.abs().amax(0) * stretch / (LARGEST * frame)
        scale = ((wanted - 1) / 2).round_().clamp_(0, 15)
        return torch.stack([(2 * scale + 1) * frame, scale, frame])

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        quads = (values / params[0]).unflatten(0, (-1, QUAD)).transpose(0, 1)
        levels = _nearest_levels(quads.flatten(1), None).view(quads.shape)
        return levels.transpose(0, 1).flatten(0, 1).add_(LARGEST).div_(2)

    def encode_span(
        self, values: torch.Tensor, params: torch.Tensor, whitening: torch.Tensor
    ) -> torch.Tensor:
        return _nearest_levels(values / params[0], whitening).add_(LARGEST).div_(2)

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return (2 * codes - LARGEST).mul_(params[0])

    def round(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        return self.levels(self.encode(values, params), params)

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        _, scales, frames = params.reshape(len(params), -1, self.block_groups)
        levels = 2.0 * codes.reshape(-1, QUAD) - LARGEST
        indices = _entries(codes.device)[_cells(levels.abs().T)][:, None]
        stored = unpack_bits((indices & 255).to(torch.uint8), 2, QUAD) + 4 * (levels < 0).byte()
        ninths = pack_bits((indices >> 8).byte().view(-1, QUAD), 1).view(len(scales), -1)
        halves = unpack_bits(scales.byte().reshape(-1, 1), 2, 2).view(ninths.shape)
        fields = pack_bits(ninths | halves << QUAD, self.scale_bits)
        # No level is 0, so only a unit of 0 keeps a block of zeros exact.
        units = frames[:, :1] * ((frames[:, :1] > SMALLEST_HALF) | scales.any(1, keepdim=True))
        return self._packed(stored.view(codes.shape), fields, units.half())


def _nearest_levels(quads: torch.Tensor, whitening: torch.Tensor | None) -> torch.Tensor:
    """The signed entries for quads [QUAD, count], whose errors count after any `whitening`."""
    found = _neighbours(quads.device).index_select(0, _cells(quads.abs()))
    tried = found.permute(1, 2, 0).to(quads.dtype, memory_format=torch.contiguous_format)
    errors = (tried.copysign_(quads[:, None]) - quads[:, None]).flatten(1)
    errors = errors if whitening is None else whitening @ errors
    best = errors.square_().sum(0).view(NEIGHBOURS, -1).min(0).indices
    return tried.gather(1, best.expand(QUAD, 1, -1))[:, 0]
