from typing import Annotated

from typer import Argument, Exit, Option

from compress.cli.common import (
    Baseline,
    Device,
    Json,
    Kv,
    LayerCast,
    PruneTokens,
    TrustRemoteCode,
    show,
)
from compress.display import log
from compress.errors import CompressError
from compress.eval.evaluate import evaluate
from compress.eval.report import Evaluation
from compress.eval.tables import failures
from compress.text.documents import sources_named

FAILED_GATE = 3


def command(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Folders, Hub names, adapters or GGUF files.")
    ],
    baseline: Baseline = None,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="For an adapter, another base than it names.")
    ] = None,
    text: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE",
            help="A file, a folder or a Hub dataset. May repeat. Default: WikiText-2.",
        ),
    ] = None,
    text_column: Annotated[
        str | None, Option(metavar="NAME", help="The column of --text that holds the text.")
    ] = None,
    protocol: Annotated[
        str,
        Option(metavar="{quick,papers}", help="32 windows of 512, or the whole text in 2,048s."),
    ] = "quick",
    windows: Annotated[int | None, Option(metavar="N", help="The most windows to score.")] = None,
    seq_len: Annotated[int | None, Option(metavar="N", help="Tokens in each window.")] = None,
    tasks: Annotated[
        list[str] | None, Option(metavar="A,B", help="lm-eval's tasks, by name or YAML file.")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Questions of each task.")] = None,
    num_fewshot: Annotated[
        int | None, Option(metavar="N", help="Examples in each prompt. Default: the task's.")
    ] = None,
    speed: Annotated[
        bool | None, Option("--speed/--no-speed", help="Time the models too. Default: with --html.")
    ] = None,
    html: Annotated[str | None, Option(metavar="FILE", help="Write a page with charts.")] = None,
    card: Annotated[
        bool, Option("--card", help="Put the figures in each checkpoint's model card.")
    ] = False,
    max_kl: Annotated[
        float | None, Option(metavar="X", help="Exit with status 3 above this mean KL.")
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="X", help="The same for a task score's drop; 0.01 is one point."),
    ] = None,
    min_agreement: Annotated[
        float | None, Option(metavar="X", help="The same below this top-1 agreement.")
    ] = None,
    min_cosine: Annotated[
        float | None, Option(metavar="X", help="The same below this pooled cosine of an embedder.")
    ] = None,
    min_overlap: Annotated[
        float | None, Option(metavar="X", help="The same below this overlap of its ten nearest.")
    ] = None,
    min_correlation: Annotated[
        float | None, Option(metavar="X", help="The same below a reranker's rank correlation.")
    ] = None,
    max_wer: Annotated[
        float | None, Option(metavar="X", help="The same above this word error rate.")
    ] = None,
    kv: Kv = None,
    layercast: LayerCast = False,
    prune_tokens: PruneTokens = None,
    integer_only: Annotated[
        bool, Option("--integer-only", help="Run a W8A8 classifier without any floats.")
    ] = False,
    device: Device = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Score models beside their original."""
    report = evaluate(
        *models,
        baseline=baseline,
        base=base,
        text=sources_named(text),
        text_column=text_column,
        protocol=protocol,
        windows=windows,
        seq_len=seq_len,
        kv=kv,
        layercast=layercast,
        prune_tokens=prune_tokens,
        integer_only=integer_only,
        tasks=tasks or None,
        limit=limit,
        num_fewshot=num_fewshot,
        speed=speed,
        html=html,
        card=card,
        max_kl=max_kl,
        max_drop=max_drop,
        min_agreement=min_agreement,
        min_cosine=min_cosine,
        min_overlap=min_overlap,
        min_correlation=min_correlation,
        max_wer=max_wer,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    show(report, as_json)
    if report.failed_gates:
        log.error("Gate failed: %s.", "; ".join(report.failed_gates))
        raise Exit(FAILED_GATE)
    if isinstance(report, Evaluation) and not report.passed:
        raise CompressError("; ".join(failures(report.models)))
