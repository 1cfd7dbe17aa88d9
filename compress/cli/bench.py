from typing import Annotated

from typer import Option

from compress.cli.common import (
    Baseline,
    Device,
    Json,
    Kv,
    Model,
    PruneTokens,
    TrustRemoteCode,
    show,
)
from compress.errors import CompressError
from compress.eval.speed import bench
from compress.eval.timing import Workload


def command(
    model: Model,
    baseline: Baseline = None,
    prompt_tokens: Annotated[
        list[str] | None, Option(metavar="N[,N...]", help=f"Default: {Workload.prompt_tokens}.")
    ] = None,
    new_tokens: Annotated[
        int, Option(min=2, metavar="N", help="The tokens to decode.")
    ] = Workload.new_tokens,
    batch_size: Annotated[
        list[str] | None, Option(metavar="N[,N...]", help=f"Default: {Workload.batch_size}.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, metavar="N", help="Default: torch's.")] = None,
    repeats: Annotated[
        int, Option(min=1, metavar="N", help="Fresh processes for each figure.")
    ] = Workload.repeats,
    kv: Kv = None,
    prune_tokens: PruneTokens = None,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Measure speed and memory beside the original."""
    result = bench(
        model,
        baseline=baseline,
        prompt_tokens=_numbers("--prompt-tokens", prompt_tokens) or Workload.prompt_tokens,
        new_tokens=new_tokens,
        batch_size=_numbers("--batch-size", batch_size) or Workload.batch_size,
        threads=threads,
        repeats=repeats,
        kv=kv,
        prune_tokens=prune_tokens,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    show(result, as_json)


def _numbers(flag: str, given: list[str] | None) -> list[int]:
    words = [word.strip() for each in given or () for word in each.split(",")]
    if not all(word.isdecimal() and word[0] != "0" for word in words):
        raise CompressError(f"{flag} is {','.join(words)}: give whole numbers from 1 up, like 1,8")
    return sorted({int(word) for word in words})
