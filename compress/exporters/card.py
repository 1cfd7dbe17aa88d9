"""Model cards for exports. They get published, so they hold no local path."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version

import yaml

from compress.display import Table, size
from compress.exporters.origin import Origin


@dataclass(frozen=True)
class Usage:
    """How to run an export.

    Attributes:
        library: What the Hub calls the library that loads it.
        commands: Shell commands, by the engine that they start.
        language: That of the commands, if they are programs.
    """

    library: str
    commands: dict[str, str]
    language: str = "sh"


def export_card(origin: Origin, format: str, usage: Usage, nbytes: int) -> str:
    """The card of a single export, whose weights take `nbytes`."""
    row = [format, origin.scheme or "mixed", size(nbytes)]
    table = Table(["Format", "Scheme", "Size"], [row], title="Weights")
    return model_card(origin, format, usage, [table.markdown()])


def model_card(origin: Origin, format: str, usage: Usage, sections: Iterable[str]) -> str:
    """A card with the original's licence and name, these Markdown sections, and the commands."""
    metadata = {"library_name": usage.library} | origin.metadata
    title, original = "A compressed model", "a model"
    if origin.name:
        metadata |= {"base_model": origin.name, "base_model_relation": "quantized"}
        title = f"`{origin.name}`, compressed"
        original = f"[`{origin.name}`](https://huggingface.co/{origin.name})"
    metadata["tags"] = ["compress", "quantized", format]
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---",
        f"# {title}",
        f"Made from {original} by compress-toolkit {version('compress-toolkit')}. "
        "The original's licence applies.",
        *sections,
        *(
            f"### {engine}\n\n{_code(text, usage.language)}"
            for engine, text in usage.commands.items()
        ),
    ]
    return "\n\n".join(parts) + "\n"


def _code(command: str, language: str) -> str:
    """The fence is longer than any run of backticks, so that a file's name cannot end it."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", command)))
    return f"{fence}{language}\n{command}\n{fence}"
