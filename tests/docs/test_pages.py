import re

import figures
import pages
import pytest
import results
import speeds

import compress
from compress.arch import FAMILIES

DOCS = results.ROOT / "docs"


@pytest.mark.parametrize("page", pages.pages(), ids=lambda page: page.name)
def test_a_page_agrees_with_the_results_and_the_code(page):
    text = page.read_text("utf-8")
    assert text == pages.regenerated(text), "Run scripts/pages.py."


def test_a_changed_figure_is_noticed():
    row = figures.rows_of("headline")[0]
    text = (results.ROOT / "README.md").read_text("utf-8").replace(f"| {row.kl} |", "| 0.001 |")
    assert text != pages.regenerated(text)


def test_every_table_of_the_results_is_on_a_page():
    shown = {
        part[2] for page in pages.pages() for part in pages.PART.finditer(page.read_text("utf-8"))
    }
    shown |= {f"{plot}-plot" for plot in figures.PLOTS}
    assert {name for row in results.read() for name in row.tables.split()} <= shown
    assert {speed.table for speed in speeds.read()} <= shown


def test_a_speed_is_the_median_of_its_turns_and_replaces_the_last_of_its_name(tmp_path):
    names, path = ("engines", "decode", "a peer", "tokens/s"), tmp_path / "speeds.csv"
    turns = [(10, 5), (30, 10), (20, 20)]
    speeds.report([speeds.Speed.measured(*names, each) for each in ([(1, 1)], turns)], path)
    (speed,) = speeds.read(path)
    assert "| decode | a peer | 20.0 tokens/s | 2.00× | 1.00 to 3.00 |" in figures.speed_table(
        [speed]
    )


def test_the_references_leave_nothing_out():
    documented = re.findall(r"^::: .*\.(\w+)$", (DOCS / "reference/api.md").read_text(), re.M)
    assert set(compress.__all__) <= set(documented)
    listed = re.findall(r"^\| `(\w+)` \| yes", (DOCS / "reference/families.md").read_text(), re.M)
    assert listed == sorted(FAMILIES)
