"""Finding a model's blocks, projections, embedding and head, whatever its family."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from compress.models.modules.convolution import is_convolution
from compress.models.modules.experts import SplitExperts, is_fused_experts
from compress.models.modules.matrices import from_matrix, to_matrix
from compress.models.source.kinds import continues_text
from compress.models.trace.block_call import FAILURES

# Narrower outputs are gates and mixing weights: tiny, and sensitive.
FEWEST_ROWS = 8
TOWERS = "vision|visual|image|audio"  # In the names of what text never reaches.
# A classifier is packed, as a head is, if it has as many classes and as large a part of the model.
MANY_CLASSES, LARGE_CLASSIFIER = 100, 0.02


def is_projection(module: nn.Module) -> bool:
    if type(module).forward in (nn.Linear.forward, Conv1D.forward) or is_convolution(module):
        return True
    kind: Any = type(module)
    return isinstance(module, nn.Linear) and _only_multiplies(kind)


@cache
def _only_multiplies(kind: Any) -> bool:
    """A subclass with its own forward may do anything, such as routing."""
    if kind.__init__ is not nn.Linear.__init__:
        return False
    with torch.random.fork_rng(), torch.device("cpu"), torch.no_grad():
        probe, x = kind(3, 4, dtype=torch.float32), 1e3 * torch.randn(1, 2, 3, dtype=torch.float32)
        probe.weight.normal_()  # While a model loads, initialisation is switched off.
        probe.bias.normal_()
        try:
            return bool(probe(x).allclose(nn.Linear.forward(probe, x), atol=1e-2))
        except FAILURES:
            return False


def matrix_of(module: nn.Module) -> torch.Tensor:
    """A projection's weight as [outputs, inputs]."""
    return to_matrix(module, module.get_parameter("weight"))


def set_matrix(module: nn.Module, matrix: torch.Tensor) -> None:
    """Replaces the weight, because the old one may share memory with the user's model."""
    module.weight = nn.Parameter(from_matrix(module, matrix), requires_grad=False)


def projections(block: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The projections worth compressing. Routers are left out: a flipped choice costs too much."""
    experts = [m for m in block.children() if isinstance(m, SplitExperts) or is_fused_experts(m)]
    router_rows = {getattr(module, "num_experts", None) for module in experts}
    for name, child in block.named_children():
        if is_projection(child):
            rows = matrix_of(child).shape[0]
            if rows >= FEWEST_ROWS and rows not in router_rows:
                yield prefix + name, child
        elif not (experts and name in ("gate", "router")):
            yield from projections(child, f"{prefix}{name}.")


@dataclass(frozen=True)
class Structure:
    """Module names. The embedding and head are None where they are not of a kind that we pack."""

    blocks: list[str]
    embedding: str | None
    embedding_gain: float
    head: str | None
    tied: bool
    twins: tuple[str, ...] = ()  # Further embeddings with the same table, as in T5.


def find_structure(model: PreTrainedModel) -> Structure:
    names = {module: name for name, module in model.named_modules()}
    embedding, head = _input_embedding(model), model.get_output_embeddings() or _classifier(model)
    table = getattr(embedding, "weight", None)
    tied = table is not None and getattr(head, "weight", None) is table
    users = [module for module in names if any(p is table for p in module._parameters.values())]
    # The first is the one that the others are tied to, under whose name the table is stored.
    copies = model.all_tied_weights_keys
    lookups = sorted(
        (m for m in users if m is not head), key=lambda m: f"{names[m]}.weight" in copies
    )
    gains = {_gain_of(module) for module in lookups}
    gain = gains.pop() if len(gains) == 1 else None
    packable_head = head is not None and is_projection(head)
    packed = [names[module] for module in lookups] if gain and (packable_head or not tied) else []
    return Structure(
        blocks=[names[block] for block in _blocks(model)],
        embedding=next(iter(packed), None),
        embedding_gain=gain or 1.0,
        head=names[head] if packable_head and (gain or not tied) else None,
        tied=tied,
        twins=tuple(packed[1:]),
    )


def _classifier(model: PreTrainedModel) -> nn.Module | None:
    """An image classifier's last layer, if that is large."""
    if not type(model).__name__.endswith("ForImageClassification"):
        return None
    last = next((m for m in reversed(list(model.modules())) if type(m) is nn.Linear), None)
    if last is None or not MANY_CLASSES <= last.out_features == model.config.num_labels:
        return None
    total = sum(parameter.numel() for parameter in model.parameters())
    return last if last.weight.numel() > LARGE_CLASSIFIER * total else None


def _input_embedding(model: PreTrainedModel) -> nn.Module | None:
    try:
        embedding: nn.Module = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return embedding


def _stacks(module: nn.Module, kinds: Any) -> Iterator[Any]:
    """The outermost lists of modules that have projections."""
    if isinstance(module, kinds) and any(any(projections(child)) for child in module.children()):
        yield module
    else:
        for child in module.children():
            yield from _stacks(child, kinds)


def _blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The blocks of every stack or, in a language model, those of the decoder's largest."""
    if not continues_text(model):
        lists = list(_stacks(model, (nn.ModuleList, nn.Sequential))) or [_parts(model.base_model)]
        return list(dict.fromkeys(b for blocks in lists for each in blocks for b in _inner(each)))
    lists = list(_stacks(model.get_decoder(), nn.ModuleList)) or list(_stacks(model, nn.ModuleList))
    towers = {module for name, module in model.named_modules() if re.search(TOWERS, name)}
    lists = [stack for stack in lists if stack not in towers] or lists
    largest = max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=())
    return list(dict.fromkeys(largest))


def _parts(module: nn.Module) -> list[nn.Module]:
    """What serves as the blocks of a network that has no list of them, such as VGG."""
    return [child for child in module.children() if any(projections(child))]


def _inner(block: nn.Module) -> list[nn.Module]:
    """A stage of a ResNet holds only a list of smaller blocks, which are quicker to calibrate."""
    children = list(block.children())
    if len(children) == 1 and next(_stacks(block, nn.Sequential), None) is children[0]:
        return list(children[0].children())
    return [block]


def _gain_of(embedding: nn.Module | None) -> float | None:
    """The factor by which an embedding scales its rows, if that is all that it does."""
    if not isinstance(embedding, nn.Embedding) or len(embedding.state_dict()) != 1:
        return None
    rows = torch.linspace(1, 2, 3 * embedding.embedding_dim).view(3, -1)
    probe = copy.copy(embedding)
    probe._parameters, probe.padding_idx = {"weight": nn.Parameter(rows.clone())}, None
    found = probe(torch.arange(3)[None])[0].detach()
    gain = float(found.flatten()[0])
    return gain if found.shape == rows.shape and found.allclose(gain * rows) else None
