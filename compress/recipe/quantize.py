"""The quantizing step: a scheme, a method, and the parts that all of them share."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

import compress.decompose
import compress.entropy
import compress.quant  # noqa: F401  (these three register the built-in methods)
from compress.errors import CompressError
from compress.recipe.schemes import PER_CHANNEL, Scheme, all_schemes, find_scheme
from compress.recipe.section import Patterns, Section, plain_key
from compress.solve import METHODS, Layout, Method, Options

ERROR_CORRECTION = 0.6
BALANCED = 0.5  # The channel scaling that leaves inputs and weights alike.
BEFORE_ROTATION = 0.35  # The least channel scaling that a rotated step has by default.
FITTED = "fitted"  # Channel scales that are fitted to the groups, in place of a strength.
TYPICAL_SHAPE = 4096, 4096


class Quantize(Section):
    """Rounds matrices to a scheme.

    Attributes:
        kind: The kind of step.
        scheme: What is stored. A method may have another default.
        method: How the stored values are chosen.
        group_size: The weights that share a scale, or -1 for per-channel scales.
        targets: Patterns of the matrices. With none, every projection of every block.
        rotate: Whether the inputs are scaled and Hadamard-rotated.
        channel_scaling: A strength from 0 to 1, or `fitted`. Left out, it follows the scheme.
        low_rank: The rank of a BF16 correction.
        outliers: The fraction of each row that is kept in FP16, up to 0.05.
        error_correction: How far the weights make up for earlier layers' error, from 0 to 1.
        weigh_outputs: Whether a backward pass finds which errors matter.
        options: The method's own.
    """

    kind: Literal["quantize"] = "quantize"
    scheme: str = "W4A16"
    method: str = "gptq"
    group_size: int | None = None
    targets: Patterns = ()
    rotate: bool = False
    channel_scaling: Annotated[float, Field(ge=0, le=1)] | Literal["fitted"] = 0
    low_rank: int = Field(default=0, ge=0)
    outliers: float = Field(default=0, ge=0, le=0.05)
    error_correction: float = Field(default=ERROR_CORRECTION, ge=0, le=1)
    weigh_outputs: bool = True
    options: dict[str, Any] = Field(default_factory=dict, validate_default=True)

    @classmethod
    def _defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        method = METHODS[str(given.get("method", "gptq")).strip()]
        scheme = find_scheme(str(given.get("scheme", method.scheme)))
        scaling: float | str = scheme.channel_scaling
        if given.get("rotate"):
            scaling = max(scheme.channel_scaling, BEFORE_ROTATION)
        elif scaling and method.by_row and scheme.inputs is None:
            scaling = FITTED
        takes_scaling = method.needs_data and not method.scale
        usual = {"scheme": scheme.name, "channel_scaling": scaling if takes_scaling else 0}
        return usual | dict(method.defaults or {})

    @field_validator("scheme")
    @classmethod
    def _known_scheme(cls, name: str) -> str:
        return find_scheme(name).name

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        return METHODS[name.strip()].name

    @field_validator("group_size")
    @classmethod
    def _usable_group(cls, size: int | None) -> int | None:
        if size is not None and size != PER_CHANNEL and (size <= 0 or size % 16):
            raise ValueError(
                f"{size} won't do: take a multiple of 16, or {PER_CHANNEL} for per-channel"
            )
        return size

    @field_validator("error_correction", "channel_scaling", mode="before")
    @classmethod
    def _switch(cls, strength: object, info: Any) -> object:
        usual = ERROR_CORRECTION if info.field_name == "error_correction" else BALANCED
        return usual if strength is True else strength

    @field_validator("options")
    @classmethod
    def _complete_options(cls, options: dict[str, Any], info: Any) -> dict[str, Any]:
        """Spells out the defaults, so that a recorded recipe outlives a change to them."""
        if "method" not in info.data:
            return options
        given = {plain_key(key): value for key, value in options.items()}
        return METHODS[info.data["method"]].options(**given).model_dump(mode="json")

    @model_validator(mode="after")
    def _goes_together(self) -> Self:
        if self.channel_scaling and self.solver.scale:
            raise ValueError(f"{self.method} has its own channel scales: leave out channel_scaling")
        layout = self.layout(*TYPICAL_SHAPE)
        if layout.coded_bits and (self.rotate or self.low_rank):
            raise ValueError(f"{self.method} has its own steps for each column: leave out the rest")
        return self

    @property
    def solver(self) -> Method:
        return METHODS[self.method]

    @property
    def needs_data(self) -> bool:
        return self.solver.needs_data or find_scheme(self.scheme).needs_data

    @property
    def scales_channels(self) -> bool:
        return bool(self.channel_scaling or self.solver.scale)

    def method_options(self) -> Options:
        return self.solver.options(**self.options)

    def layout(self, rows: int, columns: int, is_down: bool = False) -> Layout:
        """The layout of a matrix, before it is known whether a neighbour takes its scales."""
        scheme, method = find_scheme(self.scheme), self.solver
        asked = scheme.layout(rows, columns, self.group_size).with_outliers(self.outliers)
        layout = method.layout(replace(asked, is_down=is_down), self.method_options())
        if layout is None:
            able = [other.name for other in METHODS.usable()[0] if go_together(scheme, other)]
            made = [other.name for other in all_schemes() if go_together(other, method)]
            raise CompressError(
                f"{self.method} cannot make {self.scheme}: use {', '.join(able)}; "
                f"or, for {self.method}, one of {', '.join(made)}"
            )
        groups = {getattr(format, "group_size", None) for format in (asked.leaf, layout.leaf)}
        if self.group_size and (layout.is_bound or len(groups) > 1):
            raise CompressError(f"{self.method} chooses its own groups: leave out the group size")
        # A correction of higher rank would outgrow the matrix.
        layout = replace(layout, rank=min(self.low_rank, rows // 2, columns // 2))
        return layout.rotated() if self.rotate else layout


def go_together(scheme: Scheme, method: Method) -> bool:
    return method.layout(scheme.layout(*TYPICAL_SHAPE), method.options()) is not None
