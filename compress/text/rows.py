"""One row of a dataset as a document, in the layouts that training data usually has."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from compress.errors import first_line
from compress.text.pairs import FIRSTS, pairs_in

Document = str | list[int]

CHATS = ("messages", "conversations", "conversation")
TEXTS = ("text", "sentence")
QUESTIONS = ("instruction", "question", "prompt")
CONTEXTS = ("input", "context")
ANSWERS = ("output", "response", "answer", "completion", "chosen")
LAST_RESORTS = ("content", "chosen")
COLUMNS = (*TEXTS, *CHATS, *QUESTIONS, *LAST_RESORTS, *FIRSTS)
SHAREGPT_KEYS = {"from": "role", "value": "content"}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
SHAREGPT_ROLES |= {"function_call": "assistant", "observation": "tool"}


def column_names(column: str | None) -> list[str]:
    """The names in an option such as `title, Body`, as `fields_of` spells them."""
    return [name.strip().lower() for name in (column or "").split(",") if name.strip()]


def fields_of(row: Mapping[Any, Any]) -> dict[str, Any]:
    """The row with lower-case keys and plain Python values."""
    return {str(key).strip().lower(): _plain(value) for key, value in row.items()}


def to_document(
    row: Any, tokenizer: PreTrainedTokenizerBase, column: str | None = None
) -> Document | None:
    """The text or token ids of a row, or None for an empty one.

    Raises:
        ValueError: The row has no layout that is known, or lacks `column`.
    """
    row = _plain(row)
    if not isinstance(row, Mapping):
        return _value(row, tokenizer, "it")
    fields = fields_of(row)
    if names := column_names(column):
        if missing := [name for name in names if name not in fields]:
            raise ValueError(
                f"it has no `{missing[0]}`, only {', '.join(fields)}: name one of them"
            )
        return _joined([_cell(fields, name, tokenizer) for name in names])

    filled = {name: value for name, value in fields.items() if value not in (None, "", [])}

    def first(names: Sequence[str]) -> str | None:
        return next((name for name in names if name in filled), None)

    if name := first(CHATS) or first(TEXTS):
        return _cell(filled, name, tokenizer)
    if "input_ids" in filled:
        ids = filled["input_ids"]
        mask = filled.get("attention_mask", [1] * len(ids))
        return [int(token) for token, kept in zip(ids, mask, strict=True) if kept]
    if any(name in fields for name in TEXTS):
        return None
    question, answer = first(QUESTIONS), first(ANSWERS)
    if question and (answer or "content" not in filled):
        return _exchange(filled, question, first(CONTEXTS), answer, tokenizer)
    if name := first(LAST_RESORTS) or (answer if any(n in fields for n in QUESTIONS) else None):
        return _cell(filled, name, tokenizer)
    if pairs := pairs_in(filled):
        return _joined([pairs[0][0], *(second for _, second in pairs)])
    if name := first(FIRSTS):
        return _cell(filled, name, tokenizer)
    if filled and not any(name in fields for name in (*COLUMNS, "input_ids")):
        raise ValueError(
            f"it has no `text` or `messages`, only {', '.join(fields)}: "
            "name the column with --calib-column or --text-column"
        )
    return None


def _plain(value: Any) -> Any:
    """pandas gives NumPy arrays for lists, and NaN or NA for empty cells."""
    if type(value).__module__.startswith(("numpy", "torch")) and hasattr(value, "tolist"):
        value = value.tolist()
    is_missing = type(value).__name__ == "NAType" or (
        isinstance(value, float) and math.isnan(value)
    )
    return None if is_missing else value


def _cell(fields: Mapping[str, Any], name: str, tokenizer: PreTrainedTokenizerBase) -> Any:
    value = fields[name]
    if name in CHATS and isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)  # As a CSV file holds a list.
    return _value(value, tokenizer, f"its `{name}`")


def _value(value: Any, tokenizer: PreTrainedTokenizerBase, what: str) -> Document | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            return _joined(value)
        if all(isinstance(item, Mapping) for item in value):
            return _chat(value, tokenizer)
        if all(isinstance(item, int) for item in value):
            return list(value)
    raise ValueError(f"{what} is neither a string nor a list of messages")


def _joined(parts: Sequence[Any]) -> Document | None:
    parts = [part for part in parts if part]
    if len(parts) > 1 and not all(isinstance(part, str) for part in parts):
        raise ValueError("token ids cannot be joined with another column")
    return parts[0] if len(parts) == 1 else "\n\n".join(parts)


def _exchange(
    fields: Mapping[str, Any],
    question: str,
    context: str | None,
    answer: str | None,
    tokenizer: PreTrainedTokenizerBase,
) -> Document | None:
    """An instruction with its answer, as in Alpaca, or a prompt with its completion."""
    asked, answered = fields[question], fields[answer] if answer else ""
    if isinstance(answered, list) and isinstance(answered[0], Mapping):
        return _value([*asked, *answered] if isinstance(asked, list) else answered, tokenizer, "it")
    if not isinstance(asked, str):
        reply = [{"role": "assistant", "content": answered}] if answered else []
        return _value([*asked, *reply] if reply else asked, tokenizer, f"its `{question}`")
    if question == "prompt" and answer in ("completion", None):  # It continues the prompt.
        has_space = not answered or asked[-1].isspace() or str(answered)[0].isspace()
        return f"{asked}{answered}" if has_space else f"{asked} {answered}"
    turns = {
        "system": fields.get("system"),
        "user": f"{asked}\n\n{fields[context]}" if context else asked,
        "assistant": str(answered),
    }
    return _chat([{"role": r, "content": text} for r, text in turns.items() if text], tokenizer)


def _chat(messages: Sequence[Mapping[str, Any]], tokenizer: PreTrainedTokenizerBase) -> str:
    """A model without a chat template gets the turns as paragraphs."""
    turns = [_turn(message) for message in messages]
    if not tokenizer.chat_template:
        return "\n\n".join(_text_of(turn.get("content")) for turn in turns)
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False))
    except (TemplateError, TypeError, AttributeError) as error:
        raise ValueError(f"the chat template refuses it ({first_line(error)})") from error


def _turn(message: Mapping[str, Any]) -> dict[str, Any]:
    # Parquet gives every turn every key, and templates test whether a key is there.
    fields = {SHAREGPT_KEYS.get(key, key): value for key, value in fields_of(message).items()}
    turn = {key: value for key, value in fields.items() if value is not None}
    if "content" in fields:
        turn.setdefault("content", "")
    if not isinstance(turn.get("role"), str) or not ("content" in turn or "tool_calls" in turn):
        raise ValueError("each of its messages needs a `role` and a `content`")
    role = turn["role"].strip().lower()
    return turn | {"role": SHAREGPT_ROLES.get(role, role)}


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content or ""
