"""What calibration gathers for one input, and the problem that it poses.

X is the input in the original model, and X̂ in the model compressed so far. D is what the outputs
X̂Wᵀ lack: (X − X̂)Wᵀ, plus the residual stream's drift where they are added to it. An attention
sink's drift is huge, and counts only as a large one of another token would. With N tokens,

    H  = X̂ᵀX̂ / N + 0.01 · diag H + (0.01 + 4 · columns / N) · median(diag H) · I
    W* = W + α · (H⁻¹ X̂ᵀD / N)ᵀ

This is the correction of GPTAQ, QEP and Qronos, carried to the residual stream. The damping takes
the median because a few huge channels would swamp the mean. It grows as tokens get scarce, because
the weak directions of a sampled H are too weak, and a solver would hide its errors in them.
"""

import torch

from compress.kernels.linalg import divide_by_factored, product
from compress.kernels.moments import add_moments, mirror_upper
from compress.solve.problem import DAMPING, Problem

# As many made-up tokens of white noise as this, for each column, join the real ones.
PRIOR = 4.0
UNBIASED_PRIOR = 0.5  # This many leave the determinant of a sampled H about right.
UNSEEN = 0.3  # Of the median: the energy that other text may have in any direction.


class Statistics:
    def __init__(self, columns: int, device: torch.device) -> None:
        self.columns, self.tokens = columns, 0
        self._moment = torch.zeros(columns, columns, device=device)  # X̂ᵀX̂
        self._input_error: torch.Tensor | None = None  # X̂ᵀ(X − X̂)
        self._output_error: torch.Tensor | None = None  # X̂ᵀD
        self._notes: list[str] = []
        self._sinks: list[torch.Tensor] = []
        self._is_finished = False

    def add(
        self,
        x: torch.Tensor,
        input_error: torch.Tensor | None = None,
        output_error: torch.Tensor | None = None,
    ) -> None:
        """Takes X̂ as [tokens, columns], and either X − X̂ or D, which is [tokens, rows]."""
        self.tokens += len(x)
        add_moments(self._moment, x)
        if input_error is not None:
            self._input_error = _add_cross(self._input_error, x, input_error)
        if output_error is not None:
            self._output_error = _add_cross(self._output_error, x, output_error)

    def emphasise(self, sinks: torch.Tensor) -> None:
        """Has `finish` add SᵀS to H, after the damping."""
        self._sinks.append(sinks)

    def sums(self) -> list[torch.Tensor]:
        """The running sums, which processes add together before `finish`."""
        sums = self._moment, self._input_error, self._output_error
        return [each for each in sums if each is not None]

    def median(self) -> float:
        """The median of H's diagonal. Call it before `finish`."""
        return max(1e-20, float(self._moment.diagonal().median()) / max(self.tokens, 1))

    def finish(self, identity: float = 0.0) -> None:
        """Turns the sums into the damped H, in place. `identity` adds to the median's factor."""
        self._damp(identity, PRIOR)

    def finish_for_prediction(self, identity: float = 0.0) -> None:
        """With a solver's damping, the widest inputs would seem to lose twice what they do."""
        self._damp(identity + UNSEEN, UNBIASED_PRIOR)

    def _damp(self, identity: float, prior: float) -> None:
        if self._is_finished:  # Several groups may share it.
            return
        self._is_finished = True
        mirror_upper(self._moment)
        diagonal = self._moment.div_(max(self.tokens, 1)).diagonal()
        if not diagonal.isfinite().all():
            raise FloatingPointError("its inputs are not finite")
        live = diagonal[diagonal > 0]
        if not len(live):
            self._notes.append("no calibration token reached it, so it was rounded without data")
        elif self.tokens < len(diagonal) or len(live) < len(diagonal):
            self._notes.append("the calibration inputs were singular, and damping filled the gaps")
        identity += prior * len(diagonal) / max(self.tokens, len(diagonal))
        diagonal += DAMPING * diagonal + (DAMPING + identity) * (live.median() if len(live) else 1)
        for sinks in filter(len, self._sinks):
            self._moment.addmm_(sinks.T, sinks)

    def problem(self, weight: torch.Tensor, correction: float) -> Problem:
        """The problem for W [rows, columns], with α = `correction`."""
        problem = Problem(weight, self._moment, list(self._notes))
        if not (correction and self.tokens):
            return problem
        if self._output_error is not None:
            shift = divide_by_factored(self._output_error.T, problem.factor())
        elif self._input_error is None:
            return problem
        elif weight.shape[0] > weight.shape[1]:  # The cheaper order.
            shift = product(weight, divide_by_factored(self._input_error.T, problem.factor()).T)
        else:
            shift = divide_by_factored(product(weight, self._input_error), problem.factor())
        corrected = torch.add(weight, shift, alpha=correction / self.tokens)
        return Problem(corrected, self._moment, problem.notes)


def _add_cross(sums: torch.Tensor | None, x: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    if sums is None:
        sums = x.new_zeros((x.shape[1], other.shape[1]))
    add_moments(sums, x, other)
    return sums
