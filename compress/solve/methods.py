"""The registry of methods."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_type_hints

import torch
from pydantic import BaseModel, ConfigDict

from compress.formats import Format, Masked, Weight
from compress.plugins import Registry
from compress.solve.channels import Channels
from compress.solve.layout import Layout
from compress.solve.problem import Problem


class Options(BaseModel):
    """The base of a method's settings, which a recipe gives under `options`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


# The last argument of each is the method's options.
Adapt = Callable[[Layout, Any], Layout | None]
Scale = Callable[[Channels, Layout, Any], torch.Tensor]
Arrange = Callable[[Channels, Layout, Any], tuple[torch.Tensor, Layout]]
SolveMasked = Callable[[Problem, torch.Tensor, Masked], Weight]


@dataclass(frozen=True, kw_only=True)
class Method:
    """A registered method. `register_method` describes the fields."""

    name: str
    solve: Callable[[Problem, Any, Any], Weight]
    formats: type[Format]
    options: type[Options]
    needs_data: bool
    summary: str
    scheme: str
    adapt: Adapt | None = None
    scale: Scale | None = None
    arrange: Arrange | None = None
    defaults: Mapping[str, Any] | None = None
    weighs_rows: bool = False
    by_row: bool = False
    masked: SolveMasked | None = None
    trainable: bool = True
    recommended: bool = False

    def layout(self, asked: Layout, options: Options) -> Layout | None:
        """What the method makes of a scheme's layout, if they go together."""
        layout = self.adapt(asked, options) if self.adapt else asked
        if layout is None or not isinstance(layout.leaf, self.formats):
            return None
        return replace(layout, permuted=self.arrange is not None)


METHODS: Registry[Method] = Registry("method", "compress.methods")

Solver = TypeVar("Solver", bound=Callable[..., Weight])


def register_method(
    name: str,
    *,
    needs_data: bool = True,
    scheme: str = "W4A16",
    adapt: Adapt | None = None,
    scale: Scale | None = None,
    arrange: Arrange | None = None,
    defaults: Mapping[str, Any] | None = None,
    weighs_rows: bool = False,
    by_row: bool = False,
    masked: SolveMasked | None = None,
    trainable: bool = True,
    recommended: bool = False,
) -> Callable[[Solver], Solver]:
    """Registers `solve(problem, format, options) -> Weight` as a quantization method.

    The annotations of `format` and `options` say which formats and settings it takes.

    Args:
        name: What `--method` and recipes call it.
        needs_data: Whether its problems have a `hessian`.
        scheme: The scheme that it gets if none is named.
        adapt: Changes the scheme's layout in the plan, or refuses it by returning None.
        scale: Chooses a factor for each input channel, before calibration.
        arrange: Chooses the channels' order, and any count in the layout that depends on it.
        defaults: Defaults for the step's settings, such as `rotate`.
        weighs_rows: Whether its problems have `row_weights`, from a sensitivity analysis.
        by_row: Whether it solves each row alone, so that processes can share out the rows.
        masked: Solves a pruned matrix, given its mask. Without it, `solve` gets the kept values.
        trainable: Whether distillation may tune what it makes.
        recommended: Whether `compress list` shows it among the first choices.
    """

    def register(solve: Solver) -> Solver:
        hints = get_type_hints(solve)
        _, format, options = inspect.signature(solve).parameters
        method = Method(
            name=name,
            solve=solve,
            formats=hints.get(format, Format),
            options=hints.get(options, Options),
            needs_data=needs_data,
            summary=(inspect.getdoc(solve) or "").partition("\n")[0],
            scheme=scheme,
            adapt=adapt,
            scale=scale,
            arrange=arrange,
            defaults=defaults,
            weighs_rows=weighs_rows,
            by_row=by_row,
            masked=masked,
            trainable=trainable,
            recommended=recommended,
        )
        METHODS.add(name, method)
        return solve

    return register
