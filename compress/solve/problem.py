"""Find the Ŵ that minimises tr((W − Ŵ) H (W − Ŵ)ᵀ)."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from compress.formats import Transform
from compress.kernels.linalg import cholesky_in_place, product, reordered
from compress.solve.fisher import OutputFisher, damped

DAMPING = 0.01


@dataclass(frozen=True)
class Problem:
    """One weight to approximate: the stacked rows of all projections that share an input.

    Solvers must not change the tensors.
    """

    weight: torch.Tensor  # FP32 [rows, columns], corrected for the error made upstream
    hessian: torch.Tensor | None = None  # [columns, columns], damped; None stands for the identity
    notes: list[str] = field(default_factory=list)  # What the report should say about this solve.
    # How much an error in each output adds to the model's KL, if that has been measured.
    row_weights: torch.Tensor | None = None
    row_gain: float = 1.0  # The fraction of that loss that feedback between the rows would leave.
    # For a method whose rows are not free, and which weighs their errors together itself.
    fisher: OutputFisher | None = None
    # The last factor and the last transformed H, which problems with this H share.
    _known: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def with_weight(
        self,
        weight: torch.Tensor,
        row_weights: torch.Tensor | None = None,
        fisher: OutputFisher | None = None,
    ) -> "Problem":
        """The problem of other rows with the same inputs. H is not factored again for it."""
        other = Problem(weight, self.hessian, self.notes, row_weights, fisher=fisher)
        object.__setattr__(other, "_known", self._known)
        return other

    def row_importance(self) -> torch.Tensor:
        return (
            self.weight.new_ones(len(self.weight)) if self.row_weights is None else self.row_weights
        )

    def weighed(self, matrix: torch.Tensor) -> torch.Tensor:
        """Rᵀ · matrix, where R Rᵀ is G, the cost of errors in the outputs.

        G's diagonal is the rows' importance, and its correlations are the Fisher information's.
        """
        matrix = self.row_importance().sqrt()[:, None] * matrix
        root = self._root_of_correlations
        return matrix if root is None else root.T @ matrix

    @cached_property
    def _root_of_correlations(self) -> torch.Tensor | None:
        if self.fisher is None or self.fisher.matrix is None:
            return None
        fisher = damped(self.fisher.matrix, self.fisher.tokens)
        scales = fisher.diagonal().rsqrt()
        return Problem(self.weight.T, scales[:, None] * fisher * scales).factor()

    def importance(self) -> torch.Tensor:
        """The diagonal of H."""
        if self.hessian is None:
            return self.weight.new_ones(self.weight.shape[1])
        return self.hessian.diagonal()

    def factor(self, order: torch.Tensor | None = None) -> torch.Tensor:
        """The Cholesky factor L of H in this order. Damping rises until there is one."""
        diagonal = self.importance()
        if order is None:
            order = torch.arange(len(diagonal), device=diagonal.device)
        if self.hessian is None:
            return diagonal.diag()
        if "order" in self._known and self._known["order"].equal(order):
            known: torch.Tensor = self._known["factor"]
            return known
        self._known.clear()
        for extra in (0.0, 0.1, 1.0, 10.0, 1e4):
            lower = reordered(self.hessian, order)
            lower.diagonal().mul_(1 + extra)
            if cholesky_in_place(lower):
                if extra:
                    self.notes.append(f"damping was raised to {DAMPING + extra:g} for the solve")
                self._known.update(order=order, factor=lower)
                return lower
        raise FloatingPointError("its Hessian is not finite")

    def transformed(self, transform: Transform) -> "Problem":
        """The same problem for the inputs T x: W T⁻¹ and T H Tᵀ."""
        if self._known.get("transform") is not transform:
            self._known.clear()
            hessian = None if self.hessian is None else self.hessian.clone()
            for side in () if hessian is None else (hessian, hessian.T):
                for rows in side.split(256):
                    rows.copy_(transform.apply(rows))
            self._known.update(transform=transform, after=Problem(self.weight, hessian, self.notes))
        after: Problem = self._known["after"]
        return after.with_weight(transform.dual.apply(self.weight), self.row_weights, self.fisher)

    def error(self, approximation: torch.Tensor) -> float:
        """The objective at this approximation, relative to that at Ŵ = 0."""

        def energy(matrix: torch.Tensor) -> float:
            weighted = matrix if self.hessian is None else product(matrix, self.hessian)
            return float((weighted * matrix).sum(dtype=torch.float64))

        whole = energy(self.weight)
        return energy(self.weight - approximation) / whole if whole > 0 else 0.0
