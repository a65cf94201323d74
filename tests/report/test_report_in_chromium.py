import html
import json
import os
import re
import shutil
import subprocess

import pytest

from report.made_up_results import BEST, MARKUP, files, report_job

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
# The report allows no script, so this one looks at it from a page that frames it at two widths, and in the dark.
INSPECT = """
addEventListener("load", () => {
  const [page, phone, dark] = [...document.querySelectorAll("iframe")].map(frame => frame.contentDocument);
  const all = selector => [...page.querySelectorAll(selector)];
  const opened = () => all("details[open] h4").map(heading => heading.textContent);
  const atFirst = opened();
  all(".gallery summary")[2].click();
  const box = selector => page.querySelector(`details[open] ${selector}`).getBoundingClientRect();
  const zoom = phone.querySelector("figure .zoom"), width = () => zoom.querySelector("img").width;
  const [close, enlarge] = zoom.querySelectorAll("button"), outside = phone.querySelector("nav a"), widths = [width()];
  enlarge.focus();
  enlarge.click();
  widths.push(width());
  zoom.scrollTo(600, 100);
  const {left, right, top} = close.getBoundingClientRect(), focusedOnClose = phone.activeElement === close;
  outside.focus();
  const zoomed = [left > 0 && right < 375 && top >= 0, focusedOnClose, phone.activeElement !== outside];
  close.click();
  widths.push(width());
  zoomed.push(phone.activeElement === enlarge);
  phone.querySelector("details[open] .enlarge").click();
  widths.push(phone.querySelector(".zoom[open] img").width);
  phone.querySelector(".zoom[open] .close").click();
  phone.querySelector("#cuts summary").click();
  const focusable = element => (element.focus(), element.ownerDocument.activeElement === element);
  const scrolls = element => element.scrollWidth > element.clientWidth && element.checkVisibility();
  const brightness = colour => colour.match(/\\d+/g).slice(0, 3)
    .map((value, index) => [0.2126, 0.7152, 0.0722][index] * ((value / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part) => sum + part);
  const ground = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? ground(element.parentElement) : brightness(colour);
  };
  const contrast = element => {
    const ratio = (brightness(getComputedStyle(element).color) + 0.05) / (ground(element) + 0.05);
    return Math.max(ratio, 1 / ratio);
  };
  const texts = root => [...root.querySelectorAll("body *")].filter(element => element.textContent.trim());
  document.body.textContent = JSON.stringify({
    format: page.querySelector("meta[name=visual-depth-format]").content,
    images: all("img").map(image => [image.src.slice(0, 11), image.naturalWidth]),
    links: all("[href]:not([download])").map(link => page.querySelector(link.getAttribute("href")) !== null),
    files: all("[download]").map(link => [link.download, link.protocol]),
    widths,
    zoomed,
    focusable: [...phone.querySelectorAll("figure .enlarge, summary")].every(focusable),
    scrolling: texts(phone).filter(scrolls).map(element => element.outerHTML.slice(0, 80)),
    grounds: [page, dark].map(root => ground(root.body)),
    contrasts: [page, dark].map(root => Math.min(...texts(root).map(contrast))),
    active: all("script, [onerror], link, iframe").length,
    texts: all(".text, h4, small").map(element => element.textContent),
    same: all("details[open] .same").map(mark => mark.parentElement.firstChild.textContent).slice(0, 1),
    atFirst,
    afterClick: opened(),
    beside: box(".zoom").right <= box("table").left && box("table").top < box(".zoom").bottom,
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
    report_job(root, files() | BEST).run()
    source = html.escape((root / "report.html").read_text(encoding="utf-8"))
    styles = ("width: 1200px", "width: 375px", "width: 1200px; color-scheme: dark")
    frames = "".join(f'<iframe style="{style}" srcdoc="{source}"></iframe>' for style in styles)
    framing = root / "framing.html"
    framing.write_text(f'<meta charset="utf-8"><script>{INSPECT}</script><body>{frames}', encoding="utf-8")
    command = [chromium, *FLAGS, f"--user-data-dir={root / 'profile'}", "--dump-dom", framing.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_the_file_stands_alone(seen):
    assert seen["format"] == "1"
    assert seen["images"][:6] == [["data:image/", width] for width in (*[1800] * 4, 152, 900)]
    assert seen["links"] == [True] * 15  # Eight sections, the menu, three in the summary, a disagreement, two figures.
    assert seen["files"] == [["controls.csv", "data:"]] * 2 + [["config.yaml", "data:"]]


def test_markup_in_outputs_and_names_stays_text(seen):
    assert seen["active"] == 0
    # Twelve captions, a sample's name and a claim's note; then two prompts in two places.
    assert seen["texts"].count(MARKUP) == 14
    assert sum(text.startswith(f"{MARKUP}\nChoices:") for text in seen["texts"]) == 4
    assert {f"Truth: {MARKUP}", f"~/{MARKUP}"} <= set(seen["texts"])


def test_picking_an_image_shows_its_outputs_beside_it(seen):
    assert seen["atFirst"] == ["p00", MARKUP]
    assert seen["afterClick"] == ["p02", MARKUP]
    assert seen["beside"]
    assert seen["same"] == ["cuts 4\N{EN DASH}6"]


def test_the_page_fits_a_desktop_and_a_phone(seen):
    assert seen["overflow"] == [0, 0]
    assert not seen["scrolling"]


def test_a_figure_or_an_image_opens_large_enough_to_read_and_closes(seen):
    fitted, full, fitted_again, image = seen["widths"]
    assert fitted == fitted_again < 375 and (full, image) == (1200, 900)


def test_the_keyboard_reaches_all_that_opens_and_stays_inside_what_is_open(seen):
    assert seen["focusable"] and seen["zoomed"] == [True] * 4


def test_all_text_is_readable_in_light_and_dark(seen):
    light, dark = seen["grounds"]
    assert light > 0.9 and dark < 0.05
    assert min(seen["contrasts"]) >= 4.5
