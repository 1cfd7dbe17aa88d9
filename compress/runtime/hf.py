"""Puts the engine behind transformers' `generate`. The model's `forward` stays as it was written.

Greedy decoding and sampling run on our scheduler, since on a small model transformers' own loop
costs about as much as a native step. Its other loops, such as beam search, call the native step
through a stand-in for `forward`.
"""

import copy
import inspect
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput, GenerationMode

from compress.arch import is_listed
from compress.arch.rope import steady_length
from compress.errors import CompressError
from compress.kernels.cpu.extension import HUGE_PAGE, on_huge_pages
from compress.kv import CacheFactory, QuantizedKVCache
from compress.models.source.config import longest_prompt
from compress.models.source.kinds import continues_text
from compress.runtime.drafters import DraftModel
from compress.runtime.dynamic_cache import write_cache
from compress.runtime.engine import Engine
from compress.runtime.forward import NativeForward, real_columns, text_positions
from compress.runtime.sampling import choose
from compress.runtime.scheduler import Request, Scheduler
from compress.runtime.speculative import Speculation

# Gives the factory of the cache that `generate` uses when it is given none.
DefaultCache = Callable[[PreTrainedModel], CacheFactory]

_LOOKUP = "prompt_lookup_num_tokens"
# transformers doesn't hand these on to a custom loop.
_NOT_FOR_OUR_LOOP = ("assistant_model", "custom_generate", "synced_gpus", "tokenizer")


def accelerate_generate(model: PreTrainedModel, default_cache: DefaultCache | None = None) -> None:
    """Gives a causal language model a `generate` that runs on the engine."""
    if continues_text(model) and "generate" not in vars(model):
        if is_listed(model.config):
            for matrix in model.parameters():
                if matrix.is_cpu and matrix.ndim >= 2 and matrix.nbytes >= HUGE_PAGE // 8:
                    matrix.data = on_huge_pages(matrix.data)
        model.generate = Generate(model, default_cache)
        model.generate.engine.native()


def engine_of(model: PreTrainedModel) -> Engine:
    """The engine behind the model's `generate`, or else a new one."""
    return model.generate.engine if isinstance(model.generate, Generate) else Engine(model)


def why_not_native(model: PreTrainedModel) -> str | None:
    """The reason why `generate` runs eagerly, if it does."""
    if not continues_text(model):
        return "it is not a causal language model"
    native = engine_of(model).native()
    return native if isinstance(native, str) else None


class Generate:
    def __init__(self, model: PreTrainedModel, default_cache: DefaultCache | None = None) -> None:
        self.engine, self.default_cache = Engine(model), default_cache
        self._model = model
        update_wrapper(self, type(model).generate.__get__(model))
        self._signature = inspect.signature(type(model).generate)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Generate, (self._model, self.default_cache)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        bound = self._signature.bind(model, *args, **kwargs)
        given = bound.arguments | bound.arguments.get("kwargs", {})
        _check_prompt(model, given)
        if self.default_cache is not None and _leaves_the_cache_open(model, given):
            kwargs |= {"cache": self.default_cache(model).new_cache(), "cache_implementation": None}
        backend = self.engine.native()
        if isinstance(backend, str):
            self.engine.warn(backend)
            return type(model).generate(model, *args, **kwargs)
        # A shallow copy, so that other threads and later calls never see the changed `forward`.
        stand_in = copy.copy(model)
        vars(stand_in).pop("generate", None)
        stand_in.forward = forward = NativeForward(backend, self.engine)
        if draft := _native_draft(model, kwargs.get("assistant_model")):
            given["assistant_model"] = None
        looks_up = given["kwargs"].pop(_LOOKUP, None) if _LOOKUP in kwargs else None
        if _takes_one_token_at_a_time(model, given):
            kwargs = {k: v for k, v in kwargs.items() if k not in ("assistant_model", _LOOKUP)}
            speculation = Speculation(backend, draft) if draft or looks_up else None
            kwargs["custom_generate"] = _Loop(forward, given.get("streamer"), speculation)
        return type(model).generate(stand_in, *args, **kwargs)


class _Loop:
    """What `generate` takes as `custom_generate`."""

    def __init__(
        self, forward: NativeForward, streamer: BaseStreamer | None, speculation: Speculation | None
    ) -> None:
        self._forward, self._streamer, self._speculation = forward, streamer, speculation

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Any:
        config, streamer = generation_config, self._streamer
        choosing = input_ids, logits_processor, stopping_criteria, config
        if not self._can_schedule(model, config, model_kwargs):
            return model._sample(*choosing, streamer=streamer, **model_kwargs)
        is_first = not config.is_assistant
        prefilled = model._prefill(input_ids, config, model_kwargs, is_first_iteration=is_first)
        sampler = _BatchSampler(*choosing, streamer)
        first_tokens = sampler(prefilled.logits[:, -1].float())
        if not sampler.finished:
            self._decode(sampler, input_ids, first_tokens, model_kwargs)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return sampler.ids
        cache = model_kwargs["cache"]
        return GenerateDecoderOnlyOutput(sampler.ids, sampler.scores, sampler.logits, cache=cache)

    def _decode(
        self,
        sampler: "_BatchSampler",
        prompts: torch.Tensor,
        first_tokens: list[int],
        arguments: dict[str, Any],
    ) -> None:
        backend, cache, real = self._forward.backend, arguments["cache"], real_columns(arguments)
        given = text_positions(arguments["position_ids"]).expand(len(prompts), -1)
        positions = (given[:, -1] + 1).tolist()
        sequences = self._forward.sequences_in(cache, real, positions)
        # Guessing needs the whole text. Otherwise only the number of tokens so far matters.
        is_whole = prompts.shape == (1, sequences[0].length)
        for sequence, token in zip(sequences, first_tokens, strict=True):
            sequence.tokens = [*(prompts[0].tolist() if is_whole else [0] * sequence.length), token]
        speculation = self._speculation if is_whole else None
        proposer = speculation.proposer(sequences[0]) if speculation else None
        is_dense = not isinstance(cache, QuantizedKVCache)
        if is_dense:
            cache.layers = []  # Or they would keep a second copy until the end.
        try:
            Scheduler(backend).run(Request(sequences, sampler, proposer))
        finally:
            if is_dense:
                write_cache(cache, sequences, real)

    def _can_schedule(
        self, model: PreTrainedModel, config: GenerationConfig, arguments: dict[str, Any]
    ) -> bool:
        return (
            not self._forward.obstacle(arguments)
            and arguments.get("cache") is not None
            and not (config.output_attentions or config.output_hidden_states)
            and "prepare_inputs_for_generation" not in vars(model)
            and config.max_length <= steady_length(model.config)
        )


class _BatchSampler:
    """Chooses as transformers' own loop does. The two usual criteria are tested without tensors."""

    def __init__(
        self,
        ids: torch.Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
        streamer: BaseStreamer | None,
    ) -> None:
        self.ids, self.finished = ids, False
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._processors, self._do_sample, self._streamer = processors, config.do_sample, streamer
        self._ended: set[int] = set()
        self._end_tokens: set[int] = set()
        self._max_length = float("inf")
        self._other_criteria = StoppingCriteriaList()
        for criterion in criteria:
            if type(criterion) is MaxLengthCriteria:
                self._max_length = min(self._max_length, criterion.max_length)
            elif type(criterion) is EosTokenCriteria:
                self._end_tokens.update(criterion.eos_token_id.flatten().tolist())
            else:
                self._other_criteria.append(criterion)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._pad = int(config._pad_token_tensor) if pads else None

    def __call__(self, logits: torch.Tensor) -> list[int]:
        logits = logits.to(self.ids.device)
        scores = self._processors(self.ids, logits) if self._processors else logits
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        tokens = choose(scores, self._do_sample)
        if self._pad is not None:
            for row in self._ended:
                tokens[row] = self._pad
        column = torch.tensor(tokens, device="cpu")
        self.ids = torch.cat([self.ids, column[:, None].to(self.ids.device)], dim=1)
        self._ended.update(row for row, token in enumerate(tokens) if token in self._end_tokens)
        if self._other_criteria:
            self._ended.update(self._other_criteria(self.ids, self.scores).nonzero()[:, 0].tolist())
        self.finished = self.ids.shape[1] >= self._max_length or len(self._ended) == len(tokens)
        if self._streamer is not None:
            self._streamer.put(column)
        return tokens


def _leaves_the_cache_open(model: PreTrainedModel, given: dict[str, Any]) -> bool:
    config = given.get("generation_config") or model.generation_config
    named = (given.get(name) for name in ("cache", "past_key_values", "cache_implementation"))
    uses_one = given.get("use_cache", config.use_cache) is not False
    return uses_one and all(choice is None for choice in named)


def _native_draft(model: PreTrainedModel, assistant: Any) -> DraftModel | None:
    """Any other assistant goes through transformers' own loop."""
    if assistant is None:
        return None
    if len({each.config.get_text_config().vocab_size for each in (model, assistant)}) > 1:
        return None
    native = assistant.generate.engine.native() if isinstance(assistant.generate, Generate) else ""
    return None if isinstance(native, str) else DraftModel(native)


def _takes_one_token_at_a_time(model: PreTrainedModel, given: dict[str, Any]) -> bool:
    if any(given.get(name) for name in _NOT_FOR_OUR_LOOP):
        return False
    options = {k: v for k, v in given.get("kwargs", {}).items() if k != "trust_remote_code"}
    config, _ = model._prepare_generation_config(given.get("generation_config"), **options)
    return config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)


def _check_prompt(model: PreTrainedModel, given: dict[str, Any]) -> None:
    ids = given["inputs"] if given.get("inputs") is not None else given.get("input_ids")
    if not isinstance(ids, torch.Tensor) or model.main_input_name != "input_ids":
        return
    if ids.ndim != 2 or ids.is_floating_point():
        raise CompressError("the prompt must be token ids of shape [sequences, tokens]")
    longest = longest_prompt(model.config)
    if longest and ids.shape[1] > longest:
        raise CompressError(
            f"the prompt has {ids.shape[1]} tokens, and the model's context {longest}: shorten it"
        )
