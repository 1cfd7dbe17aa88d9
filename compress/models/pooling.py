"""From hidden states to one embedding, as a sentence-transformers folder prescribes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from compress.errors import CompressError
from compress.models.source import hub
from compress.models.source.shards import Shards

Step = Callable[[torch.Tensor], torch.Tensor]

# Each takes one text's states [tokens, width].
POOLINGS: dict[str, Step] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "lasttoken": lambda states: states[-1],
}
_FLAGS = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean"}  # In older configs.
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid")


def is_embedder(folder: Path) -> bool:
    return any(_kind(module) == "Pooling" for module in hub.sentence_modules(folder))


def read_steps(folder: Path | None) -> list[Step]:
    """The steps of modules.json. A model without one gets a mean of unit length."""
    if folder is None or not is_embedder(folder):
        return [POOLINGS["mean"], normalize]
    steps: list[Step] = []
    for module in hub.sentence_modules(folder):
        kind, place = _kind(module), folder / str(module.get("path"))
        if kind == "Pooling":
            steps.append(_pooling(hub.read_json(place / hub.CONFIG)))
        elif kind == "Dense":
            steps += _dense(place)
        elif kind == "Normalize":
            steps.append(normalize)
        elif kind not in ("Transformer", "Dropout"):
            raise CompressError(f"compress can't run a {kind} module: use sentence-transformers")
    return steps


def sole_pooling(folder: Path) -> str | None:
    """An embedder's one mode of pooling, or None if it does more than that and normalize."""
    modules = {_kind(module): module for module in hub.sentence_modules(folder)}
    modes = _modes(hub.read_json(folder / str(modules["Pooling"].get("path")) / hub.CONFIG))
    is_plain = modules.keys() <= {"Transformer", "Pooling", "Normalize", "Dropout"}
    return modes[0] if is_plain and len(modes) == 1 else None


def normalize(vector: torch.Tensor) -> torch.Tensor:
    return functional.normalize(vector, dim=-1)


def _kind(module: dict[str, Any]) -> str:
    return str(module.get("type")).rpartition(".")[2]


def _pooling(config: dict[str, Any]) -> Step:
    modes = _modes(config)
    return lambda states: torch.cat([POOLINGS[mode](states) for mode in modes])


def _modes(config: dict[str, Any]) -> list[str]:
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
    stated = config.get("pooling_mode") or [
        _FLAGS.get(f, f) for f in flags if f != "include_prompt"
    ]
    modes = [stated] if isinstance(stated, str) else stated
    if not modes or not POOLINGS.keys() >= set(modes):
        raise CompressError(f"compress can't pool by {modes}: use sentence-transformers")
    if "pooling_mode" not in config:
        modes.sort(key=list(POOLINGS).index)
    return modes


def _dense(folder: Path) -> list[Step]:
    config = hub.read_json(folder / hub.CONFIG)
    activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in ACTIVATIONS:
        raise CompressError(f"compress can't run {activation}: use sentence-transformers")
    shards = Shards.open(hub.shard_paths(folder))
    tensors = {name: tensor.float() for name, tensor in shards.read(shards.specs).items()}
    weight, bias = tensors["linear.weight"], tensors.get("linear.bias")
    return [partial(functional.linear, weight=weight, bias=bias), getattr(torch.nn, activation)()]
