"""The HTML report, in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import compress
from compress.eval.records import Speed

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = "</title></svg><img src=x><script>document.title='run'</script>&amp;{name}"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, or in $CHROMIUM")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def path(report, tmp_path_factory):
    shown = report.model_copy(deep=True)
    original, model = shown.baseline, shown.models[0]
    original.name = model.name = model.generations.samples[0].model = shown.protocol.text = MARKUP
    model.layer_errors = {f"a.1.{MARKUP}": 0.5} | model.layer_errors
    for score, decode in ((original, 10), (model, 40)):
        figures = dict.fromkeys(Speed.model_fields, 1) | {"decode": decode}
        score.speed = [Speed(**figures | {"kv": None, "spread": dict.fromkeys(figures, (1, 1))})]
    compress.compare(shown, html=(path := tmp_path_factory.mktemp("page") / "report.html"))
    return path


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_the_page(scheme, width, browser, path, report):
    size = {"width": width, "height": 800}
    page = browser.new_page(color_scheme=scheme, viewport=size, offline=True)
    requests, messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto(path.as_uri())

    assert (requests, messages) == ([path.as_uri()], [])
    assert page.locator("img, script").count() == 0
    assert page.title() == f"{MARKUP}, compressed"
    assert MARKUP in page.locator("td").all_inner_texts()
    assert f"{report.models[0].kl:.4f}" in page.inner_text("main")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (paper == "rgb(255, 255, 255)") == (scheme == "light")

    sizes, speeds, layers = (
        [dot.bounding_box() for dot in chart.locator("circle").all()]
        for chart in page.locator("svg").all()
    )
    assert sizes[1]["x"] < sizes[0]["x"]
    assert sizes[1]["y"] < sizes[0]["y"]
    assert speeds[1]["x"] > speeds[0]["x"]
    assert len(layers) == 15
    assert min(layers, key=lambda dot: dot["y"]) is layers[0]
    assert all(0 < dot["x"] < width for dot in sizes + speeds + layers)
