"""A release's model card, with its plot of size against KL."""

import math
from html import escape
from pathlib import Path

from compress.checkpoint.report import CARD
from compress.eval.charts import Axis
from compress.exporters import Exporter
from compress.exporters.card import model_card
from compress.exporters.origin import Origin
from compress.publishing.record import Entry, Record

PLOT = "size-against-kl.svg"
WIDTH, HEIGHT = 640, 380
LEFT, RIGHT, TOP, BOTTOM = 72, 80, 20, 52
LEAST_KL = 1e-9  # A logarithmic axis has no zero.
STYLE = (
    "text{font:13px sans-serif;fill:#333;text-anchor:middle}"
    ".tick{text-anchor:end}.label{text-anchor:start}"
    "path{stroke:#ddd;fill:none}polyline{stroke:#2a6fdb;fill:none}circle{fill:#2a6fdb}"
)


def write_card(record: Record, exporter: Exporter, repo: str | None, folder: Path) -> None:
    """Writes the card and the plot. The commands fetch from `repo`, or else run in the folder."""
    labels = [entry.label for entry in record.entries]
    usual = record.entries[labels.index(usual_label(labels, exporter))]
    usage = exporter.release_usage(usual.path, usual.label, repo, record.files)
    sections = [record.table().markdown(), f"![Size against KL divergence]({PLOT})"]
    origin = Origin(record.origin, record.metadata, sampling={}, scheme=None)
    (folder / CARD).write_text(model_card(origin, exporter.name, usage, sections), "utf-8")
    (folder / PLOT).write_text(plot(record.entries), "utf-8")


def usual_label(labels: list[str], exporter: Exporter) -> str:
    """The variant that the commands name: the format's usual one, or else the middle one."""
    usual = exporter.label(exporter.schemes[0])
    return usual if usual in labels else labels[len(labels) // 2]


def plot(entries: list[Entry]) -> str:
    """An SVG image of the variants' KL against their sizes."""
    unit, name = (1e9, "GB") if entries[-1].nbytes >= 1e9 else (1e6, "MB")
    points = {
        e.label: (e.nbytes / unit, max(LEAST_KL, e.accuracy.kl)) for e in entries if e.accuracy
    }
    sizes, losses = zip(*points.values(), strict=True)
    x, y = Axis.linear(sizes), Axis.logarithmic(losses)
    x = Axis([tick for tick in x.ticks if tick + x.ticks[1] > 0.96 * min(sizes)])
    right, base = WIDTH - RIGHT, HEIGHT - BOTTOM

    def place(size: float, kl: float) -> tuple[float, float]:
        across = LEFT + x.position(size) * (right - LEFT)
        return round(across, 1), round(base - y.position(kl) * (base - TOP), 1)

    parts = [f"<style>{STYLE}</style>", f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for tick in y.ticks:
        up, text = place(0, tick)[1], f"{tick:.{max(0, round(-math.log10(tick)))}f}"
        parts.append(f'<path d="M{LEFT} {up}H{right}"/>')
        parts.append(f'<text class="tick" x="{LEFT - 6}" y="{up + 4}">{text}</text>')
    parts += [f'<text x="{place(t, 1)[0]}" y="{base + 20}">{t:g}</text>' for t in x.ticks]
    parts.append(f'<text x="{(LEFT + right) / 2}" y="{HEIGHT - 10}">Size in {name}</text>')
    parts.append(f'<text transform="translate(14 {(TOP + base) / 2}) rotate(-90)">KL</text>')
    places = {label: place(*point) for label, point in points.items()}
    parts.append(f'<polyline points="{" ".join(f"{a},{b}" for a, b in places.values())}"/>')
    for label, (across, up) in places.items():
        parts.append(f'<circle cx="{across}" cy="{up}" r="4"/>')
        parts.append(f'<text class="label" x="{across + 8}" y="{up - 4}">{escape(label)}</text>')
    frame = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>\n' + "\n".join(parts) + "\n</svg>\n"
