"""The references that the docs make from the code. That of the API is mkdocstrings' own."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer
import yaml
from griffe import Docstring, DocstringSectionKind
from pydantic import BaseModel

from compress.cli import app
from compress.recipe import Decompose, Prune, Quantize, Recipe, Recover
from compress.recipe.recipe import Calibration
from compress.recipe.target import Target
from compress.solve import METHODS

SECTIONS: dict[str, type[BaseModel]] = {
    "The recipe": Recipe,
    "A step that quantizes": Quantize,
    "A step that prunes": Prune,
    "A step that decomposes": Decompose,
    "A step that recovers": Recover,
    "`target`": Target,
    "`calibration`": Calibration,
}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def commands() -> str:
    group: Any = typer.main.get_command(app)
    return "\n\n".join(part for each in group.commands.items() for part in _command(*each))


def _command(name: str, command: Any) -> Iterator[str]:
    context = typer.Context(command, info_name=f"compress {name}")
    yield f"## compress {name}"
    yield command.help
    yield f"```sh\ncompress {name} {' '.join(command.collect_usage_pieces(context))}\n```"
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    yield table(["Argument", "Meaning"], [[f"`{usage}`", _cell(text)] for usage, text in records])


def recipes() -> str:
    parts = [f"## {title}\n\n{_keys(section)}" for title, section in SECTIONS.items()]
    options = [
        [
            f"`{method.name}`",
            ", ".join(f"`{key}: {_yaml(value)}`" for key, value in method.options()),
        ]
        for method in METHODS.usable()[0]
        if method.options.model_fields
    ]
    return "\n\n".join([*parts, "## A method's `options`", table(["Method", "Defaults"], options)])


def _keys(section: type[BaseModel]) -> str:
    """Raises KeyError for a key that the class's docstring leaves out."""
    parsed = Docstring(inspect.getdoc(section) or "").parse("google", warnings=False)
    (attributes,) = (each.value for each in parsed if each.kind is DocstringSectionKind.attributes)
    meanings = {attribute.name: attribute.description for attribute in attributes}
    rows = []
    for key, field in section.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        is_shown = isinstance(default, int | float) or (isinstance(default, str) and default)
        rows.append([f"`{key}`", f"`{_yaml(default)}`" if is_shown else "", _cell(meanings[key])])
    return table(["Key", "Default", "Meaning"], rows)


def _yaml(value: object) -> str:
    return yaml.safe_dump(value).partition("\n")[0]


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;").replace("[", "\\[")
