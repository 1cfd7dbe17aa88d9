"""The registry of methods."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_type_hints

import torch
from pydantic import BaseModel, ConfigDict

from compress.formats import Format, Weight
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


@dataclass(frozen=True)
class Method:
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
) -> Callable[[Solver], Solver]:
    """Registers `solve(problem, format, options) -> Weight`.

    The annotations of `format` and `options` say which formats and settings it takes, and `scheme`
    is the one that it gets if none is named. In the plan, `adapt` may change the scheme's layout,
    or refuse it with None. Before calibration, `scale` chooses the factors for the input channels,
    and `arrange` their order, along with any count in the layout that depends on them.
    `defaults` are for the step's own settings. With `weighs_rows`, problems have `row_weights`.
    """

    def register(solve: Solver) -> Solver:
        hints = get_type_hints(solve)
        _, format, options = inspect.signature(solve).parameters
        summary = (inspect.getdoc(solve) or "").partition("\n")[0]
        takes = hints.get(format, Format), hints.get(options, Options)
        facts = needs_data, summary, scheme, adapt, scale, arrange, defaults, weighs_rows
        method = Method(name, solve, takes[0], takes[1], *facts)
        METHODS.add(name, method)
        return solve

    return register
