"""A real study's report, used with real keys at a desktop's width and a phone's."""

import base64
import csv
import os
import shutil
from contextlib import chdir

import pytest
from playwright.sync_api import sync_playwright

from fake_server import FakeServer, shade_in
from in_process import make
from servers.helpers import config_for, questions

pytestmark = pytest.mark.slow
# The named setting loses more samples than the gallery shows, and the other setting loses different ones.
LOST, SAMPLES = range(0, 80, 5), 80


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    def fault(body, number):
        shade, side = shade_in(body)
        is_wrong = (side == 224 and shade in LOST) or (side == 208 and shade not in LOST)
        return {"message": {"content": "<b>no idea</b>"}} if is_wrong else None

    server, folder = FakeServer(), tmp_path_factory.mktemp("study")
    server.fault = fault
    rows = [row | {"subset": "small print" if n in LOST else "rest"} for n, row in enumerate(questions(SAMPLES))]
    with chdir(folder):
        methods, bar = [{"use": "Downscale", "longest_edge": [224, 208]}], {"retain": 0.6, "minimise": "tokens"}
        make(config_for(server, rows, methods, search=None, recommendation=bar), "report.html")
    server.close()
    return folder / "results" / "report.html"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(params=[1200, 375])
def page(browser, report, request):
    page = browser.new_page(viewport={"width": request.param, "height": 700})
    page.goto(report.as_uri())
    yield page
    page.close()


def tab_to(page, selector, most=40):
    for _ in range(most):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return page.locator(":focus")
    pytest.fail(f"the keyboard does not reach {selector}")


def is_in_view(page, element):
    box, view = element.bounding_box(), page.viewport_size
    return box["y"] < view["height"] and box["y"] + box["height"] > 0 and 0 <= box["x"] <= view["width"] - box["width"]


def test_the_answer_and_its_weak_subset_are_on_the_first_screen(page):
    answer = page.locator(".answers li")
    assert "Use Downscale(224)." in answer.inner_text() and "the subset 'small print'" in answer.inner_text()
    assert sum(answer.bounding_box()[key] for key in ("y", "height")) < 700


def test_the_keyboard_reaches_every_loss_of_the_named_setting(page):
    assert tab_to(page, "a[href^='#losses']").inner_text() == f"lost on {len(LOST)} of {SAMPLES}, won on 0"
    page.keyboard.press("Enter")
    reached = []
    for _ in LOST:
        tab_to(page, ".loss .enlarge", 2)
        loss = page.locator(".loss:focus-within")
        assert is_in_view(page, loss) and loss.locator("img").evaluate("image => image.naturalWidth") == 448
        reached.append(" ".join(loss.inner_text().split()))
    assert sorted(reached) == sorted(
        f"q{n} small print Question Which? Truth {n} Base scores 1.00 {n} The setting scores 0.00 <b>no idea</b>"
        for n in LOST
    )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    saved = base64.b64decode(page.locator("#changes [download]").get_attribute("href").partition(",")[2])
    rows = list(csv.DictReader(saved.decode("utf-8-sig").splitlines()))
    assert len(rows) == SAMPLES and {row["sample"] for row in rows[: len(LOST)]} == {f"q{n}" for n in LOST}


def test_nothing_moves_when_a_figure_is_enlarged_or_a_thumbnail_is_picked(page):
    def places(selector):
        return page.locator(selector).evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")

    page.locator("figure .enlarge").first.focus()
    before = places("#outputs h2")
    for key in ("Enter", "Escape"):
        page.keyboard.press(key)
        assert places("#outputs h2") == before and page.locator(".zoom[open]").count() == (key == "Enter")
    page.locator(".gallery summary").nth(3).focus()
    before = places(".gallery summary")
    page.keyboard.press("Enter")
    assert places(".gallery summary") == before and page.locator(".gallery > details").nth(3).locator("h4").is_visible()


def test_no_word_of_a_command_is_broken_and_the_menu_is_always_in_reach(page):
    lines = page.locator("#summary code").first.evaluate("""code => {
      const walker = document.createTreeWalker(code, NodeFilter.SHOW_TEXT), counts = [];
      while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\S+/g)) {
        const range = new Range();
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        counts.push(range.getClientRects().length);
      }
      return counts;
    }""")
    assert lines == [1] * 7
    page.locator("#provenance").scroll_into_view_if_needed()
    assert is_in_view(page, page.locator(".to-menu")) and not is_in_view(page, page.locator("#menu"))
    page.locator(".to-menu").click()
    assert is_in_view(page, page.locator("#menu"))
