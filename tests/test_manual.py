"""The manual agrees with the code, and its links lead somewhere."""

import re

import pytest

import visual_depth
from docs.write_references import references
from visual_depth.config.files import BUNDLE

PAGES = [BUNDLE / "README.md", *sorted(BUNDLE.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_generated_references_are_current():
    for path, text in references().items():
        assert path.read_text() == text, f"{path.name} is outdated: run `python docs/write_references.py`"


def test_the_python_reference_has_every_public_name():
    page = (BUNDLE / "docs/python-reference.md").read_text()
    assert set(visual_depth.__all__) <= set(re.findall(r"`(\w+)[(`]", page))
    assert all(hasattr(visual_depth, name) for name in re.findall(r"^(?:## |- )`(\w+)[(`]", page, re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert {page.name for page in PAGES[1:]} <= set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
