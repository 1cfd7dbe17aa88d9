"""Patterns that choose modules by name."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from compress.errors import CompressError


def matches(pattern: str, name: str) -> bool:
    """A plain pattern is a run of whole parts of the name, with * as a wildcard.

    So `mlp.gate` matches neither `gate_proj` nor `shared_mlp.gate`, and `layers.0` matches all
    that is in that block. After `re:` comes a regular expression for the start of the name.
    """
    if pattern.startswith("re:"):
        try:
            return re.match(pattern[3:], name) is not None
        except re.error as error:
            raise CompressError(f"{pattern!r} is not a regular expression: {error}") from error
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def select(patterns: Iterable[str], names: Iterable[str], example: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches none is a mistake."""
    names, chosen = list(names), set[str]()
    leaves = set(names) - {name.rpartition(".")[0] for name in names}
    leaves = {name for name in leaves if "." in name}
    for pattern in patterns:
        # A recipe may name every module in full.
        found = {pattern} if pattern in leaves else {n for n in names if matches(pattern, n)}
        if not found:
            raise CompressError(
                f"the pattern {pattern!r} matches no module: names look like {example}"
            )
        chosen |= found
    return chosen
