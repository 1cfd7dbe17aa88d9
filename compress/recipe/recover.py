"""The recovering step: distillation from the original."""

from typing import Literal

from pydantic import Field

from compress.recipe.section import Section


class Recover(Section):
    kind: Literal["recover"] = "recover"
    minutes: float = Field(default=20, gt=0, allow_inf_nan=False)
    epochs: int = Field(default=8, ge=0)  # Of the whole model, each as long as the calibration.
    blocks: bool = True  # Each block is tuned alone first.
    qat: bool = False  # Integer codes are trained too, through their rounding.
    # Relative to each tensor's size. The default follows the KL that there is to win back.
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)

    @property
    def needs_data(self) -> bool:
        return True
