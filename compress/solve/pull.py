"""What the errors of the columns that are done ask of those that come next.

With H = R Rᵀ and R upper-triangular, the objective is ‖(W − Ŵ) R‖². So given the errors E of the
columns done, the best values for the next ones G are W_G + E R_{done,G} R_GG⁻¹.
"""

import torch

from compress.kernels.linalg import PANEL, product


class Pull:
    """Follows one pass over the columns. It looks a panel ahead, so that its products are large.

    Args:
        flipped: R with both axes flipped, which is H's factor in the reverse of the visiting order.
        errors: [columns, rows]. The pass turns each column from W into W − Ŵ.
    """

    def __init__(self, flipped: torch.Tensor, errors: torch.Tensor) -> None:
        self._flipped, self._errors = flipped, errors
        self._start = self._stop = 0

    def on(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """R_GG and (E R_{done,G})ᵀ for these columns, once all before them are done."""
        if stop > self._stop:
            self._look_ahead(start, max(stop, start + PANEL))
        part = slice(start - self._start, stop - self._start)
        recent = self._r[self._start : start, part].T
        pull = product(recent, self._errors[self._start : start].T).add_(self._earlier[part])
        return self._r[start:stop, part], pull

    def targets(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """R_GG⁻¹, and the best values for these columns."""
        r, pull = self.on(start, stop)
        u = torch.linalg.solve_triangular(r, torch.eye(len(r), device=r.device), upper=True)
        return u, self._errors[start:stop].addmm(u.T, pull)

    def _look_ahead(self, start: int, stop: int) -> None:
        count = len(self._flipped)
        self._start, self._stop = start, min(stop, count)
        first = count - self._stop
        self._r = self._flipped[first:, first : count - start].flip(0, 1)
        self._earlier = product(self._r[:start].T, self._errors[:start].T)
