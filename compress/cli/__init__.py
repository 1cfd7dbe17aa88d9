"""The command line. Each command parses, calls the API and prints."""

import gc
import logging
import sys
from collections.abc import Sequence
from typing import Annotated

import huggingface_hub
import transformers
import typer

from compress.cli import bench, catalog, evaluate, export, generate, inspect, release, run, serve
from compress.display import log
from compress.errors import CompressError
from compress.models.device import naming_lack_of_memory
from compress.pipeline.publish import VERSION
from compress.util.memory import reuse_freed_memory

MISTAKE = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("run")(run.command)
app.command("eval")(evaluate.command)
app.command("bench")(bench.command)
app.command("generate")(generate.command)
app.command("serve")(serve.command)
app.command("inspect")(inspect.command)
app.command("export")(export.command)
app.command("release")(release.command)
app.command("list")(catalog.command)


@app.callback(invoke_without_command=True)
def _without_a_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Make a Hugging Face model smaller and faster."""
    if version or context.invoked_subcommand is None:
        print(f"compress {VERSION}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # The process is ours, so what has been imported stays until its end.
        gc.freeze()
        reuse_freed_memory()
    handler = logging.StreamHandler(sys.stderr)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.logging.set_verbosity_error()
    if sys.stderr.isatty():  # For downloads, which transformers' switch also silences.
        huggingface_hub.utils.enable_progress_bars()
    try:
        with naming_lack_of_memory("take a smaller model, batch or context, or --device cpu"):
            return int(app(arguments, prog_name="compress", standalone_mode=False) or 0)
    except CompressError as error:
        return _fail(str(error))
    except Exception as error:
        # Typer exports no base class for mistakes in the arguments.
        if not hasattr(error, "format_message"):
            raise
        return _fail(f"{error.format_message()} See `compress --help`.")
    finally:
        log.removeHandler(handler)


def _fail(message: str) -> int:
    print("error:", *message.splitlines(), file=sys.stderr)
    return MISTAKE
