"""The manual agrees with the code, and its links lead somewhere."""

import re

import numpy as np
import pytest
from PIL import Image
from polars.testing import assert_frame_equal

import visual_depth
from docs import write_study
from docs.write_references import references
from visual_depth.config.files import BUNDLE
from visual_depth.paper.decoding import pooled_variation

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


@pytest.mark.slow
def test_the_published_results_are_sound_and_are_what_the_manual_says():
    assert not write_study.unsound()
    for path, text in write_study.pages().items():
        assert path.read_text() == text, f"{path.name} is outdated: run `make study`"


@pytest.mark.slow
@pytest.mark.parametrize("pack", write_study.OF_THE_CLAIMS, ids=lambda pack: pack.name)
def test_the_claims_are_judged_on_the_values_that_their_study_stored(pack):
    stored, judged = write_study.table(pack, "claims"), write_study.judged(pack)
    columns = ["model", "claim", "dataset", "value", "n"]  # A pack keeps the intervals of the release that made it.
    assert_frame_equal(stored.select(columns), judged.select(columns), check_dtypes=False)


@pytest.mark.slow
@pytest.mark.parametrize("pack", [write_study.PILOT, write_study.DISTILLATION], ids=lambda pack: pack.name)
def test_the_decoding_figure_draws_the_value_on_which_its_claim_is_judged(pack):
    for row in write_study.judged(pack).filter(claim="decoding_stabilises").to_dicts():
        drawn = pooled_variation(write_study.table(pack, "decoding").filter(model=row["model"]))
        before, after = (drawn.filter(adapted=adapted)["cv"].mean() for adapted in (False, True))
        assert before - after == pytest.approx(row["value"], abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", write_study.DRAWINGS)
def test_each_published_figure_is_drawn_from_the_published_results(name):
    drawn, saved = (
        np.asarray(each.convert("L"), int)
        for each in (write_study.picture(name), Image.open(BUNDLE / f"docs/figures/{name}.png"))
    )
    assert drawn.shape == saved.shape and (abs(drawn - saved) > 64).sum() < 20, "run `make study`"
