"""The recovering step: distillation from the original."""

from typing import Literal, Self

from pydantic import Field, model_validator

from compress.recipe.section import Section


class Recover(Section):
    """Distils the original into the compressed model.

    Attributes:
        kind: The kind of step.
        minutes: The time budget. If it ends the run, the result depends on the machine.
        epochs: The most text that the whole model trains on, in lengths of the calibration.
        blocks: Whether each block is tuned alone first. That stops early if it would take over 5%
            of the time, and the whole model fits.
        qat: Whether integer codes are trained too, straight through their rounding.
        learning_rate: Relative to each tensor's size. The default is 0.004 · √KL.
        frozen: The fraction of the matrices that each step leaves alone, as in SlimFit.
        unrounded: With `qat`, the fraction of the training before the codes are rounded.
        rate_penalty: With `qat` and entropy coding, the KL that one bit for each weight is worth.
    """

    kind: Literal["recover"] = "recover"
    minutes: float = Field(default=20, gt=0, allow_inf_nan=False)
    epochs: int = Field(default=16, ge=0)
    blocks: bool = True
    qat: bool = False
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    frozen: float = Field(default=0, ge=0, le=0.95)
    unrounded: float = Field(default=0, ge=0, le=0.95)
    rate_penalty: float = Field(default=0, ge=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _has_codes_to_train(self) -> Self:
        if (self.unrounded or self.rate_penalty) and not self.qat:
            raise ValueError("unrounded and rate_penalty are about training codes: add qat: true")
        return self

    @property
    def needs_data(self) -> bool:
        return True
