"""Qwen3.5's draft head, as a file from which llama.cpp decodes speculatively.

It is a file of its own, with a copy of the embedding and the head, because Ollama refuses a model
that has the draft's block inside.
"""

import re
from collections.abc import Iterator
from functools import partial

import gguf
import torch

from compress.checkpoint.reader import ModelReader
from compress.exporters.gguf.architecture import ARCHITECTURES, Architecture
from compress.exporters.gguf.tensors import Tensor
from compress.formats import TensorSpec

DRAFTING = ("qwen35", "qwen35moe")
SHARED = ("token_embd.weight", "output_norm.weight", "output.weight")
BLOCK = "mtp.layers.0."
EXPERTS = f"{BLOCK}mlp.experts."
AROUND_BLOCK = {
    "mtp.fc.weight": "eh_proj",
    "mtp.pre_fc_norm_embedding.weight": "enorm",
    "mtp.pre_fc_norm_hidden.weight": "hnorm",
    "mtp.norm.weight": "shared_head_norm",
}


def _has_draft(architecture: Architecture, reader: ModelReader) -> bool:
    """Whether the source has a whole draft head of one block, which is all that llama.cpp runs."""
    blocks = {
        found[1] for name in reader.unused if (found := re.match(r"mtp\.layers\.(\d+)", name))
    }
    is_whole = AROUND_BLOCK.keys() <= set(reader.unused) and blocks == {"0"}
    return architecture.name in DRAFTING and is_whole


def draft_tensors(architecture: Architecture, reader: ModelReader) -> Iterator[Tensor]:
    """The draft's own tensors, as a block after the model's last. They keep the source's dtype."""
    if not _has_draft(architecture, reader):
        return
    index = len(architecture.spec.blocks)
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture.name], index + 1)
    for source, name in AROUND_BLOCK.items():
        yield _tensor(f"blk.{index}.nextn.{name}.weight", source, reader)
    for source in reader.unused:
        if source.startswith(BLOCK) and not source.startswith(EXPERTS):
            usual = source.replace(BLOCK, f"model.layers.{index}.")
            mapped = names.get_name(usual, try_suffixes=(".weight",))
            yield _tensor(mapped or architecture.refuse(f"tensor {source}"), source, reader)
    if count := architecture.settings.get("expert_count"):
        for role in ("gate", "up", "down"):
            yield _experts(f"blk.{index}.ffn_{role}_exps.weight", role, count, reader)


def _tensor(name: str, source: str, reader: ModelReader) -> Tensor:
    spec, read = reader.spec(source), partial(reader.tensor, source)
    if len(spec.shape) == 1:  # These norms multiply by one plus their weight.
        return Tensor.exact(name, read().float() + 1)
    if "ffn_gate_inp" in name:
        return Tensor.exact(name, read().squeeze(0))
    return Tensor.plain(name, spec, read)


def _experts(name: str, role: str, count: int, reader: ModelReader) -> Tensor:
    """Some sources have a tensor for each expert, and others have them fused."""
    members = [f"{EXPERTS}{expert}.{role}_proj.weight" for expert in range(count)]
    if members[0] in reader.unused:
        one = reader.spec(members[0])
        spec = TensorSpec((count, *one.shape), one.dtype)
        return Tensor.plain(name, spec, lambda: torch.stack([reader.tensor(m) for m in members]))
    fused = EXPERTS + ("down_proj" if role == "down" else "gate_up_proj")
    stored = reader.spec(fused)
    rows = stored.shape[1] // (1 if role == "down" else 2)
    spec = TensorSpec((count, rows, stored.shape[2]), stored.dtype)
    return Tensor.plain(
        name, spec, lambda: reader.tensor(fused).narrow(1, rows * (role == "up"), rows)
    )
