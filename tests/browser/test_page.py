"""The report's page, in headless Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from kvstore import report
from kvstore.replay import results
from kvstore.replay.results import Spread

from ..support import call, run, weka
from ..test_report import NAME, command, level, named, result

CHARTS = "frontier", "cache_sources", "ttft", "dram"
QUIET = "--disable-gpu", "--disable-quic", "--disable-background-networking"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a page, which may raise no error, open no dialog and ask for nothing else."""
    page, trouble = browser.new_page(offline=True), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
    page.on("request", lambda asked: asked.is_navigation_request() or trouble.append(asked.url))

    def show(folder):
        page.goto((folder / "report.html").as_uri())
        page.wait_for_function(
            "() => [...document.querySelectorAll('.charts div[id]')].every(c => c.data)"
        )
        return page

    yield show
    page.close()
    assert not trouble


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def test_a_real_replay_shows_its_answer_and_then_four_charts(show, tmp_path):
    options = "--concurrency", "1,4", "--duration", "60", "--pool-size", "1GiB,4GiB"
    session = weka(*(call(2 * turn, range(50 * turn)) for turn in range(1, 20)))
    (tmp_path / "t.json").write_text(json.dumps(session))
    assert run("kvstore", "replay", tmp_path, *options, "--out", tmp_path).returncode == 0
    saved, page = results.load(tmp_path), show(tmp_path)
    assert (
        texts(page, "#answer p") == saved.answer and page.get_by_text("Times are modelled").count()
    )
    answer = page.locator("#answer").bounding_box()
    for chart in CHARTS:
        assert page.locator(f"#{chart}").bounding_box()["y"] > answer["y"] + answer["height"]
    assert page.locator("#frontier .point").count() == len(saved.runs) == 4
    assert page.locator("#ttft path.box").count() == 4
    assert page.locator("#dram .point").count() == 2 * len(saved.curve) == 8
    drawn = page.evaluate("cache_sources.data.find(bars => bars.name == 'recomputed').x")
    assert drawn == [each.tokens_from["recompute"] / each.input_tokens for each in saved.runs]
    page.set_viewport_size({"width": 400, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 400")


def test_what_is_unknown_says_so(show, tmp_path):
    blind = {"hbm": None, "dram": None, "recompute": None, "unknown": 100}
    nothing = {"input_tokens": 0, "tokens_from": {}, "ttft_s": Spread(), "records": []}
    runs = [
        level("a", 1, None, None, blind),
        level("b", 1, None, None, {"hbm": 0, "dram": 10, "disk": 20, "tape": 70, "recompute": 0}),
        level("b", 2, None, None, valid=False, failures={"timeout": 5}, **nothing),
    ]
    report.write(result(*runs), tmp_path)
    page = show(tmp_path)
    legend = ["from DRAM", "from disk", "source unknown", "from tape"]
    assert texts(page, "#cache_sources .legendtext") == legend
    rows = [[t.strip() for t in texts(page, f"#levels tr:nth-child({n}) td")] for n in (2, 3, 4)]
    assert rows[0][-4:] == ["unknown", "unknown", "100.0%", "unknown"]
    assert rows[1][-4:] == ["10.0%", "20.0%", "0.0%", "70.0%"] and set(rows[2][4:9]) == {"unknown"}
    assert not page.locator("#frontier, #dram").count() and len(texts(page, ".missing")) == 2
    assert "timeout: 5" in page.inner_text("#limits")


def test_names_stay_text_in_a_comparison(show, tmp_path):
    command(tmp_path, {"<b>one": named(NAME), "two": named("plain")})
    page, name = show(tmp_path / "out"), NAME.replace("\x1b", r"\x1b")
    assert texts(page, "#frontier .legendtext") == [name, "plain"]
    assert f"from {name}" in texts(page, "#cache_sources .legendtext")
    assert any(name in tick for tick in texts(page, "#cache_sources .ytick"))
    assert texts(page, "#dram .legendtext")[0].startswith("<b>one")
    page.evaluate("Plotly.Fx.hover('frontier', [{curveNumber: 0, pointNumber: 1}])")
    assert name in page.text_content("#frontier .hovertext")
    assert "<b>one" in page.inner_text("h1") and "live.url" in page.inner_text("#differences")
    assert not page.locator("img, a").count()
