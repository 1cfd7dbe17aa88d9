"""One model's response to one example: its predictions, and those in words."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from compress.formats import Tensors
from compress.models.blockwise.prefix import run_model
from compress.models.heads import Head, Kind, Predictions, by_position, fills_masks
from compress.models.source.kinds import TEXT, has_two_stacks, input_kind
from compress.text.written_outputs import LONGEST_OUTPUT, written_for

LONGEST_TRANSCRIPT = 448  # Tokens.


@dataclass(frozen=True)
class Response:
    """What a model made of one example.

    Attributes:
        predictions: On the CPU. A masked language model's are those at the masks.
        states: For a model without a head, its hidden states as [positions, width].
        written: The tokens that an encoder-decoder wrote, if it was asked to write.
    """

    predictions: Predictions
    states: torch.Tensor | None
    written: torch.Tensor | None


class Examiner:
    """Puts examples to models of the original's kind.

    Attributes:
        transcribes: Whether the models turn speech or images into text.
        masks: Whether they fill in masked tokens.
    """

    def __init__(self, original: PreTrainedModel, head: Head, tokenizer: Any) -> None:
        name = type(original).__name__
        self._head = head
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # Of a processor.
        self._classes = original.config.id2label
        self._has_decoder = has_two_stacks(original)
        self._writes = self._has_decoder and original.can_generate()
        self._is_ctc = name.endswith("ForCTC")
        self._finds_answers = name.endswith("ForQuestionAnswering")
        self.masks = fills_masks(original)
        has_words = hasattr(self._tokenizer, "decode")
        self.transcribes = (
            has_words and (self._writes or self._is_ctc) and input_kind(original) != TEXT
        )

    def respond(
        self,
        model: PreTrainedModel,
        inputs: Tensors,
        forced: torch.Tensor | None = None,
        writes: bool = True,
    ) -> Response:
        """Runs a model on one example.

        Args:
            model: The original, or a model made from it.
            inputs: The example, without a batch axis.
            forced: The tokens along which a decoder is scored. By default they are its own.
            writes: Whether a decoder also writes its own, if it is scored along others.
        """
        batch: dict[str, Any] = {
            name: tensor[None].to(model.device) for name, tensor in inputs.items()
        }
        written = None
        if self._writes:
            batch = {"encoder_outputs": model.get_encoder()(**batch, return_dict=True)}
            if writes or forced is None:
                length = LONGEST_TRANSCRIPT if self.transcribes else LONGEST_OUTPUT
                (written,) = written_for(model, batch, length)
            ids: Any = written if forced is None else forced
            output = model(**batch, decoder_input_ids=ids[None].to(model.device), use_cache=False)
        elif self._has_decoder and "input_ids" in batch:
            output = run_model(
                model, batch | {"decoder_input_ids": batch["input_ids"]}, model.device
            )
        else:
            output = run_model(model, batch, model.device)
        found = self._head(output)
        states = by_position(output[0])[0].cpu() if found.kind is Kind.EMBEDDING else None
        return Response(Predictions(found.kind, found.values.cpu()), states, written)

    def in_words(self, response: Response, inputs: Tensors) -> str:
        """A model's answer as a person would read it. An embedding has none."""
        kind, values = response.predictions.kind, response.predictions.values[0]
        if kind is Kind.SCORES:
            return ", ".join(f"{score:.3f}" for score in values.flatten().tolist())
        chosen = values.argmax(-1).tolist()
        if response.written is not None:
            return self._decoded(response.written.tolist())
        if self._is_ctc and self.transcribes:  # Its blank is a special token that parts repeats.
            return str(self._tokenizer.decode(chosen))
        if self.masks:
            return ", ".join(self._decoded([token]) for token in chosen)
        if self._finds_answers:
            return self._decoded(inputs["input_ids"][chosen[0] : chosen[1] + 1].tolist())
        if kind is Kind.TAGS:
            return ", ".join(self._class(index) for index, is_on in enumerate(chosen) if is_on)
        if len(chosen) == 1:
            return f"{self._class(chosen[0])} ({values.softmax(-1).max():.3f})"
        return " ".join(map(self._class, chosen))

    def _decoded(self, ids: list[int]) -> str:
        if not hasattr(self._tokenizer, "decode"):
            return " ".join(map(str, ids))
        return str(self._tokenizer.decode(ids, skip_special_tokens=True)).strip()

    def _class(self, index: int) -> str:
        return str((self._classes or {}).get(index, index))
