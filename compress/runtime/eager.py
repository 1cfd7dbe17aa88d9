"""The backend for any model: it runs the modules, on a cache of transformers' own kind."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, PreTrainedModel

from compress.kv.base import LayerState
from compress.runtime.batch import Backend, Batch, Sequence

_PER_TOKEN = ("attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids")


class Prepared(NamedTuple):
    """What transformers' `generate` sets up before its loop."""

    processors: LogitsProcessorList
    config: GenerationConfig
    arguments: dict[str, Any]


def prepare(model: PreTrainedModel, ids: torch.Tensor, **options: Any) -> Prepared:
    """Calls `generate` with these options, and stops where its loop would begin."""

    def stop(
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Prepared:
        return Prepared(logits_processor, generation_config, model_kwargs)

    options = {"num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 1} | options
    options |= {"cache_implementation": None, "use_cache": True, "max_length": None}
    options["stop_strings"] = None  # They would need the tokenizer, and only end a text.
    mask = torch.ones_like(ids)
    return type(model).generate(model, ids, attention_mask=mask, custom_generate=stop, **options)


@dataclass(eq=False)
class _Group:
    """Sequences that share a cache, since not every kind of cache can be split or joined."""

    ids: torch.Tensor | None = None  # [sequences, tokens read]
    arguments: dict[str, Any] = field(default_factory=dict)
    outputs: Any = None


class EagerState(LayerState):
    """Stands for all layers of a sequence at once."""

    def __init__(self, group: _Group, is_croppable: bool) -> None:
        super().__init__()
        self.group, self._is_croppable = group, is_croppable

    @property
    def undoable(self) -> float:
        return math.inf if self._is_croppable else 0

    def can_return_to(self, length: int) -> bool:
        return self._is_croppable or length in (0, self.length)

    def drop(self, tokens: int) -> None:
        self.length -= tokens
        group = self.group
        if not self.length or group.ids is None:
            group.ids, group.arguments, group.outputs = None, {}, None
            return
        group.ids = group.ids[:, : self.length]
        group.arguments["cache"].crop(-tokens)
        for name in _PER_TOKEN:
            if group.arguments.get(name) is not None:
                group.arguments[name] = group.arguments[name][..., : self.length]


class EagerBackend(Backend):
    reuses_prefixes = False

    def __init__(self, model: PreTrainedModel, is_croppable: bool = False, **media: Any) -> None:
        """A croppable cache keeps all tokens of sliding layers. It suits only attention.

        `media` are what a processor gives beside a prompt's ids, such as `pixel_values`.
        """
        super().__init__(model)
        self.can_rewind, self._media = is_croppable, media

    def new_sequences(self, prompts: list[list[int]]) -> list[Sequence]:
        """The prompts must be equally long."""
        group = _Group()
        return [Sequence(list(ids), [EagerState(group, self.can_rewind)]) for ids in prompts]

    @torch.no_grad()
    def step(self, batch: Batch) -> torch.Tensor:
        groups: dict[_Group, Batch] = defaultdict(list)
        for entry in batch:
            groups[entry.sequence.layers[0].group].append(entry)
        logits: dict[Sequence, torch.Tensor] = {}
        for group, entries in groups.items():
            new = torch.tensor([entry.tokens for entry in entries], device=self.model.device)
            rows = self._forward(group, new, entries[0].logits)
            for entry, wanted in zip(entries, rows, strict=True):
                entry.sequence.advance(len(entry.tokens))
                logits[entry.sequence] = wanted
        return torch.cat([logits[entry.sequence] for entry in batch]).float()

    def _forward(self, group: _Group, new: torch.Tensor, wanted: int) -> torch.Tensor:
        """Calls the model as transformers' own loop would, since families differ in that."""
        model, count = self.model, new.shape[1]
        if group.ids is None:
            group.ids, group.arguments = new, prepare(model, new, **self._media).arguments
            if self.can_rewind:
                group.arguments["cache"] = DynamicCache()
            place: dict[str, Any] = {"is_first_iteration": True}
        else:
            group.ids = torch.cat([group.ids, new], dim=1)
            group.arguments = model._update_model_kwargs_for_generation(
                group.outputs, group.arguments, num_new_tokens=count
            )
            place = {"next_sequence_length": count}
        if "logits_to_keep" in group.arguments:
            group.arguments["logits_to_keep"] = wanted
        inputs = model.prepare_inputs_for_generation(group.ids, **place, **group.arguments)
        group.outputs = model(**inputs, return_dict=True)
        logits: torch.Tensor = group.outputs.logits
        return logits[:, -wanted:]
