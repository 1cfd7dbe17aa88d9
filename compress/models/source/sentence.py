"""The models of sentence-transformers: in memory, and in their folders."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from compress.models.source import hub

LIBRARY = "sentence-transformers"
SETTINGS = "config_sentence_transformers.json"
CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")


def is_sentence_model(model: object) -> bool:
    """Whether it is such a model in memory. The library is not imported for this."""
    return any(
        cls.__name__ in CLASSES and cls.__module__.startswith("sentence_transformers.")
        for cls in type(model).__mro__
    )


def saved_apart(model: Any) -> TemporaryDirectory[str]:
    """Saves such a model with its pooling and prompts, which only its own library can do."""
    folder = TemporaryDirectory(prefix="compress-")
    model.save_pretrained(folder.name, create_model_card=False)
    return folder


def loading_class(folder: Path, library: object) -> str | None:
    """The class of sentence-transformers that opens a folder, if that is its library.

    Args:
        folder: A model's.
        library: The one that its card names. An older CrossEncoder has no other sign.
    """
    has_settings = (folder / SETTINGS).is_file()
    if not (has_settings or library == LIBRARY or hub.sentence_modules(folder)):
        return None
    if has_settings and (stated := hub.read_json(folder / SETTINGS).get("model_type")) in CLASSES:
        return str(stated)
    return "SentenceTransformer" if hub.sentence_modules(folder) else "CrossEncoder"
