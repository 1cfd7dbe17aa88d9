"""A tokenizer as GGUF's settings. llama.cpp has its own code for each kind, found by name."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from compress.errors import CompressError
from compress.exporters.gguf.splitters import TAKE_WHOLE_WORDS, find_splitter
from compress.models.source.chat import DEFAULT, templates_of

SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
GEMMA_4 = "gemma4"  # For this architecture, llama.cpp merges pieces in the order of the merges.
# llama.cpp finds thoughts and tool calls by these, so they must not be hidden as control tokens.
GEMMA_4_MARKS = {'<|"|>'} | {
    mark
    for name in ("channel", "tool_call", "tool_response")
    for mark in (f"<|{name}>", f"<{name}|>")
}


def vocabulary(
    tokenizer: PreTrainedTokenizerBase | None, size: int, architecture: str = "llama"
) -> dict[str, Any]:
    """The tokenizer's settings. `size` is the embedding's, which may have rows without a token.

    Raises:
        CompressError: llama.cpp would give other tokens.
    """
    if tokenizer is None or not hasattr(tokenizer, "backend_tokenizer"):
        raise CompressError("GGUF holds the tokenizer, and the model has no tokenizer.json: add it")
    stored = _stored(tokenizer)
    model = stored["model"]
    is_pieces = bool(model.get("byte_fallback"))
    splitter = "default" if is_pieces else _splitter(stored)
    if part := _unsupported_part(tokenizer, stored, splitter, is_pieces):
        raise CompressError(
            f"llama.cpp would cut text differently from this {type(tokenizer).__name__}, because "
            f"of its {part}: use --format dense"
        )
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    tokens, kinds = tokens_of(tokenizer, size, is_pieces)
    fields: dict[str, Any] = {"model": "llama" if is_pieces else "gpt2", "pre": splitter}
    fields |= {"tokens": tokens, "token_type": kinds}
    if is_pieces:  # It merges the pair that gives the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        fields["scores"] = [-float(ranks.get(token, len(merges))) for token in tokens]
        fields["add_space_prefix"] = tokenizer.tokenize("a")[0].startswith("▁")
    if is_pieces and architecture == GEMMA_4:
        fields["model"] = GEMMA_4
        for index in (i for i, token in enumerate(tokens) if token in GEMMA_4_MARKS):
            kinds[index] = int(TokenType.USER_DEFINED)
    if fields["model"] != "llama":
        fields["merges"] = [" ".join(pair) for pair in merges]
    for ours, theirs in SPECIAL.items():
        if (index := getattr(tokenizer, f"{ours}_token_id")) is not None and index < size:
            fields[f"{theirs}_token_id"] = index
    ids = tokenizer("a").input_ids
    fields["add_bos_token"] = len(ids) > 1 and ids[0] == tokenizer.bos_token_id
    fields["add_eos_token"] = len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    settings = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    templates = templates_of(tokenizer)
    if default := templates.pop(DEFAULT, None):
        settings["tokenizer.chat_template"] = default
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in templates.items()}
    settings |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    if named:
        settings["tokenizer.chat_templates"] = list(named)
    return settings


def tokenizer_caveats(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The ways in which llama.cpp differs from the tokenizer on rare text only."""
    stored, caveats = _stored(tokenizer), []
    if any(step["type"] == "NFC" for step in steps_of(stored["normalizer"])):
        caveats.append(
            "llama.cpp doesn't compose accents as this tokenizer does: give it NFC text."
        )
    added = tokenizer.added_tokens_decoder.values()
    if any(token.lstrip or token.rstrip for token in added):
        caveats.append("llama.cpp keeps the spaces that this tokenizer strips around added tokens.")
    if any(token.single_word for token in added):
        caveats.append("llama.cpp finds added tokens inside words, where this tokenizer doesn't.")
    differs = bool(stored["model"].get("ignore_merges")) != (_splitter(stored) in TAKE_WHOLE_WORDS)
    if differs and _has_words_that_merges_miss(stored):
        caveats.append("llama.cpp cuts the few words differently that the merges don't reach.")
    return caveats


def _stored(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    # Some classes of transformers put rules of their own in place of the file's.
    file = Path(tokenizer.name_or_path) / "tokenizer.json"
    is_saved = tokenizer.name_or_path and file.is_file()
    return json.loads(file.read_bytes() if is_saved else tokenizer.backend_tokenizer.to_str())


def _unsupported_part(
    tokenizer: PreTrainedTokenizerBase,
    stored: dict[str, Any],
    splitter: str | None,
    is_pieces: bool,
) -> str | None:
    """Names the first stage of the tokenizer that llama.cpp has no equal of."""
    for step in steps_of(stored["normalizer"]):
        if step["type"] != "NFC" and not (is_pieces and _marks_spaces(step)):
            return f"{step['type']} normalizer"
    if not splitter or (
        is_pieces and not all(map(_marks_spaces, steps_of(stored["pre_tokenizer"])))
    ):
        return "pre-tokenizer"
    model = stored["model"]
    if (
        not model.get("merges")
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
    ):
        return f"{model.get('type')} model"
    bare = tokenizer("a", add_special_tokens=False).input_ids
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    if tokenizer("a").input_ids not in (bare, [bos, *bare], [*bare, eos], [bos, *bare, eos]):
        return "post-processor"
    return None


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer's or pre-tokenizer's steps, with sequences flattened."""
    if stage is None:
        return []
    if stage["type"] != "Sequence":
        return [stage]
    inner = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for each in inner for step in steps_of(each)]


def _marks_spaces(step: dict[str, Any]) -> bool:
    """Whether the step only does what SentencePiece does with spaces."""
    if step["type"] == "Metaspace":
        return step["replacement"] == "▁"
    if step["type"] == "Prepend":
        return step["prepend"] == "▁"
    is_on_spaces = step.get("pattern") == {"String": " "}
    return is_on_spaces and (step["type"] == "Split" or step.get("content") == "▁")


def _splitter(stored: dict[str, Any]) -> str | None:
    without_words = stored | {
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": {}, "merges": []},
    }
    pre_tokenizer = Tokenizer.from_str(json.dumps(without_words)).pre_tokenizer
    return find_splitter(pre_tokenizer, bool(stored["model"].get("ignore_merges")))


def _has_words_that_merges_miss(stored: dict[str, Any]) -> bool:
    """Whether a word of the vocabulary comes out as several tokens where it is not looked up."""
    merging = Tokenizer.from_str(json.dumps(stored)).model
    merging.ignore_merges = False
    added = {token["content"] for token in stored["added_tokens"]}
    return any(len(merging.tokenize(word)) > 1 for word in stored["model"]["vocab"].keys() - added)


def tokens_of(
    tokenizer: PreTrainedTokenizerBase, size: int, is_pieces: bool
) -> tuple[list[str], list[int]]:
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    added = tokenizer.added_tokens_decoder
    for token, index in tokenizer.get_vocab().items():
        if index >= size:
            continue
        kind = (
            TokenType.BYTE
            if is_pieces and re.fullmatch("<0x[0-9A-F]{2}>", token)
            else TokenType.NORMAL
        )
        if is_pieces and index == tokenizer.unk_token_id:
            kind = TokenType.UNKNOWN
        elif index in added and added[index].special:
            kind = TokenType.CONTROL
        elif index in added:  # These are matched in the raw text.
            kind, token = TokenType.USER_DEFINED, token.replace("▁", " ")
        tokens[index], kinds[index] = token, kind
    return tokens, [int(kind) for kind in kinds]
