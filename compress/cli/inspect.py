"""`compress inspect`."""

from typing import Annotated

from typer import Option

from compress.checkpoint.inspect import inspect
from compress.cli.common import Json, Model, TrustRemoteCode, show


def command(
    model: Model,
    verify: Annotated[bool, Option("--verify", help="Check every tensor and file.")] = False,
    priors: Annotated[
        bool, Option("--priors", help="Give each matrix's shape as a generalized Gaussian.")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Describe a checkpoint."""
    show(inspect(model, verify, trust_remote_code, priors), as_json)
