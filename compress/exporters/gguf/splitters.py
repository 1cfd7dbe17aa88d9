"""The rules by which llama.cpp cuts text before it merges bytes. It knows each set by a name."""

from tokenizers import Regex, pre_tokenizers
from tokenizers.pre_tokenizers import PreTokenizer

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)


def _words(digits: str, letters: str = r"\p{L}") -> str:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|\p{{N}}{digits}|{others}|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = "|".join(f"{_LEAD}{_UPPER}{a}{_LOWER}{b}{ending}" for a, b in ("*+", "+*"))
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


SPLITTERS = {
    "gpt-2": [_GPT_2],
    "smollm": [r"\p{N}", _GPT_2],
    "llama-bpe": [_words("{1,3}")],
    "dbrx": [_words("{1,3}")],
    "qwen2": [_words("")],
    "qwen35": [_words("", r"\p{L}\p{M}")],
    "tekken": [_cased_words("")],
    "deepseek-v3": [r"\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", _DEEPSEEK],
    "gpt-4o": [_cased_words("{1,3}", f"(?i:{_ENDINGS})?")],
}
# With these, a word that is in the vocabulary is one token, whatever the merges would make of it.
TAKE_WHOLE_WORDS = ("llama-bpe", "tekken")
# Text on which any two of those differ, and on which other rules are likely to show.
PROBE = (
    "Hello, World!  It's 1234567 o'clock; WE'LL see (they'Re McDonald's).\n\n\tcamelCase_name-x\r\n"
    '   3.14159 + 2e10 = $5,000%?!\n/path/to//file.py:\n/ <b>&amp;</b> "a" `b` [c]{d} #1 @me ~^|\\ '
    "naïve café cafe\u0301 Ünïcödé ǅ Привет, мир! γειά "
    "東京タワー、ひらがな。한국어 ٣٤٥ مرحبا، नमस्ते สวัสดี "
    "½ ² Ⅳ 🙂👍🏽 … — \u00a0\u3000 \x00 x\n \n  \nend" + " " * 600 + "x" * 600 + "!" * 600 + "  "
)


def find_splitter(pre_tokenizer: PreTokenizer | None, takes_whole_words: bool) -> str | None:
    """The name of the rules that cut text as `pre_tokenizer` does, found by comparing them."""
    if pre_tokenizer is None:
        return None
    expected = _pieces(pre_tokenizer)
    alike = [name for name in SPLITTERS if _pieces(splitter(name)) == expected]
    return max(
        alike, key=lambda name: (name in TAKE_WHOLE_WORDS) == takes_whole_words, default=None
    )


def splitter(name: str) -> PreTokenizer:
    """The pre-tokenizer that does what llama.cpp does under this name."""
    splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in SPLITTERS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def _pieces(pre_tokenizer: PreTokenizer) -> list[str]:
    return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(PROBE)]
