"""`compress release`."""

from typing import Annotated, Any

from typer import Option

from compress.cli.common import Device, Json, Model, TrustRemoteCode, show
from compress.publishing.api import release
from compress.text.documents import sources_named


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help)


def command(
    model: Model,
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    format: Annotated[str, _option("{gguf,compressed-tensors,mlx}", "Default: gguf.")] = "gguf",
    schemes: Annotated[
        list[str] | None,
        _option("A,B,C", "Schemes, or targets such as 4GB or 3.5bpw. Default: the usual ones."),
    ] = None,
    name: Annotated[
        str | None, _option("TEXT", "What the files' names start with. Default: the model's.")
    ] = None,
    split_size: Annotated[
        str | None, _option("SIZE", "The most for one part of a GGUF file. Default: 48GB.")
    ] = None,
    calib: Annotated[
        list[str] | None,
        _option("SOURCE", "A file, folder or Hub dataset. Default: the model writes its own text."),
    ] = None,
    calib_column: Annotated[str | None, _option("NAME", "The column of --calib to take.")] = None,
    samples: Annotated[int | None, _option("N", "The number of calibration samples.")] = None,
    seq_len: Annotated[int | None, _option("N", "The tokens in each sample.")] = None,
    effort: Annotated[
        str | None, _option("{fast,balanced}", "No data, or a calibrated pass (default).")
    ] = None,
    ignore: Annotated[
        list[str] | None, _option("PATTERN", "Modules to leave alone. May repeat.")
    ] = None,
    text: Annotated[
        list[str] | None, _option("SOURCE", "What to measure the KL on. Default: WikiText-2.")
    ] = None,
    text_column: Annotated[str | None, _option("NAME", "The column of --text to take.")] = None,
    windows: Annotated[int | None, _option("N", "The most windows to score. Default: 32.")] = None,
    push: Annotated[str | None, _option("REPO", "Upload to this repository, privately.")] = None,
    public: Annotated[bool, Option("--public", help="Let everyone see the upload.")] = False,
    base: Annotated[
        str | None, _option("MODEL", "For an adapter, another base than it names.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the names and sizes only.")] = False,
    seed: Annotated[int | None, _option("N", "For the choice of calibration samples.")] = None,
    device: Device = None,
    revision: Annotated[str | None, _option("NAME", "A branch, tag or commit on the Hub.")] = None,
    work_dir: Annotated[str | None, _option("DIR", "Default: beside the output.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a release of another model, text or options.")
    ] = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Write a model in several sizes, with a card, ready for the Hub. The same command resumes."""
    options = {key: value for key, value in locals().items() if key != "as_json"}
    options |= {"calib": sources_named(calib), "text": sources_named(text), "ignore": ignore or ()}
    show(release(**options), as_json)
