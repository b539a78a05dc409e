"""`mplan explain --html`, in Chromium. MPLAN_SCREENSHOTS names a folder for a picture of each page."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from support.product import explain, sets

SMALL = ["llama2-7b", *sets({"parallel.tensor": 2, "parallel.pipeline": 4, "parallel.virtual_stages": 2})]
SMALL += sets({"train.global_batch": 16})
HUGE = ["llama2-70b", *sets({"cluster.nodes": 2048, "parallel.tensor": 8, "parallel.pipeline": 16})]
HUGE += sets({"parallel.virtual_stages": 5, "train.global_batch": 16384})
RUNS = {"small": SMALL, "huge": HUGE, "one-gpu": ["demo"], "experts": ["mixtral-8x7b"]}
RUNS["too-large"] = ["llama2-70b", "--set=cluster.nodes=2", "--set=parallel.schedule=zero-bubble"]

# The share of a canvas that has been painted.
PAINTED = """canvas => {
  const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let painted = 0;
  for (let i = 3; i < data.length; i += 4) painted += data[i] > 0;
  return painted / (data.length / 4);
}"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium or google-chrome")
    with sync_playwright() as playwright:
        # The browser's own services get no network either.
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def show(browser, tmp_path):
    """Opens a config's page. The test fails if the page logs anything, or asks for anything but itself."""
    path = tmp_path / "run.html"
    page = browser.new_page(viewport={"width": 1140, "height": 900})
    messages, requests = [], []
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(error.message))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(*config):
        report = explain(*config, "--html", path)
        page.goto(path.as_uri())
        return page, report

    yield open_page
    page.close()
    assert messages == []
    assert requests == [path.as_uri()]


@pytest.mark.parametrize("name", RUNS)
def test_the_page_shows_the_run(show, name):
    page, report = show(*RUNS[name])
    if folder := os.environ.get("MPLAN_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)
    assert f"{report['tokens_per_s']:,.0f}" in page.inner_text("#figures")
    assert "Predicted step" in page.inner_text("#figures")
    assert report["advice"].replace("`", "") in page.inner_text("#advice")
    assert page.eval_on_selector("#timeline", PAINTED) > 0.4
    assert page.eval_on_selector("#memory", PAINTED) > 0.1
    assert page.eval_on_selector("#ranks", PAINTED) > min(0.2, report["world_size"] / 100)
    assert page.evaluate("document.documentElement.scrollWidth") <= 1140
    assert page.evaluate("document.documentElement.scrollHeight") < 2200

    # What is live never exceeds what was allocated, and at its peak comes near it.
    for stage in json.loads(page.text_content("#data"))["stages"]:
        kept = stage["arena_bytes"] - stage["activation_bytes"]
        assert kept <= min(stage["live_bytes"]) < max(stage["live_bytes"]) <= stage["arena_bytes"]
    # The demo's arena is mostly workspaces, which hold nothing between ops.
    assert name == "one-gpu" or max(stage["live_bytes"]) > 0.7 * stage["arena_bytes"]


def test_any_of_16384_ranks_can_be_picked(show):
    page, _ = show(*HUGE)
    page.fill("#rank", "16383")
    page.select_option("#axis", label="tensor rank")
    assert "GPU 7 of node 2047, pipeline 15, tensor 7, data 127" in page.inner_text("#ranks-note")
    assert "8 ranks within one node" in page.inner_text("#ranks-note")
    page.select_option("#axis", label="pipeline rank")
    page.click("#ranks", position={"x": 2, "y": 2})
    assert page.inner_text("#ranks-note").startswith("Rank 0 is")
    assert "16 ranks on 16 nodes" in page.inner_text("#ranks-note")


def test_the_timeline_zooms_and_names_its_blocks(show):
    page, _ = show(*SMALL)
    page.hover("#timeline", position={"x": 68, "y": 10})
    assert "Pipeline rank 0: stage 0 forward, micro-batch 0" in page.inner_text("#timeline-note")
    page.hover("#timeline", position={"x": 68, "y": 120})
    assert page.inner_text("#timeline-note").startswith("Pipeline rank 3: stage 7 gather weights")
    page.fill("#zoom", "1")
    page.fill("#pan", "0.5")
    page.hover("#timeline", position={"x": 68, "y": 10})
    assert "micro-batch 0" not in page.inner_text("#timeline-note")
    first = page.inner_text("#memory-legend")
    page.select_option("#memory-rank", "3")
    assert page.inner_text("#memory-legend") != first


def test_a_long_step_opens_on_a_part_that_can_be_read(show):
    page, _ = show("llama2-70b")
    assert page.eval_on_selector("#overview", PAINTED) > 0.4
    page.hover("#timeline", position={"x": 72, "y": 10})
    assert re.search("micro-batch 0: .* is exposed communication", page.inner_text("#timeline-note"))
    page.click("#overview", position={"x": 580, "y": 5})
    assert float(page.input_value("#pan")) == pytest.approx(0.5, abs=0.01)


def test_the_page_has_the_exposed_communication_the_activations_and_the_error(show):
    page, report = show("mixtral-8x7b")
    for stage in json.loads(page.text_content("#data"))["stages"]:
        times = stage["time"]["activities"]
        within_blocks = sum(call[4] for call in stage["calls"]) / 1e6
        assert 0.9 * times["expert"] < within_blocks <= 1.01 * stage["time"]["communication_seconds"]
    kept = report["memory"]["kept_bytes"] / 2**30
    assert f"backward pass {kept:.1f} GiB" in page.inner_text("#memory-note")
    assert "the experts' scratch" in page.inner_text("#memory-note")
    assert "±10%" in page.inner_text("#figures")
    assert "several GPUs" in page.inner_text("#error-note")


def test_a_card_that_nothing_is_fitted_to_has_a_larger_error(show):
    page, _ = show("llama2-7b", "--set=cluster.profile=dgx-b200")
    assert "±35%" in page.inner_text("#figures")


def test_a_name_that_holds_html_stays_text(show, tmp_path):
    name = "<img src=x onerror=alert(1)><b>{{data}}&amp;"
    path = "</script><!--<script><b>bold</b>"
    config = tmp_path / f"{name}.toml"
    config.write_text(f"extends = 'demo'\ndata.paths = ['{path}']\n")
    page, _ = show(config)
    assert page.inner_text("h1") == name
    assert page.title().startswith(name)
    assert path in page.inner_text("#summary")
    assert page.locator("img, b").count() == 0
    assert page.locator("script").count() == 2
