import html
import re

import pytest

from report.made_up_results import ADVICE, ALL_TASKS, LAYERS, MODEL, files, letter_mass, report_job
from visual_depth.figures.captions import CAPTIONS
from visual_depth.report import gallery
from visual_depth.report.claims import STATEMENTS
from visual_depth.stages import report
from visual_depth.verdicts.claims.table import STATISTICS

RECOMMENDATION, CONTROLS = "tables/recommendation.parquet", "tables/controls.parquet"


def sections(root, stored, **settings):
    """Each section's words, by its id, in the page's order."""
    report.run(report_job(root, stored, **settings))
    page = (root / "report.html").read_text(encoding="utf-8")
    return {
        name: " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())
        for name, body in re.findall(r'<section id="(\w+)">(.*?)</section>', page, re.DOTALL)
    }


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return sections(tmp_path_factory.mktemp("results"), files())


def test_the_recommendation_comes_first_in_plain_words(page):
    assert list(page) == ["recommendation", "claims", "figures", "outputs", "prompts", "provenance"]
    text = page["recommendation"]
    assert "with 97.5% confidence, it keeps 90% of base's quality" in text
    assert "For all tasks, drop the image tokens after layer 4 of 6." in text
    assert "It saves at least 21% of the FLOPs, 33% of the key/value cache." in text
    assert "photos no 4 confirmed 98.7% 95.1% 21% \N{EN DASH} 33% 20 2 41.2% 5 99.5%" in text


def test_an_unconfirmed_cut_is_not_advised(tmp_path):
    doubt = {"confirmed": False, "n_needed": 1200, "note": "Too few samples."}
    stored = files() | {RECOMMENDATION: ("recommendation", [ADVICE | doubt, ALL_TASKS | doubt])}
    text = sections(tmp_path, stored)["recommendation"]
    assert "For all tasks, no cut is confirmed. The best estimate is" in text
    assert "4 unconfirmed" in text
    assert "20 about 1,200 needed" in text
    assert "Too few samples." in text


def test_the_full_depth_is_not_called_a_cut(tmp_path):
    rows = [ALL_TASKS | {"adapted": True}, ALL_TASKS | {"cut": LAYERS, "confirmed": False}]
    text = sections(tmp_path, files() | {RECOMMENDATION: ("recommendation", rows)})["recommendation"]
    assert text.index("keep the image tokens in all 6 layers") < text.index("With adapters, drop the image")
    assert "6 uncut" in text


@pytest.mark.parametrize(
    ("path", "kind", "row", "warned"),
    [
        (CONTROLS, "controls", letter_mass(0.04, control="base"), True),
        (CONTROLS, "controls", letter_mass(0.5, control="base"), False),
        (CONTROLS, "controls", letter_mass(0.04, control="no_image"), False),
        ("tables/truncation.parquet", "truncation", letter_mass(0.04), True),
        ("tables/truncation.parquet", "truncation", letter_mass(0.04, cut=0), False),
    ],
)
def test_only_a_low_letter_mass_of_base_is_warned_of(tmp_path, path, kind, row, warned):
    text = sections(tmp_path, files() | {path: (kind, [row])})["recommendation"]
    assert ("may be noise" in text) == (f"On shapes, {MODEL} puts only 4.0%" in text) == warned


def test_disagreements_with_the_paper_are_named(page):
    summary = page["claims"].partition("Claim Model Verdict")[0]
    assert "1 supported, 1 contradicted, 1 inconclusive." in summary
    assert f"deeper cut than a single token. Contradicted on {MODEL}." in summary
    assert "settles early" not in summary
    assert "contradicted -0.200 -0.300 to -0.100 20" in page["claims"]


def test_figures_follow_the_study_and_missing_stages_are_named(page):
    text = page["figures"]
    assert text.index(CAPTIONS["geometry"]) < text.index(CAPTIONS["truncation"])
    assert CAPTIONS["recovery"] not in text
    assert "took part in them: recovery." in text


def test_cuts_with_one_text_share_a_line(page):
    text = page["outputs"].replace("\N{EN DASH}", "-")
    assert "cuts 2-3 A cat. cuts 4-6 A dog. base A dog. no image A man." in text
    assert "letter cut 0 B cut 3 A cut 6 B base B" in text
    assert "cuts 3, 6 (B) yes" in text


def test_prompts_and_provenance(page):
    assert "photos Describe it." in page["prompts"]
    assert "idefics3 6 float32 \N{EN DASH}" in page["provenance"]
    assert "photos folder \N{EN DASH} f00d" in page["provenance"]
    assert re.search(r"polars \d", page["provenance"])


def test_samples_beyond_the_first_are_never_decoded(tmp_path):
    stored = files()
    for row in stored["samples/photos/evaluation.parquet"][1][gallery.SAMPLES_SHOWN :]:
        row["images"] = [b"not an image"]
    shown = re.findall(r"\bp\d+\b", sections(tmp_path, stored)["outputs"])
    assert shown == [f"p{index}" for index in range(gallery.SAMPLES_SHOWN)]


def test_a_study_of_geometry_alone(tmp_path):
    stored = {path: file for path, file in files().items() if file[0] in ("model", "samples", "claims")}
    page = sections(tmp_path, stored | {RECOMMENDATION: ("recommendation", [])}, stages=["geometry"])
    assert "There is none" in page["recommendation"]
    assert page["outputs"].endswith("it needs the truncation stage.")
    assert "Describe it." in page["prompts"]


def test_every_claim_that_is_tested_has_a_statement():
    assert [*STATEMENTS] == [*(test.__name__ for test in STATISTICS), "across_models"]
