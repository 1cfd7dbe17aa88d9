"""The recovering step: distillation from the original."""

from typing import Literal, Self

from pydantic import Field, model_validator

from compress.recipe.section import Section


class Recover(Section):
    kind: Literal["recover"] = "recover"
    minutes: float = Field(default=20, gt=0, allow_inf_nan=False)
    epochs: int = Field(default=8, ge=0)  # Of the whole model, each as long as the calibration.
    blocks: bool = True  # Each block is tuned alone first.
    qat: bool = False  # Integer codes are trained too, through their rounding.
    # Relative to each tensor's size. The default follows the KL that there is to win back.
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    # The next three are methods of their own, in recover/regimes.
    frozen: float = Field(default=0, ge=0, le=0.95)  # The fraction of matrices that a step skips.
    unrounded: float = Field(default=0, ge=0, le=0.95)  # The fraction of steps before rounding.
    rate_penalty: float = Field(default=0, ge=0, allow_inf_nan=False)  # The KL that a bit is worth.

    @model_validator(mode="after")
    def _has_codes_to_train(self) -> Self:
        if (self.unrounded or self.rate_penalty) and not self.qat:
            raise ValueError("unrounded and rate_penalty are about training codes: add qat: true")
        return self

    @property
    def needs_data(self) -> bool:
        return True
