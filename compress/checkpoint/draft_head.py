"""Loads the multi-token-prediction head that a model's class ignores."""

import copy
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from compress.errors import CompressError
from compress.formats import Dense, Tensors
from compress.kernels import prepare
from compress.models.source import hub
from compress.models.source.shards import Shards
from compress.runtime.drafters import DraftHead
from compress.runtime.engine import Engine

# Where each layout has the parts of its first head, by the names that they get here. DeepSeek's
# and GLM's follow the last layer.
QWEN = {
    "mtp.pre_fc_norm_embedding.": "embedding_norm.",
    "mtp.pre_fc_norm_hidden.": "hidden_norm.",
    "mtp.fc.": "projection.",
    "mtp.norm.": "model.norm.",
    "mtp.layers.0.": "model.layers.0.",
}
DEEPSEEK = {
    "model.layers.{}.enorm.": "embedding_norm.",
    "model.layers.{}.hnorm.": "hidden_norm.",
    "model.layers.{}.eh_proj.": "projection.",
    "model.layers.{}.shared_head.norm.": "model.norm.",
    "model.layers.{}.": "model.layers.0.",
}
SHARED = ("embed_tokens.weight", "shared_head.head.weight")  # Copies of the model's own.
OWN_PARTS = ("embedding_norm.weight", "hidden_norm.weight", "projection.weight")


def load_draft_head(location: hub.Location, model: PreTrainedModel) -> DraftHead:
    """The head of the model that was loaded from `location`, on that model's device."""
    tensors = _read(location, model)
    if not all(name in tensors for name in OWN_PARTS):
        raise CompressError(
            f"{location} has no multi-token-prediction head: give --draft a small model, or lookup"
        )
    *norm_weights, projection = (tensors.pop(name).to(model.device) for name in OWN_PARTS)
    block = _model_of_one_block(model, tensors)
    backend = Engine(block).native()
    if isinstance(backend, str):
        raise CompressError(f"the draft head can't run, because {backend}: leave --draft out")
    norms = [copy.deepcopy(block.model.norm) for _ in norm_weights]
    for norm, weight in zip(norms, norm_weights, strict=True):
        norm.weight.data = weight.float()
    kernel = prepare(Dense.holding(projection.to(model.dtype)), model.device)
    return DraftHead(backend, norms[0], norms[1], kernel)


def _read(location: hub.Location, model: PreTrainedModel) -> Tensors:
    shards = Shards.open(hub.shard_paths((location.base or location).folder))
    depth = model.config.get_text_config().num_hidden_layers
    places = QWEN | {old.format(depth): new for old, new in DEEPSEEK.items()}
    names = {}
    for name in shards.specs:
        old = next((old for old in places if name.startswith(old)), None)
        if old is not None and not name.endswith(SHARED):
            names[name] = places[old] + name.removeprefix(old)
    return {names[name]: tensor for name, tensor in shards.read(names).items()}


def _model_of_one_block(model: PreTrainedModel, tensors: Tensors) -> Any:
    """The head's block attends and is like the model's last. It borrows the embedding and head."""
    config = copy.deepcopy(model.config.get_text_config())
    vars(config).pop("quantization_config", None)
    config.num_hidden_layers, config.vocab_size, config.pad_token_id = 1, 1, None
    for name, value in (("layer_types", ["full_attention"]), ("mlp_layer_types", ["sparse"])):
        if getattr(config, name, None):
            setattr(config, name, value)
    config.first_k_dense_replace, config.tie_word_embeddings = 0, False
    borrowed = ("model.embed_tokens.weight", "lm_head.weight")
    tensors = tensors | {name: torch.zeros(1, config.hidden_size) for name in borrowed}
    block, info = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype=model.dtype, output_loading_info=True
    )
    if missing := info["missing_keys"]:
        raise CompressError(f"the draft head lacks {min(missing)}: leave --draft out")
    block.to(model.device)
    block.model.embed_tokens, block.lm_head = model.get_input_embeddings(), model.lm_head
    return block
