"""An encoder's tokenizer as GGUF's settings: WordPiece, SentencePiece's unigrams, or BPE."""

import base64
import json
from typing import Any

from gguf import TokenType
from transformers import PreTrainedTokenizerBase

from compress.errors import CompressError
from compress.exporters.gguf.vocabulary import steps_of, tokens_of, vocabulary

WORD_START = "▁"
BERT_NORMALIZER = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
UNIGRAM_STEPS = {"Precompiled", "Strip", "Replace", "WhitespaceSplit", "Metaspace"}


def encoder_vocabulary(tokenizer: PreTrainedTokenizerBase | None, size: int) -> dict[str, Any]:
    """Raises if llama.cpp would give other tokens."""
    if tokenizer is None or not hasattr(tokenizer, "backend_tokenizer"):
        return vocabulary(tokenizer, size)
    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    kind, fields = stored["model"]["type"], {}
    if kind != "BPE":
        tokens, kinds = tokens_of(tokenizer, size, is_pieces=False)
        read = {"WordPiece": _word_pieces, "Unigram": _unigrams}.get(kind)
        found = read and read(stored, tokens, kinds)
        if not found:
            raise CompressError(
                f"llama.cpp would cut text differently from this {type(tokenizer).__name__}: "
                "use --format onnx"
            )
        fields = {"pre": "default", "tokens": tokens, "token_type": kinds} | found
        fields["unknown_token_id"] = tokenizer.unk_token_id
        fields["padding_token_id"] = tokenizer.pad_token_id
    first, *_, last = ids = tokenizer("a").input_ids
    fields |= {"bos_token_id": first, "eos_token_id": last, "seperator_token_id": last}  # (sic)
    fields |= {"add_bos_token": True, "add_eos_token": True}
    # RoBERTa has two separators between the texts of a pair, and BERT one.
    fields["add_sep_token"] = len(tokenizer("a", "a").input_ids) == 2 * len(ids)
    settings = {f"tokenizer.ggml.{k}": value for k, value in fields.items() if value is not None}
    return vocabulary(tokenizer, size) | settings if kind == "BPE" else settings


def _word_pieces(stored: Any, tokens: list[str], kinds: list[int]) -> dict[str, Any] | None:
    """llama.cpp marks the pieces that start a word, where WordPiece marks the others."""
    normalizer, prefix = stored["normalizer"] or {}, stored["model"]["continuing_subword_prefix"]
    is_usual = BERT_NORMALIZER.items() <= normalizer.items()
    if not is_usual or stored["pre_tokenizer"] != {"type": "BertPreTokenizer"}:
        return None
    for index, token in enumerate(tokens):
        if kinds[index] == TokenType.NORMAL:
            continues = token.startswith(prefix) and token != prefix
            tokens[index] = token.removeprefix(prefix) if continues else WORD_START + token
    lowers, strips = normalizer["lowercase"], normalizer["strip_accents"]
    return {
        "model": "bert",
        "normalizer.lowercase": lowers,
        "normalizer.strip_accents": lowers if strips is None else strips,
    }


def _unigrams(stored: Any, tokens: list[str], kinds: list[int]) -> dict[str, Any] | None:
    stages = steps_of(stored["normalizer"]) + steps_of(stored["pre_tokenizer"])
    steps, model = {step["type"]: step for step in stages}, stored["model"]
    if not steps.keys() <= UNIGRAM_STEPS or "Metaspace" not in steps or model["byte_fallback"]:
        return None
    kinds[model["unk_id"]] = int(TokenType.UNKNOWN)
    scores = [float(score) for _, score in model["vocab"]] + [0.0] * len(tokens)
    fields = {
        "model": "t5",
        "scores": scores[: len(tokens)],
        "add_space_prefix": steps["Metaspace"]["prepend_scheme"] != "never",
        "remove_extra_whitespaces": bool(steps.keys() & {"WhitespaceSplit", "Replace"}),
    }
    if table := steps.get("Precompiled", {}).get("precompiled_charsmap"):
        fields["precompiled_charsmap"] = base64.b64decode(table)
    return fields
