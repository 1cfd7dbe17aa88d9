"""The pairs of texts in a row, such as a query with its documents."""

from collections.abc import Mapping, Sequence
from typing import Any

FIRSTS = ("query", "premise", "sentence1", "question1", "text1", "anchor")
# These begin a pair only for a model that is known to take pairs.
QUESTIONS = ("question", "instruction", "prompt")
SECONDS = (
    *("hypothesis", "sentence2", "question2", "text2", "text_pair", "positive", "negative"),
    *("passage", "passages", "document", "documents", "context", "text", "sentence"),
    *("answer", "response"),
)

Pair = tuple[str, str]


def pairs_in(fields: Mapping[str, Any], takes_pairs: bool = False) -> list[Pair]:
    """Finds the pairs by their columns' names. The second column may hold a list of texts."""
    firsts = (*FIRSTS, *QUESTIONS) if takes_pairs else FIRSTS
    first = "text" if "text_pair" in fields else next((n for n in firsts if n in fields), None)
    seconds = [name for name in SECONDS if name != first and _texts(fields.get(name))]
    if first is None or not seconds:
        return []
    if seconds[:2] != ["positive", "negative"]:
        seconds = seconds[:1]
    return [pair for name in seconds[:2] for pair in paired([fields.get(first), fields[name]])]


def paired(cells: Sequence[Any]) -> list[Pair]:
    """The pairs that two cells make. Any other number of cells makes none."""
    if len(cells) != 2 or not isinstance(cells[0], str) or not cells[0].strip():
        return []
    return [(cells[0].strip(), text.strip()) for text in _texts(cells[1])]


def _texts(cell: Any) -> list[str]:
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if isinstance(item, str) and item.strip()]
