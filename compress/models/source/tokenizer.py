"""Loading the tokenizer or the processor of a model's folder."""

from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerBase

from compress.errors import CompressError, first_line
from compress.models.source import hub
from compress.models.source.chat import read_templates, set_templates
from compress.models.source.config import needs_library

FILES = ("tokenizer*", "vocab.*", "*.model")


def find_tokenizer(
    location: hub.Location, trust_remote_code: bool
) -> PreTrainedTokenizerBase | None:
    """The tokenizer, with every chat template in its folder. An adapter's precedes its base's."""
    folders = [place.folder for place in (location, location.base) if place]
    folder = next(filter(has_tokenizer, folders), None)
    if folder is None:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise CompressError(
            f"the tokenizer in {folder} cannot be loaded ({first_line(error)}): restore it"
        ) from error
    set_templates(tokenizer, next(filter(None, map(read_templates, folders)), {}))
    return tokenizer


def load_processor(folders: list[Path], trust_remote_code: bool) -> Any:
    """The processor of a vision-language model, from the last of these folders that has one."""
    found = [folder for folder in folders if any(folder.glob("*processor_config.json"))]
    if not found:
        raise CompressError("the model has no processor: copy the original's files into it")
    try:
        return AutoProcessor.from_pretrained(found[-1], trust_remote_code=trust_remote_code)
    except ImportError as error:
        raise needs_library(error) from error
    except (OSError, ValueError) as error:
        raise CompressError(
            f"the model's processor can't be loaded: {first_line(error)}"
        ) from error


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in FILES)
