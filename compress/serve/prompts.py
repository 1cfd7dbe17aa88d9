"""Turns texts and conversations into prompts, with all that their replies must keep to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from compress.errors import CompressError, first_line
from compress.models.source.chat import DEFAULT, ChatSettings
from compress.serve.conversation import ChatTemplate, Conversation, Image
from compress.serve.images import decode_images
from compress.serve.parsing import ReplyParser
from compress.serve.tokens import TooLong, check_ids, refuse_hopeless

if TYPE_CHECKING:
    from compress.serve.grammar import Grammar, Vocabulary

TOOL_TEMPLATE = "tool_use"  # The name of the template for tools, where a model has several.
MOST_MEDIA_BYTES = 1_000_000_000  # Of the processed images of all requests that run or wait.


class Busy(CompressError):
    """The same request may succeed once others have ended."""


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue.

    Attributes:
        end_tokens: Those that end the reply.
        hidden_tokens: The special tokens that are left out of the reply's text.
        is_chat: Whether the reply is a new message, and not the rest of a text.
        media: The model's other inputs, such as `pixel_values`.
        make_parser: Makes what takes a reply apart, unless it is all answer.
        grammar: What a reply must fit, if anything.
    """

    ids: list[int]
    end_tokens: frozenset[int]
    hidden_tokens: frozenset[int]
    is_chat: bool = False
    media: dict[str, Any] = field(default_factory=dict)
    make_parser: Callable[[], ReplyParser] | None = None
    grammar: "Grammar | None" = None


class Prompter:
    """Several threads may use it at once."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        context: int,
        load_processor: Callable[[], Any] | None,
    ) -> None:
        """A prompt must be shorter than `context`. A model that takes images has a processor."""
        self.tokenizer, self.context = tokenizer, context
        self.vocabulary_size: int = model.config.get_text_config().vocab_size
        self._model, self._load_processor = model, load_processor
        self._media: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        settings = ChatSettings.of_model(model, tokenizer)
        self._templates = {
            name: ChatTemplate(source, tokenizer) for name, source in settings.templates.items()
        }
        added = tokenizer.added_tokens_decoder
        self._special = {token.content: id for id, token in added.items() if token.special}
        formats = [template.dialect.tools for template in self._templates.values()]
        ends = [self._special.get(format.end_token) for format in formats if format]
        self._end_tokens = [*settings.end_tokens, *(end for end in ends if end is not None)]

    @property
    def can_chat(self) -> bool:
        return DEFAULT in self._templates

    @property
    def takes_images(self) -> bool:
        return self._load_processor is not None

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from compress.serve.grammar import Vocabulary  # Only the server has llguidance.

        return Vocabulary(self.tokenizer, self.vocabulary_size, self._end_tokens)

    def text(self, text: str | list[int]) -> Prompt:
        """A prompt whose reply goes on from this text, or from these tokens."""
        return self._prompt(self._encode(text, True) if isinstance(text, str) else text)

    def chat(self, conversation: Conversation, is_parsed: bool = True) -> Prompt:
        """A prompt whose reply is the next message. Unparsed, its reasoning stays in its text."""
        name = TOOL_TEMPLATE if conversation.tools and TOOL_TEMPLATE in self._templates else DEFAULT
        if name not in self._templates:
            raise CompressError("the model has no chat template: give it a prompt to continue")
        if conversation.images and not self.takes_images:
            raise CompressError("the model takes no images: leave them out")
        dialect, text = self._templates[name].dialect, self._templates[name].render(conversation)
        ids = self._encode(text, add_special_tokens=False)
        details: dict[str, Any] = {"is_chat": True}
        if conversation.images:
            ids, media = self._with_images(text, conversation.images)
            details |= {"media": media}
        markup = ""
        if is_parsed and (template := dialect.response_template(bool(conversation.tools))):
            markup = str(template).replace("\\", "")
            details |= {"make_parser": partial(ReplyParser, template, dialect, conversation, text)}
        is_strict = any(tool.is_strict for tool in conversation.tools)
        if conversation.schema is not None or conversation.required or is_strict:
            details |= {"grammar": self.vocabulary.grammar(conversation, dialect, text)}
        return self._prompt(ids, markup, **details)

    def _prompt(self, ids: list[int], markup: str = "", **details: Any) -> Prompt:
        """The special tokens that occur in `markup` are kept in the reply, for its parser."""
        if not ids:
            raise CompressError("the prompt is empty: give some text")
        if len(ids) >= self.context:
            raise TooLong(len(ids), self.context)
        check_ids(ids, self.vocabulary_size)
        hidden = {id for token, id in self._special.items() if token not in markup}
        return Prompt(ids, frozenset(self._end_tokens), frozenset(hidden), **details)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        refuse_hopeless(self.tokenizer, text, self.context)
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(ids)

    @cached_property
    def _processor(self) -> Any:
        assert self._load_processor is not None
        return self._load_processor()

    def _with_images(self, text: str, images: list[Image]) -> tuple[list[int], dict[str, Any]]:
        """The ids, in which each image has as many tokens as it needs, and the other inputs."""
        if sum(tensor.nbytes for tensor in list(self._media.values())) > MOST_MEDIA_BYTES:
            raise Busy("the server holds too many images: try again soon")
        processor, decoded = self._processor, decode_images(images)
        try:
            inputs = processor(
                text=[text], images=[decoded], add_special_tokens=False, return_tensors="pt"
            )
        except (IndexError, StopIteration, ValueError) as error:
            raise CompressError(f"the model's processor says: {first_line(error)}") from error
        inputs = dict(inputs.to(self._model.device, self._model.dtype))
        inputs.pop("attention_mask", None)
        ids: torch.Tensor = inputs.pop("input_ids")
        self._media.update({id(x): x for x in inputs.values() if isinstance(x, torch.Tensor)})
        return ids[0].tolist(), inputs
