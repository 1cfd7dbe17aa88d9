"""The options of a run, each declared once. The command line's flags are made from them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line.

    Attributes:
        type: What the flag's text is read as. A flag of `list[str]` may repeat.
        metavar: What stands for its value in the help.
        help: Its help text.
    """

    type: Any
    metavar: str | None
    help: str


def _flag(type: Any, metavar: str, help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"flag": Flag(type, metavar, help)})


def _switch(help: str) -> Any:
    return field(default=False, metadata={"flag": Flag(bool, None, help)})


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The keywords of `compress.run`. None stands for the default that the help gives."""

    scheme: str | None = _flag(str, "NAME", "W4A16 (default), or see `compress list`.")
    method: str | None = _flag(str, "NAME", "gptq (default), or see `compress list`.")
    group_size: int | None = _flag(int, "N", "Weights for each scale, or -1 for per-channel.")
    rotate: bool = _switch("Scale and rotate the activations: more accurate at low widths.")
    prune: str | Sequence[str] = _flag(
        list[str],
        "SPEC",
        "2:4, or a fraction of unstructured, width, heads, depth or experts. May repeat.",
        default=(),
    )
    decompose: str | None = _flag(str, "SPEC", "svd, tucker, tt, ring or auto, as in svd:0.2.")
    entropy: bool = _switch("Entropy-code every tensor. Alone, it is lossless.")
    kv: str | None = _flag(str, "SPEC", "A quantized KV cache, such as int4. See `compress list`.")
    export_to: str | None = _flag(str, "FORMAT", "Choose only what this export format can hold.")

    target_size: int | str | None = _flag(str, "SIZE", "On disk, such as 4GB.")
    target_bits: float | None = _flag(float, "B", "For each weight of the blocks, on disk.")
    target_memory: int | str | None = _flag(str, "SIZE", "For weights, KV cache and activations.")
    context: int | None = _flag(int, "N", "The tokens that --target-memory has room for.")
    max_kl: float | None = _flag(float, "X", "The smallest model that loses no more.")
    min_cosine: float | None = _flag(float, "X", "The same for an embedder's pooled cosine.")

    embedding_bits: int | None = _flag(int, "{4,6,8,16}", "For the embedding and head. Default: 8.")
    effort: str | None = _flag(
        str, "{fast,balanced,best}", "No data, a calibrated pass (default), or distillation too."
    )
    minutes: float | None = _flag(float, "N", "For distillation. Default: 20.")
    calib: Any = _flag(
        list[str],
        "SOURCE",
        "A file, folder or Hub dataset. May repeat. Default: the model writes its own text.",
    )
    calib_column: str | None = _flag(str, "NAME", "The column of --calib that holds the data.")
    samples: int | None = _flag(int, "N", "The number of calibration samples.")
    seq_len: int | None = _flag(int, "N", "The tokens in each sample.")
    ignore: str | Sequence[str] = _flag(
        list[str], "PATTERN", "Modules to leave alone. May repeat.", default=()
    )
    recipe: Path | Mapping[str, Any] | None = _flag(str, "FILE", "The steps, in YAML.")

    base: Path | None = _flag(str, "MODEL", "For an adapter, a base other than the one it names.")
    tokenizer: PreTrainedTokenizerBase | None = None
    dry_run: bool = _switch("Print the plan, with its size and time, and stop.")
    seed: int | None = _flag(int, "N", "For the choice of calibration samples.")
    device: str | torch.device | None = _flag(
        str, "DEVICE", "cpu, cuda or cuda:N. Default: a GPU if there is one."
    )
    revision: str | None = _flag(str, "NAME", "A branch, tag or commit on the Hub.")
    work_dir: Path | None = _flag(str, "DIR", "For working files. Default: beside OUT.")
    overwrite: bool = _switch("Replace a checkpoint in OUT.")
    trust_remote_code: bool = _switch("Run Python code that comes with the model.")
