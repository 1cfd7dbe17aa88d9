"""A language model with its tokenizer: it turns orders for text into the scheduler's requests."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, NamedTuple, Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.arch.memory import kv_bytes
from compress.checkpoint.caches import check_spec, generate_with
from compress.checkpoint.draft_head import load_draft_head
from compress.checkpoint.loading import load_any, load_tokenizer, use_layercast
from compress.display import log, size
from compress.errors import CompressError
from compress.models.device import choose_device
from compress.models.source import hub
from compress.models.source.config import longest_prompt
from compress.models.source.kinds import continues_text, no_language_model
from compress.models.source.tokenizer import load_processor
from compress.runtime.batch import Backend
from compress.runtime.drafters import DraftHead, DraftModel
from compress.runtime.hf import accelerate_generate, engine_of
from compress.runtime.sampling import TokenDrawer
from compress.runtime.scheduler import Request, Scheduler
from compress.runtime.speculative import Speculation
from compress.runtime.with_media import backend_with_media
from compress.serve.detokenize import Detokenizer
from compress.serve.parsing import Delta
from compress.serve.prompts import Prompter
from compress.serve.reply import Listener, Order, Reply, ReplySampler
from compress.serve.tokens import check_ids

CONTEXT_IF_UNSTATED = 1 << 17
LEAST_CAPACITY = 64  # Tokens.
SPARE_ROOM = 9 / 8  # A cache's buffers are this much larger than its tokens.
MOST_LOGIT_BYTES = 2_000_000_000  # For scoring a prompt that has to be read whole.
LOOKUP, HEAD = "lookup", "mtp"


class Drafting(NamedTuple):
    """What `--draft` and `--draft-device` say."""

    name: str  # LOOKUP, HEAD, or a small model.
    device: str | None = None

    @staticmethod
    def of(name: str | None, device: str | None) -> "Drafting | None":
        if name is not None and name.lower() in (LOOKUP, HEAD):
            name = name.lower()
        if device is not None and name in (None, LOOKUP, HEAD):
            raise CompressError("--draft-device places a small model: name one with --draft")
        return None if name is None else Drafting(name, device)


class Assistant:
    """A causal language model that writes replies.

    Attributes:
        prompter: Makes its prompts.
        capacity: The most tokens that its KV caches may hold together.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        speculates: bool = False,
        draft: DraftModel | DraftHead | None = None,
        load_processor: Callable[[], Any] | None = None,
    ) -> None:
        """One that `speculates` looks its guesses up in the text, and asks any `draft` too."""
        if not continues_text(model):
            raise no_language_model(type(model).__name__)
        self.model, self.capacity = model, inf
        context = longest_prompt(model.config) or CONTEXT_IF_UNSTATED
        self.prompter = Prompter(model, tokenizer, context, load_processor)
        default_cache = getattr(model.generate, "default_cache", None)
        self._cache = default_cache(model) if default_cache else None
        self.backend = engine_of(model).backend(self._cache, speculative=speculates)
        self._unquantized = self.backend if self._cache is None else engine_of(model).backend()
        self._speculation = Speculation(self.backend, draft) if speculates else None
        if speculates and not (self.backend.can_rewind and (not draft or draft.backend.can_rewind)):
            log.warning("--draft is not used, since the modules can't take back a recurrent state.")
            self._speculation = None
        self._scheduler = self.scheduler(parallel=1)

    @classmethod
    def open(
        cls,
        model: str,
        draft: Drafting | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        kv: str | None = None,
        base: str | None = None,
        layercast: bool = False,
    ) -> Self:
        """Loads a model or an adapter. The arguments are the flags of `compress generate`."""
        check_spec(kv)
        location = hub.locate(model, base=base, code=trust_remote_code)
        tokenizer = load_tokenizer(location, trust_remote_code)
        loaded = load_any(location, None, choose_device(device), trust_remote_code)
        if layercast:
            use_layercast(loaded)
        return cls.of(location, loaded, tokenizer, draft, kv, trust_remote_code)

    @classmethod
    def of(
        cls,
        location: hub.Location,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        draft: Drafting | None,
        kv: str | None,
        trust_remote_code: bool,
    ) -> Self:
        """Gives a model that was loaded from `location` its draft model, cache and processor."""
        accelerate_generate(model)
        if kv is not None:
            generate_with(model, kv)
        small: DraftModel | DraftHead | None = None
        if draft and draft.name == HEAD:
            small = load_draft_head(location, model)
        elif draft and draft.name != LOOKUP:
            small = _draft_model(draft, model, tokenizer, trust_remote_code)
        processor = None
        if hasattr(model.config, "vision_config"):
            folders = [place.folder for place in (location.base, location) if place]
            processor = partial(load_processor, folders, trust_remote_code)
        return cls(model, tokenizer, draft is not None, small, processor)

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its reply."""
        return self.prompter.context

    def limit_memory(self, nbytes: int) -> None:
        """Holds the KV caches of later schedulers to this size, and the context to what fits."""
        per_token = SPARE_ROOM * self._bytes_per_token()
        self.capacity = nbytes // per_token if per_token else inf
        if self.capacity < LEAST_CAPACITY:
            least = size(LEAST_CAPACITY * per_token)
            raise CompressError(f"{size(nbytes)} holds no useful cache: give --kv-memory {least}")
        if self.capacity < self.prompter.context:
            self.prompter.context = int(self.capacity)
            log.info("A KV cache of %s limits the context to %d.", size(nbytes), self.capacity)

    def scheduler(self, parallel: int) -> Scheduler:
        return Scheduler(self.backend, parallel, reuse_prefixes=True, capacity=self.capacity)

    def check(self, order: Order) -> None:
        """Refuses an order that can't be met, before it joins a batch."""
        vocabulary = self.prompter.vocabulary_size
        check_ids(list(order.sampling.logit_bias), vocabulary)
        if order.top_logprobs is not None:
            self.prompter.vocabulary.bytes_of(0)  # Its first use is slow, and may be refused.
        most = MOST_LOGIT_BYTES // (4 * vocabulary)
        is_read_whole = self._unquantized.prompt_tokens is None
        if order.scores_prompt and is_read_whole and len(order.prompt.ids) > most:
            raise CompressError(f"this model echoes logprobs of up to {most} tokens: send fewer")

    def request(self, order: Order, listener: Listener) -> Request:
        """A request for the scheduler, which tells `listener` of its reply."""
        prompt, sampling = order.prompt, order.sampling
        limit = self.context - len(prompt.ids)
        if sampling.max_tokens is not None:
            limit = min(limit, sampling.max_tokens)
        usual_stops = self.model.generation_config.stop_strings or []
        stops = [*sampling.stop, *([usual_stops] if isinstance(usual_stops, str) else usual_stops)]
        continued = () if prompt.is_chat else prompt.ids
        detokenizer = Detokenizer(self.prompter.tokenizer, continued, stops, prompt.hidden_tokens)
        grammar = prompt.grammar.copy() if prompt.grammar else None
        draw = TokenDrawer(self.model, prompt.ids, sampling, limit, grammar)
        sampler = ReplySampler(order, limit, draw, grammar, detokenizer, listener)
        backend = self._backend_for(order)
        is_usual = backend is self.backend
        speculation = self._speculation if is_usual else None
        (sequence,) = backend.new_sequences([prompt.ids])
        request = Request(
            [sequence],
            sampler,
            proposer=speculation.proposer(sequence) if speculation else None,
            backend=None if is_usual else backend,
            scorer=sampler.score_prompt if order.scores_prompt else None,
            is_repeatable=sampling.seed is not None,
        )
        sampler.prefix = request.prefix
        return request

    def reply(self, order: Order, on_text: Callable[[str], object]) -> Reply:
        """Answers on this thread, and calls `on_text` with each piece of text."""
        replies = []

        def listen(event: Delta | Reply | Exception) -> None:
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Reply):
                replies.append(event)
            elif event.text:
                on_text(event.text)

        self._scheduler.run(self.request(order, listen))
        return replies[0]

    def _backend_for(self, order: Order) -> Backend:
        if order.prompt.media:
            return backend_with_media(engine_of(self.model), self._unquantized, order.prompt.media)
        # An eviction policy may give no logits for the tokens that it drops.
        return self._unquantized if order.scores_prompt else self.backend

    def _bytes_per_token(self) -> float:
        nbytes: float = kv_bytes(self.model, 1, self.model.dtype.itemsize)
        if self._cache is not None:
            nbytes = self._cache.bytes_per_token()
        if self._speculation and (draft := self._speculation.draft):
            nbytes += kv_bytes(draft.backend.model, 1, draft.backend.model.dtype.itemsize)
        return nbytes


def _draft_model(
    draft: Drafting, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, trusted: bool
) -> DraftModel:
    place = hub.locate(draft.name, code=trusted)
    if load_tokenizer(place, trusted).get_vocab() != tokenizer.get_vocab():
        raise CompressError(f"{draft.name} has another tokenizer: draft with the same family")
    device = model.device if draft.device is None else choose_device(draft.device)
    small = load_any(place, None, device, trusted)
    if not continues_text(small):
        raise no_language_model(type(small).__name__)
    accelerate_generate(small)
    return DraftModel(engine_of(small).backend(speculative=True))
