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
    arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
    yield f"## compress {name}"
    yield command.help
    yield f"```sh\n{' '.join(['compress', name, *arguments, '[OPTIONS]'])}\n```"
    options = [each for each in command.params if each.param_type_name == "option"]
    yield table(["Option", "Default", "Meaning"], [_option(each) for each in options])


def _option(option: Any) -> list[str]:
    """It is not taken from typer's own help, whose layout changes between releases."""
    usage = ", ".join([*option.opts, *option.secondary_opts])
    if not option.is_flag:
        usage += f" {option.metavar or option.name.upper()}"
    default = "Required" if option.required else f"`{option.default}`" if option.default else ""
    return [f"`{usage}`", default, _cell(option.help or "")]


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
    usual = Quantize() if section is Quantize else None  # Its defaults depend on each other.
    rows = []
    for key, field in section.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        default = getattr(usual, key, default)
        is_shown = isinstance(default, int | float) or (isinstance(default, str) and default)
        rows.append([f"`{key}`", f"`{_yaml(default)}`" if is_shown else "", _cell(meanings[key])])
    return table(["Key", "Default", "Meaning"], rows)


def _yaml(value: object) -> str:
    return yaml.safe_dump(value).partition("\n")[0]


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;").replace("[", "\\[")
