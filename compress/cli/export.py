from typing import Annotated

from typer import Option

from compress.cli.common import Json, Model, TrustRemoteCode, print_json
from compress.exporters import export
from compress.recipe.recipe import engine_name


def command(
    model: Model,
    format: Annotated[
        str,
        Option(metavar="{dense,compressed-tensors,gguf,mlx,onnx}", help="dense is a plain model."),
    ],
    output: Annotated[
        str, Option("--output", "-o", metavar="PATH", help="A folder, or a .gguf file.")
    ],
    base: Annotated[
        str | None, Option(metavar="MODEL", help="For an adapter, another base than it names.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint in a form that loads without compress."""
    path = export(model, output, format=format, base=base, trust_remote_code=trust_remote_code)
    if as_json:
        print_json({"path": str(path), "format": engine_name(format)})
    else:
        print(f"Written to {path}")
