"""A source after its shapes are pruned, and what becomes of the tensors that nothing here reads."""

import re
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from compress.display import log
from compress.formats import Tensors
from compress.models.modules.nesting import NESTING
from compress.models.modules.resize import SHAPES
from compress.models.source.model import Source
from compress.models.source.skeleton import stored_names
from compress.models.source.weights import AbsentWeights

# A draft (multi-token prediction) head has a name of its own, or is stored as further layers.
NAMED_DRAFT = re.compile(r"(^|\.)(mtp|nextn)[._]")
LAYER = re.compile(r"(?<=layers\.)\d+(?=\.)")
DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def pruned_source(
    source: Source, config: PreTrainedConfig, skeleton: PreTrainedModel, changes: dict[str, Any]
) -> Source:
    """The source as it will be once it is pruned, for now without weights.

    Args:
        source: The original.
        config: The pruned model's config.
        skeleton: A skeleton of that config.
        changes: The entries in which it differs from the original's.
    """
    weights = AbsentWeights(stored_names(skeleton), source.dtype)
    pruned = replace(
        source,
        config=config,
        model=skeleton,
        config_changes=source.config_changes | changes,
        weights=weights,
        fetch=None,
    )
    names = _new_names(source, pruned)
    weights.unused = {new: source.weights.unused[old] for old, new in names.items()}
    if len(names) < len(source.weights.unused):
        for key in DRAFT_COUNTS:
            if getattr(config, key, 0):
                setattr(config, key, 0)
                pruned.config_changes[key] = 0
    return pruned


def carried_tensors(source: Source, pruned: Source) -> Tensors:
    """The original's unused tensors, under the names that they have in the pruned model."""
    names = _new_names(source, pruned)
    if len(names) < len(source.weights.unused):
        log.warning("The draft head is left out, as it has the shapes of the unpruned model.")
    return {names[name]: tensor for name, tensor in source.weights.read(names).items()}


def _new_names(source: Source, pruned: Source) -> dict[str, str]:
    """Engines look for a draft head right after the last layer, and build it from the config."""
    before, after = (
        getattr(each.config.get_text_config(), "num_hidden_layers", 0) for each in (source, pruned)
    )
    is_reshaped = any(
        key not in (SHAPES, NESTING, *DRAFT_COUNTS)
        and "layer" not in key
        and value != getattr(source.config, key, None)
        for key, value in pruned.config_changes.items()
    )
    names = {}
    for name in source.weights.unused:
        is_named, layer = NAMED_DRAFT.search(name), LAYER.search(name)
        index = int(layer[0]) if layer and not is_named else -1
        if is_reshaped and (is_named or index >= before):
            continue
        moved = LAYER.sub(str(index - before + after), name, count=1)
        names[name] = moved if index >= before else name
    return names
