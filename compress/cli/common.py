"""Arguments and output that commands share."""

import io
import json
import math
import sys
from typing import Annotated, Any

import typer
from rich.console import Console

from compress.display import Tabular

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub name.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if any.")]
Baseline = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The original. Default: the checkpoint's source."),
]
Kv = Annotated[
    str | None,
    typer.Option(metavar="SPEC", help="A quantized KV cache, such as int4. See `compress list`."),
]
LayerCast = Annotated[
    bool, typer.Option("--layercast", help="Compute in FP32, with the weights still in 16 bits.")
]
PruneTokens = Annotated[
    float | None, typer.Option(metavar="X", help="The fraction of tokens that a classifier drops.")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")
]


def show(result: Tabular, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may lack a model's words.
        sys.stdout.reconfigure(errors="replace")
    if sys.stdout.isatty():
        result.print(Console())
    else:
        print(result)


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_finite(content), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
