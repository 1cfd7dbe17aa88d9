"""The model to compress: a skeleton without weights, and a way to read them a few at a time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from compress.models.source import hub
from compress.models.source.config import read_generation_config
from compress.models.source.kinds import ModelClass
from compress.models.source.skeleton import build_skeleton, stored_names
from compress.models.source.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Source:
    """A model that a run reads from, and never changes.

    Attributes:
        config: The config of the dense model.
        model: A skeleton of that config, which everyone shares and so nobody may change.
        model_class: The skeleton's class, or None for the family's causal language model.
        weights: The tensors, under the skeleton's names.
        tokenizer: The tokenizer or processor, if there is one.
        location: The folder of the weights, or None for a model in memory.
        adapter: The folder of a PEFT adapter that `weights` merges in.
        trust_remote_code: Whether the model's own code may run.
        tokenizer_given: Whether the tokenizer came from the caller, and not from a folder.
        generation_config: That of a model in memory.
        config_changes: The entries in which `config` differs from the folder's config.json.
        quant_method: How the folder's weights are quantized, if they are.
        fetch: Opens the source again with its weights, if they are still on the Hub.
    """

    config: PreTrainedConfig
    model: PreTrainedModel
    model_class: ModelClass
    weights: Weights
    tokenizer: PreTrainedTokenizerBase | None
    location: hub.Location | None
    adapter: hub.Location | None = None
    trust_remote_code: bool = False
    tokenizer_given: bool = True
    generation_config: GenerationConfig | None = None
    config_changes: dict[str, Any] = field(default_factory=dict)
    quant_method: str | None = None
    fetch: Callable[[], "Source"] | None = None

    def skeleton(self) -> PreTrainedModel:
        """Builds a skeleton that the caller may change. To look at one, use `model`."""
        return build_skeleton(self.config, self.trust_remote_code, self.model_class)

    def with_weights(self) -> "Source":
        """Downloads the weights if need be. Raises a `CompressError` if there are none."""
        if self.fetch is not None:
            return self.fetch()
        self.weights.read([])
        return self

    def whole(self, device: torch.device, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The model with all of its weights."""
        model = build_skeleton(self.config, self.trust_remote_code, self.model_class, dtype)
        expected = model.state_dict()
        tensors = {
            name: self.weights.read([name])[name].to(device, expected[name].dtype)
            for name in stored_names(model)
        }
        model.load_state_dict(tensors, strict=False, assign=True)
        model.tie_weights()
        if generation := self.generation_config or read_generation_config(self.folders):
            model.generation_config = generation
        return model.to(device)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the config states, or else that of most of the floating-point tensors."""
        floats = Counter(dtype for dtype in self.weights.dtypes.values() if dtype.is_floating_point)
        return self.config.dtype or max(floats, key=floats.__getitem__)

    @property
    def folders(self) -> list[Path]:
        """Where the source's files are: with an adapter, its folder and then its base's."""
        return [place.folder for place in (self.adapter, self.location) if place]

    @property
    def is_as_stored(self) -> bool:
        """Whether `from_pretrained` would read the same model from the folder."""
        return not self.config_changes and self.weights.is_as_stored

    def nbytes(self) -> int:
        """The size of the weights as they are stored."""
        if self.location is not None and self.weights.present:
            return self.location.weight_bytes()
        tensors, dtypes = self.model.state_dict(), self.weights.dtypes
        names = stored_names(self.model)
        return sum(tensors[name].numel() * dtypes[name].itemsize for name in names)
