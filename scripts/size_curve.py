"""Draws KL against size from a table of points, and measures the points that lack figures.

    pip install matplotlib
    python scripts/size_curve.py docs/figures/targets.csv --calib c4.jsonl --text wikitext2.txt

A row has a model, a series, and either the flags of `compress run` or a GGUF file. Flags that this
script does not know go to every run.
"""

import argparse
import csv
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib import pyplot, ticker

import compress

Point = dict[str, str]


def measure(point: Point, flags: list[str], text: str, windows: int) -> None:
    with TemporaryDirectory() as folder:
        subject = point["made by"]
        if not subject.endswith(".gguf"):
            command = ["compress", "run", point["model"], "-o", folder, *flags]
            subprocess.run([sys.executable, "-m", *command, *shlex.split(subject)], check=True)
            subject = folder
        (score,) = compress.evaluate(
            subject, baseline=point["model"], text=text, windows=windows
        ).models
    point |= {"MB": f"{score.weight_bytes / 1e6:.1f}", "KL": f"{score.kl:.3g}"}


def draw(points: list[Point], path: Path) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "compress", "font.size": 9}
    models = list(dict.fromkeys(point["model"] for point in points))
    figure, panels = pyplot.subplots(
        1, len(models), figsize=(6.4 * len(models), 3.4), squeeze=False
    )
    for model, panel in zip(models, panels[0], strict=True):
        own = [point for point in points if point["model"] == model]
        for series in dict.fromkeys(point["series"] for point in own):
            pairs = sorted((float(p["MB"]), float(p["KL"])) for p in own if p["series"] == series)
            is_curve = all(
                not point["made by"].endswith(".gguf") for point in own if point["series"] == series
            )
            panel.plot(*zip(*pairs, strict=True), "o-" if is_curve else "s", label=series)
        for point in (point for point in own if point["made by"].endswith(".gguf")):
            place = float(point["MB"]), float(point["KL"])
            panel.annotate(
                Path(point["made by"]).stem, place, (-7, -3), textcoords="offset points", ha="right"
            )
        panel.set(title=model, xlabel="MB on disk", ylabel="KL from the original", yscale="log")
        panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter(ticker.NullFormatter())
        panel.grid(alpha=0.3)
        panel.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, frameon=False, columnspacing=1
        )
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--text")
    parser.add_argument("--windows", type=int, default=32)
    options, flags = parser.parse_known_args()
    points = list(csv.DictReader(options.table.read_text().splitlines()))
    for point in (point for point in points if not point["KL"]):
        measure(point, flags, options.text, options.windows)
        with options.table.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(point), lineterminator="\n")
            writer.writeheader()
            writer.writerows(points)
    draw(points, options.table.with_suffix(".svg"))


if __name__ == "__main__":
    main()
