"""Tables, sizes and progress, for terminals, logs and notebooks."""

import io
import logging
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from html import escape
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table as RichTable
from rich.text import Text

log = logging.getLogger("compress")

SECONDS_BETWEEN_LINES = 10


def size(nbytes: float) -> str:
    """A number of bytes in decimal units, such as "85.7 MB"."""
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:.2f} GB"
    return f"{nbytes / 1e6:.1f} MB" if nbytes >= 1e6 else f"{nbytes / 1e3:.1f} kB"


def size_ratio(original: float, nbytes: float, is_fp32: bool) -> str:
    """How many times smaller it is. Against FP32, a mere cast would give a factor of two."""
    ratio = f"{original / nbytes:.2f}×"
    return f"{ratio}; {original / 2 / nbytes:.2f}× against 16 bits" if is_fp32 else ratio


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def printable(text: str) -> str:
    """Replaces control characters, which a terminal would take for commands."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


@dataclass(frozen=True)
class Table:
    """Plain text in rows. No cell is ever read as markup."""

    header: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = field(default=())
    title: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", [[*map(printable, row)] for row in self.rows])
        object.__setattr__(self, "notes", [*map(printable, self.notes)])

    def print(self, console: Console) -> None:
        frame = box.SIMPLE_HEAD if self.header else None
        table = RichTable(box=frame, show_header=bool(self.header), show_edge=False, pad_edge=False)
        for title in self.header or [""] * len(self.rows[0]):
            table.add_column(Text(title), overflow="fold")
        for row in self.rows:
            table.add_row(*map(Text, row))
        if self.title:
            console.print(Text(self.title, style="bold"))
        console.print(table)
        for note in self.notes:
            console.print(Text(note), soft_wrap=True)

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head = line("th", self.header) if self.header else ""
        body = "".join(line("td", row) for row in self.rows)
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        title = f"<h3>{escape(self.title)}</h3>" if self.title else ""
        # Notebooks would typeset what lies between two dollar signs.
        kinds = "tex2jax_ignore mathjax_ignore"
        return f'<div class="{kinds}">{title}<table>{head}{body}</table>{notes}</div>'

    def markdown(self) -> str:
        def text(cell: str) -> str:
            plain = " ".join(cell.split())
            return re.sub(r"[][\\`*_~|<>&!#$@:]|(?<=www)\.", lambda m: f"&#{ord(m[0])};", plain)

        header = self.header or [""] * len(self.rows[0])
        rows = [header, ["---"] * len(header), *self.rows]
        lines = "\n".join(f"| {' | '.join(map(text, row))} |" for row in rows)
        return "\n\n".join([f"### {text(self.title)}", lines, *map(text, self.notes)])


class Tabular(ABC):
    """A result that shows as tables."""

    @abstractmethod
    def tables(self) -> list[Table]: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The figures, as `--json` prints them."""

    def print(self, console: Console) -> None:
        for index, table in enumerate(self.tables()):
            if index:
                console.print()
            table.print(console)

    def __repr__(self) -> str:
        text = io.StringIO()
        self.print(Console(file=text, width=120, force_jupyter=False, color_system=None))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self.tables())


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Shows the progress and the time left on stderr. Yields a function that advances it."""
    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        left = TimeRemainingColumn(elapsed_when_finished=True)
        columns = TextColumn(label, markup=False), BarColumn(), TaskProgressColumn(), left
        # Steps can be minutes apart, and the default forgets the pace after 30 seconds.
        with Progress(*columns, console=console, speed_estimate_period=3600) as bar:
            task = bar.add_task(label, total=total, completed=done)
            bar.advance(task, 0)
            yield lambda steps: bar.advance(task, steps)
        return

    started = time.monotonic()
    first = done
    printed = -float("inf")

    def advance(steps: int) -> None:
        nonlocal done, printed
        done += steps
        now = time.monotonic()
        if done > first and (now - printed >= SECONDS_BETWEEN_LINES or done == total):
            printed = now
            left = (now - started) / (done - first) * (total - done)
            print(f"{label}: {done}/{total}, {duration(left)} left", file=sys.stderr, flush=True)

    yield advance
