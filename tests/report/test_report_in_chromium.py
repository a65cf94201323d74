import html
import json
import os
import re
import shutil
import subprocess

import pytest

from report.made_up_results import MARKUP, files, report_job
from visual_depth.stages import report

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]
# The report allows no script, so this one looks at it from a page that frames it at two widths.
INSPECT = """
addEventListener("load", () => {
  const [page, phone] = [...document.querySelectorAll("iframe")].map(frame => frame.contentDocument);
  const all = selector => [...page.querySelectorAll(selector)];
  const opened = () => all("details[open] h4").map(heading => heading.textContent);
  const atFirst = opened();
  all("summary")[2].click();
  const box = selector => page.querySelector(`details[open] ${selector}`).getBoundingClientRect();
  document.body.textContent = JSON.stringify({
    format: page.querySelector("meta[name=visual-depth-format]").content,
    images: all("img").map(image => [image.src.slice(0, 11), image.naturalWidth]),
    links: all("[href]").map(link => page.querySelector(link.getAttribute("href")) !== null),
    active: all("script, [onerror], link, iframe").length,
    texts: all(".text, h4, small").map(element => element.textContent),
    same: all("details[open] .same th").map(label => label.textContent).slice(0, 2),
    atFirst,
    afterClick: opened(),
    beside: box("img").right <= box("table").left && box("table").top < box("img").bottom,
    overflow: [page, phone].map(({documentElement: root}) => root.scrollWidth - root.clientWidth),
  });
});
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    root = tmp_path_factory.mktemp("results")
    report.run(report_job(root, files()))
    source = html.escape((root / "report.html").read_text(encoding="utf-8"))
    frames = "".join(f'<iframe width="{width}" srcdoc="{source}"></iframe>' for width in (1200, 375))
    framing = root / "framing.html"
    framing.write_text(f'<meta charset="utf-8"><script>{INSPECT}</script><body>{frames}', encoding="utf-8")
    command = [chromium, *FLAGS, f"--user-data-dir={root / 'profile'}", "--dump-dom", framing.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_the_file_stands_alone(seen):
    assert seen["format"] == "1"
    assert seen["images"] == [["data:image/", 1800]] * 2 + [["data:image/", 480]] * 14
    assert seen["links"] == [True] * 6


def test_markup_in_outputs_and_names_stays_text(seen):
    assert seen["active"] == 0
    # Twelve captions, a sample's name, its prompt in two places, and a claim's note.
    assert seen["texts"].count(MARKUP) == 16
    assert {f"Truth: {MARKUP}", f"~/{MARKUP}"} <= set(seen["texts"])


def test_picking_an_image_shows_its_outputs_beside_it(seen):
    assert seen["atFirst"] == ["p0", MARKUP]
    assert seen["afterClick"] == ["p2", MARKUP]
    assert seen["beside"]
    assert seen["same"] == ["cuts 4\N{EN DASH}6", "base"]


def test_the_page_fits_a_desktop_and_a_phone(seen):
    assert seen["overflow"] == [0, 0]
