from typing import Annotated

from typer import Option

from compress.cli.common import Device, Json, Kv, Model, TrustRemoteCode, show
from compress.pipeline.run import run


def command(
    model: Model,
    output: Annotated[str, Option("--output", "-o", metavar="OUT", help="The folder to write.")],
    scheme: Annotated[
        str | None, Option(metavar="NAME", help="W4A16 (default), or see `compress list`.")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="gptq (default), or see `compress list`.")
    ] = None,
    group_size: Annotated[
        int | None, Option(metavar="N", help="Weights for each scale, or -1 for a whole row.")
    ] = None,
    rotate: Annotated[
        bool, Option("--rotate", help="Scale and rotate the inputs: more accurate at low widths.")
    ] = False,
    kv: Kv = None,
    embedding_bits: Annotated[
        int | None, Option(metavar="{4,6,8,16}", help="For the embedding and head. Default: 8.")
    ] = None,
    effort: Annotated[
        str | None,
        Option(metavar="{fast,balanced}", help="No data, or one calibrated pass (default)."),
    ] = None,
    calib: Annotated[
        str | None,
        Option(metavar="SOURCE", help="A file or Hub dataset. Default: the model writes its own."),
    ] = None,
    samples: Annotated[int | None, Option(metavar="N", help="Calibration windows.")] = None,
    seq_len: Annotated[int | None, Option(metavar="N", help="Tokens in each window.")] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Modules to leave alone. May repeat.")
    ] = None,
    recipe: Annotated[str | None, Option(metavar="FILE", help="The steps, in YAML.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and stop.")] = False,
    seed: Annotated[int | None, Option(metavar="N", help="For the choice of text.")] = None,
    device: Device = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None,
    work_dir: Annotated[
        str | None, Option(metavar="DIR", help="For working files. Default: beside OUT.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a checkpoint in OUT.")] = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Compress a model. After an interruption, the same command resumes."""
    result = run(
        model,
        output,
        scheme=scheme,
        method=method,
        group_size=group_size,
        rotate=rotate,
        kv=kv,
        embedding_bits=embedding_bits,
        effort=effort,
        calib=calib,
        samples=samples,
        seq_len=seq_len,
        ignore=ignore or (),
        recipe=recipe,
        dry_run=dry_run,
        seed=seed,
        device=device,
        revision=revision,
        work_dir=work_dir,
        overwrite=overwrite,
        trust_remote_code=trust_remote_code,
    )
    show(result, as_json)
