"""`compress.run`, with the options spelled out for editors and type checkers."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.pipeline.result import Result
from compress.pipeline.run import execute
from compress.recipe import RunOptions
from compress.text.documents import TextSource


def run(
    model: str | os.PathLike[str] | PreTrainedModel,
    output: str | os.PathLike[str],
    *,
    scheme: str | None = None,
    method: str | None = None,
    group_size: int | None = None,
    rotate: bool = False,
    prune: str | Sequence[str] = (),
    decompose: str | None = None,
    entropy: bool = False,
    kv: str | None = None,
    export_to: str | None = None,
    target_size: int | str | None = None,
    target_bits: float | None = None,
    target_memory: int | str | None = None,
    context: int | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    embedding_bits: int | None = None,
    effort: str | None = None,
    minutes: float | None = None,
    calib: TextSource | None = None,
    calib_column: str | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    ignore: str | Sequence[str] = (),
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    base: str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dry_run: bool = False,
    seed: int | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Result:
    """Compresses a model into a folder. The keywords mirror the flags of `compress run`.

    Args:
        model: A Hub name, a folder, a PEFT adapter, or a model in memory, such as one of
            transformers or a SentenceTransformer. It is never changed.
        output: The folder to write.
        scheme: The format of the weights, such as "W4A16", which is the default.
        method: How the stored values are chosen. By default, "gptq".
        group_size: The number of weights that share a scale, or -1 for per-channel scales.
        rotate: Whether to scale and rotate each layer's activations.
        prune: "2:4", a fraction such as "width:0.25", or several of these.
        decompose: A family and the fraction to remove, such as "svd:0.2".
        entropy: Whether to entropy-code every tensor. Alone, it is lossless.
        kv: The KV cache that the checkpoint generates with, such as "int4".
        export_to: An export format. Only what it can hold is chosen.
        target_size: The size on disk to meet, in bytes or as "4GB".
        target_bits: The mean bits of the blocks' weights to meet.
        target_memory: The memory to meet, for the weights, the KV cache and activations.
        context: The tokens that `target_memory` has room for.
        max_kl: The most KL divergence to allow, in the smallest model that meets it.
        min_cosine: For an embedder, the least pooled cosine to allow, in the same way.
        embedding_bits: 4, 6, 8 or 16, for the embedding and the head.
        effort: "fast" uses no data, "balanced" calibrates, and "best" distils too.
        minutes: The time for distillation.
        calib: Files, a Hub dataset, strings, rows or a Dataset. By default the model writes text.
        calib_column: The column of `calib` that holds the data.
        samples: The number of calibration samples.
        seq_len: The tokens in each.
        ignore: Patterns of modules to leave alone.
        recipe: A YAML file or a mapping, in place of the options for steps.
        base: For an adapter, a base to take the place of the one that it names.
        tokenizer: That of a model in memory.
        dry_run: Whether to stop at the plan.
        seed: Chooses the calibration samples.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        revision: A branch, tag or commit on the Hub.
        work_dir: Where working files go. By default, beside the output.
        overwrite: Whether to replace a checkpoint in `output`.
        trust_remote_code: Whether the model's own code may run.

    Raises:
        CompressError: For a mistake in the input. The message names the cause and the remedy.
    """
    options = {name: value for name, value in locals().items() if name not in ("model", "output")}
    return execute(model, output, RunOptions(**options))
