"""Binary-coding quantization, the format of LUT-GEMM (Park et al., 2022): weight = Σᵢ αᵢ σᵢ.

Each plane i has a sign σᵢ for every weight and a scale αᵢ for every group. Ours has no offset, and
the kernels look up weights where the paper's looks up sums of activations.

Paper: https://arxiv.org/abs/2206.09557
"""

import torch
from pydantic import Field

from compress.formats.base import Tensors, TensorSpec, register_format
from compress.formats.bits import pack_bits, unpack_bits
from compress.formats.grid import Grid

ALTERNATIONS = 6
# Each search starts from even levels that reach this fraction of the group's largest value.
REACHES = (1.0, 0.85, 0.7)
RIDGE = 1e-4  # It holds a scale where it was, if two planes have the same signs.


@register_format
class SignPlanes(Grid):
    """Bit i of a code is set where σᵢ is +1. The params are a group's α, in FP16."""

    kind = "sign_planes"
    bits: int = Field(ge=2, le=4)

    @property
    def label(self) -> str:
        return f"{self.bits} sign planes, {self.grouping}"

    def specs(self) -> dict[str, TensorSpec]:
        scales = TensorSpec((self.rows, self.groups * self.bits), torch.float16)
        return {"codes": self.packed_spec(self.columns, self.bits), "scales": scales}

    def decode(self, tensors: Tensors) -> torch.Tensor:
        by_plane = tensors["scales"].unflatten(1, (-1, self.bits)).unbind(2)
        codes = unpack_bits(tensors["codes"], self.bits, self.columns)
        return self.levels(codes, torch.stack([self.by_column(scales) for scales in by_plane]))

    def fit(self, group: torch.Tensor, stretch: float, frame: torch.Tensor) -> torch.Tensor:
        powers = 2.0 ** torch.arange(self.bits, device=group.device)[:, None]
        return (stretch * group.abs().amax(0) * powers / powers.sum()).half().float()

    def candidates(
        self, group: torch.Tensor, importance: torch.Tensor, frame: torch.Tensor
    ) -> torch.Tensor:
        """Alternates between the nearest signs and the scales of least weighted squares."""
        scales = torch.cat([self.fit(group, reach, frame) for reach in REACHES], dim=1)
        weights = importance.reshape(len(group), -1).expand_as(group).repeat(1, len(REACHES))
        weights, values = weights / weights.sum(0).clamp(min=1e-30), group.repeat(1, len(REACHES))
        signs = self._signs(group.device)  # [levels, planes]
        ridge = RIDGE * torch.eye(self.bits, device=group.device)
        empty = group.new_zeros(len(signs), values.shape[1])
        for _ in range(ALTERNATIONS):
            codes = self.encode(values, scales).long()
            mass, moment = (empty.scatter_add(0, codes, x) for x in (weights, weights * values))
            gram = torch.einsum("lr,li,lj->rij", mass, signs, signs) + ridge
            scales = torch.linalg.solve_ex(gram, moment.T @ signs + RIDGE * scales.T).result.T
        return scales.half().float().unflatten(1, (len(REACHES), -1))

    def encode(self, values: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        levels, codes = (params.T @ self._signs(values.device).T).sort()
        edges = (levels[:, 1:] + levels[:, :-1]) / 2
        places = torch.searchsorted(edges, values.reshape(-1, len(edges)).T.contiguous())
        return codes.gather(1, places).T.reshape(values.shape).float()

    def levels(self, codes: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
        first, *others = (
            torch.where(codes.int() >> plane & 1 == 1, scales, -scales)
            for plane, scales in enumerate(params)
        )
        return sum(others, first)

    def pack(self, codes: torch.Tensor, params: torch.Tensor) -> Tensors:
        scales = params.permute(1, 2, 0).flatten(1).half().contiguous()
        return {"codes": pack_bits(codes, self.bits), "scales": scales}

    def _signs(self, device: torch.device) -> torch.Tensor:
        codes = torch.arange(1 << self.bits, device=device)[:, None]
        return (codes >> torch.arange(self.bits, device=device) & 1) * 2.0 - 1
