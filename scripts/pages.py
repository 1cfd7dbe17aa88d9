#!/usr/bin/env python
"""Writes the generated parts of the docs, and draws their plots.

A part lies between `<!-- generated: NAME -->` and `<!-- end -->`. NAME is `commands`, `recipes` or
a table of results.csv or speeds.csv. A test fails when a page differs from what this would write.
"""

import re
from pathlib import Path

import figures
import references
from results import ROOT

PART = re.compile(r"(<!-- generated: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
REFERENCES = {"commands": references.commands, "recipes": references.recipes}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def regenerated(text: str) -> str:
    def part(found: re.Match[str]) -> str:
        opening, name, closing = found.groups()
        content = REFERENCES[name]() if name in REFERENCES else figures.table(name)
        return f"{opening}\n{content}\n\n{closing}"

    return PART.sub(part, text)


if __name__ == "__main__":
    for page in pages():
        page.write_text(regenerated(page.read_text("utf-8")), "utf-8")
    for plot in figures.PLOTS:
        figures.draw(plot, ROOT / f"docs/figures/{plot}.svg")
