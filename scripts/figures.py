"""The tables and plots that the docs make from results.csv and speeds.csv."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import results
import speeds
import yaml
from results import Row
from scipy.stats import binomtest
from speeds import Speed

PLOTS = "targets", "gguf"
GGUF_TABLES = "gguf", "headline-gguf"


def made_by(row: Row) -> str:
    if row.tool != results.OURS:
        return f"{row.tool}: {row.flags}"
    if row.flags == results.OWN_TEXT:
        return "No flags, on the text that it writes itself"
    scoring = yaml.safe_load(row.scoring) or {}
    label = " ".join(f"`{part}`" for part in (row.flags, row.steps, scoring.get("kv")) if part)
    if "max_size" in scoring:
        label += f", loaded at {scoring['max_size']}"
    if "expand" in scoring:
        label += ", loaded with `expand=True`"
    return label


COLUMNS: dict[str, Callable[[Row], str]] = {
    "Model": lambda row: row.model.rpartition("/")[2],
    "Scored on": lambda row: (yaml.safe_load(row.scoring) or {}).get("text", ""),
    "Made by": made_by,
    "MB": lambda row: row.megabytes,
    "Bits": lambda row: row.bits,
    "KL": lambda row: row.kl,
    "±": lambda row: row.kl_stderr,
}
SPEED_COLUMNS: dict[str, Callable[[Speed], str]] = {
    "Timed": lambda speed: speed.what,
    "Against": lambda speed: speed.rival,
    "Ours": lambda speed: speed.figure and f"{speed.figure} {speed.unit}",
    "Ratio": lambda speed: f"{speed.ratio}×",
    "Its range": lambda speed: speed.spread,
    "Machine": lambda speed: f"{speed.threads} threads of an {speed.cpu}",
}
TEXT_COLUMNS = "Model", "Scored on", "Made by", "File", "Cache", "Timed", "Against", "Machine"
# An embedder's loss stands in the place of the KL.
TITLES = {"embedders": {"KL": "1 − cosine"}}


def rows_of(name: str) -> list[Row]:
    return [row for row in results.read() if name in row.tables.split() and row.kl]


def table(name: str) -> str:
    """The rows that are measured, without the columns that none of them fills."""
    if name in GGUF_TABLES:
        return beside_llama_cpp(name)
    if name == "retrieval":
        return retrieval_table(results.read_table(results.Retrieval, results.RETRIEVALS))
    if timed := [speed for speed in speeds.read() if speed.table == name]:
        return speed_table(timed)
    rows = rows_of(name)
    shown = filled(COLUMNS, rows)
    if len({row.model for row in rows}) == 1:
        del shown["Model"]
    titles = [TITLES.get(name, {}).get(title, title) for title in shown]
    return markdown(titles, list(zip(*shown.values(), strict=True)))


def speed_table(rows: list[Speed]) -> str:
    """A machine that all the rows share is named once, below them."""
    shown = filled(SPEED_COLUMNS, rows)
    below = f"\n\nOn {shown.pop('Machine')[0]}." if len(set(shown["Machine"])) == 1 else ""
    return markdown(list(shown), list(zip(*shown.values(), strict=True))) + below


def retrieval_table(rows: list[results.Retrieval]) -> str:
    def share(found: str, trials: str) -> str:
        result = binomtest(int(found), int(trials))
        low, high = result.proportion_ci(method="wilson")
        return f"{result.statistic:.0%} ({low:.0%} to {high:.0%})"

    lines = [
        [f"`{row.cache}`", row.trials, share(row.first, row.trials), share(row.second, row.trials)]
        for row in rows
    ]
    return markdown(["Cache", "Trials", "First question", "Second question"], lines)


def filled(columns: Mapping[str, Callable[[Any], str]], rows: list[Any]) -> dict[str, list[str]]:
    cells = {title: list(map(cell, rows)) for title, cell in columns.items()}
    return {title: column for title, column in cells.items() if any(column)}


def beside_llama_cpp(name: str) -> str:
    """Each of our GGUF files, beside llama.cpp's of that name or of that size."""
    theirs = [row for row in rows_of("gguf") if row.tool != results.OURS]
    lines = []
    for own, rival in product(rows_of(name), theirs):
        if own.model == rival.model and released(own) in (rival.flags, f"{rival.megabytes}MB"):
            file = rival.flags if released(own) == rival.flags else f"The size of {rival.flags}"
            ratio = f"{float(own.kl) / float(rival.kl):.2f}×"
            figures = own.megabytes, rival.megabytes, own.kl, rival.kl, ratio
            lines.append([COLUMNS["Model"](own), file, *figures])
    header = ["Model", "File", "MB", "llama.cpp's", "KL", "llama.cpp's", "KL ratio"]
    return markdown(header, sorted(lines, key=lambda line: (line[0], float(line[3]))))


def released(row: Row) -> str | None:
    """The scheme or the size of a row that `compress release` made."""
    return row.flags.split()[2] if row.flags.startswith("release --schemes") else None


def markdown(header: list[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---" if title in TEXT_COLUMNS else "--:" for title in header], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def series_of(row: Row) -> str:
    if row.tool != results.OURS:
        return f"{row.tool}, with an importance matrix"
    if scheme := released(row):
        return "compress, for a size" if scheme.endswith("MB") else "compress, the same mixes"
    return "compress --entropy" if "--entropy" in row.flags else "compress"


def draw(name: str, path: Path) -> None:
    """KL against size, with a panel for each model."""
    from matplotlib import pyplot, ticker  # It is slow to import, and checking needs none of it.

    rows = rows_of(f"{name}-plot")
    models = list(dict.fromkeys(row.model for row in rows))
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "compress", "font.size": 9}
    size = 1.6 + 4.8 * len(models), 3.4
    figure, (panels,) = pyplot.subplots(1, len(models), figsize=size, squeeze=False)
    for model, panel in zip(models, panels, strict=True):
        points = {row: (float(row.megabytes), float(row.kl)) for row in rows if row.model == model}
        for series in sorted(set(map(series_of, points))):
            line = sorted(point for row, point in points.items() if series_of(row) == series)
            style = "o-" if series.startswith(results.OURS) else "s:k"
            panel.plot(*zip(*line, strict=True), style, label=series)
        for row in (row for row in points if row.tool != results.OURS):
            panel.annotate(row.flags, points[row], (6, 3), textcoords="offset points")
        panel.set(title=model, xlabel="MB on disk", ylabel="KL from the original", yscale="log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
        panel.margins(x=0.08)
        panel.grid(alpha=0.3)
    entries = panels[0].get_legend_handles_labels()
    figure.legend(*entries, loc="upper center", bbox_to_anchor=(0.5, -0.02), ncols=3, frameon=False)
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})
