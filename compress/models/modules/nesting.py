"""A config's record of MLPs whose units are sorted, so that the first ones are a model too."""

from typing import Annotated, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, model_validator
from transformers import PreTrainedConfig

from compress.errors import CompressError, first_line

NESTING = "nested_widths"


class NestedMlp(BaseModel):
    """The names of the projections that make its units, and of the one that reads them."""

    producers: list[str]
    consumer: str
    widths: Annotated[list[PositiveInt], Field(min_length=1)]  # At each size, from the whole down.


class Nesting(BaseModel):
    mlps: Annotated[list[NestedMlp], Field(min_length=1)]

    @staticmethod
    def of(config: PreTrainedConfig) -> "Nesting | None":
        if (stored := getattr(config, NESTING, None)) is None:
            return None
        try:
            return Nesting.model_validate(stored)
        except ValidationError as error:
            raise CompressError(f"the config's {NESTING}: {first_line(error)}") from None

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if len({len(mlp.widths) for mlp in self.mlps}) > 1:
            raise ValueError("its MLPs differ in their number of sizes")
        return self

    @property
    def sizes(self) -> int:
        return len(self.mlps[0].widths)
