import base64
import csv
import html
import re
import shlex
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from report.made_up_results import (
    ADVICE,
    ALL_TASKS,
    BEST,
    INVOCATION,
    LAYERS,
    MARKUP,
    MODEL,
    PROVENANCE,
    SETTINGS,
    files,
    letter_mass,
    outputs,
    report_job,
)
from visual_depth.config.sections import Scoring
from visual_depth.core.stored_answer import cut_for_all_tasks
from visual_depth.names import COMMAND_VARIABLE
from visual_depth.paper.claims.table import STATISTICS
from visual_depth.paper.stages import FIGURES
from visual_depth.report import gallery
from visual_depth.report.claims import CLAIMS
from visual_depth.report.page import Invocation

RECOMMENDATION, CONTROLS = "tables/recommendation.parquet", "tables/controls.parquet"
PHOTOS = f"scores/truncation/{MODEL}/photos.parquet"


def sections(root, stored, **settings):
    """Each section's words, by its id, in the page's order."""
    report_job(root, stored, **settings).run()
    page = (root / "report.html").read_text(encoding="utf-8")
    return {
        name: " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())
        for name, body in re.findall(r'<section id="(\w+)">(.*?)</section>', page, re.DOTALL)
    }


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return sections(tmp_path_factory.mktemp("results"), files())


def test_one_line_for_each_dataset_comes_first_and_the_confirmed_before_the_rest(tmp_path):
    page = sections(tmp_path, files() | BEST, stages=["truncation", "methods"], pairs=SETTINGS["pairs"][::-1])
    assert list(page) == ["summary", "checks", "claims", "cuts", "figures", "outputs", "prompts", "provenance"]
    assert page["summary"].startswith(
        f"Summary photos with {MODEL} : Use FastV(0.25), which runs in visual-depth's runtime. It saves 21% of the "
        f"time, and keeps 99% of the quality. shapes with {MODEL} : Keep base. No saving was tried."
    )
    photos = page["summary"].rpartition(f"shapes with {MODEL}")[0]
    assert "Cut(4)" not in photos and page["summary"].count("Keep base") == 1
    assert "What it does Of the image tokens, 25% stay after layer 2" in photos
    assert "What it saves It saves 21% of the time (5% to 50%) and 21% of the FLOPs." in photos
    assert "What is guaranteed It keeps at least 90% of base's quality, with 97.5% confidence." in photos
    command = shlex.split(photos.partition("To export it ")[2])
    assert command == [
        "visual-depth",
        "export",
        str(tmp_path),
        "best-photos",
        "--best",
        f"--model={MODEL}",
        "--dataset=photos",
    ]


def test_with_several_models_each_export_gets_a_folder_of_its_own(tmp_path):
    other = {"models/other.parquet": ("model", [{"model": "other", "family": "idefics3", "layers": LAYERS}])}
    page = sections(tmp_path, files() | BEST | other, stages=["truncation", "methods"])
    assert shlex.join([f"best-{MODEL}-photos", "--best"]) in page["summary"]


def test_a_study_of_the_paper_leads_with_its_verdicts(page):
    assert list(page)[:2] == ["claims", "summary"]


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"latency_saved": 0.2, "latency_saved_low": 0.1, "latency_saved_high": 0.3}, "Use Cut(4)"),
        ({}, "Keep base. Cut(4) keeps the quality, but is not shown to be faster."),
        ({"confirmed": False}, "Keep base. The best estimate, Cut(4), is not confirmed."),
        ({"confirmed": False, "cut": LAYERS}, "Keep base. No cut is confirmed."),
    ],
)
def test_without_methods_the_summary_gives_the_cut(tmp_path, changes, said):
    page = sections(tmp_path, files() | {RECOMMENDATION: ("recommendation", [ADVICE | changes, ALL_TASKS | changes])})
    assert said in page["summary"]
    assert ("--cut 4 --no-adapter" in page["summary"]) == ("export" in page["summary"]) == ("Use" in said)
    assert ("A cat. cut 4 same as base A dog. cuts 5" in page["outputs"]) == ("Cut(4)" in said)


def test_an_unconfirmed_cut_guarantees_nothing_and_says_why(tmp_path):
    changes = {"confirmed": False, "cut": 0, "outcome": "withheld", "explanation": "Raise `minutes` now."}
    page = sections(tmp_path, files() | {RECOMMENDATION: ("recommendation", [ADVICE | changes, ALL_TASKS | changes])})
    assert "dropped before the language model, which never sees the image." in page["summary"]
    assert "Nothing yet. It is not shown to keep at least 90% of base's quality." in page["summary"]
    assert "Raise minutes now." in page["summary"]


@pytest.mark.parametrize("cut", [4, LAYERS])
def test_the_headline_of_a_withheld_cut_names_the_failed_check_and_no_estimate(cut):
    row = ALL_TASKS | {"confirmed": False, "cut": cut, "outcome": "withheld", "note": "Raise `max_new_tokens`."}
    headline, _ = cut_for_all_tasks(row, LAYERS)
    assert headline == "For all tasks, no cut is confirmed. Raise `max_new_tokens`."


def test_the_cuts_are_given_with_their_evidence(page):
    assert "For all tasks, drop the image tokens after layer 4 of 6." in page["cuts"]
    assert (
        "photos 4 confirmed 98.7% at least 95.1% 21%" in page["cuts"] and "2 keeps 41.2% 5 keeps 99.5%" in page["cuts"]
    )


def test_the_full_depth_is_not_called_a_cut(tmp_path):
    rows = [ALL_TASKS | {"adapted": True}, ALL_TASKS | {"cut": LAYERS, "confirmed": False}]
    text = sections(tmp_path, files() | {RECOMMENDATION: ("recommendation", rows)})["cuts"]
    assert text.index("For all tasks, no cut is confirmed.") < text.index("With adapters, drop the image")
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
    text = sections(tmp_path, files() | {path: (kind, [row])})["checks"]
    assert ("may be noise" in text) == (f"On shapes, {MODEL} puts only 4.0%" in text) == warned


def test_disagreements_with_the_paper_are_named(page):
    summary = page["claims"].partition("The geometry of")[0]
    assert "1 supported, 1 contradicted, 0 inconclusive. Not run: 1 of the 3 claims." in summary
    assert f"deeper cut than a single token. Contradicted on {MODEL}." in summary
    assert summary.count("Contradicted on") == 1
    assert f"contradicted {MODEL} -0.200 (-0.300 to -0.100) 20 samples of photos" in page["claims"]


def test_a_claim_states_its_bar_and_links_to_its_figure_if_that_was_drawn(page):
    assert "by over 0.02 of the depth. See the truncation figure." in page["claims"]
    assert "raise agreement with base by more than 0.02. This run drew no recovery figure." in page["claims"]


def test_claims_that_could_not_be_tested_are_set_apart(page):
    tested, untested = page["claims"].split("The claims that were not run (1)")
    assert CLAIMS["recovery"].statement in untested and CLAIMS["recovery"].statement not in tested


def test_a_model_that_ran_none_of_the_papers_stages_gets_no_verdicts(tmp_path):
    kind, rows = files()["tables/claims.parquet"]
    idle = [row | {"model": "served", "verdict": "inconclusive", "ran": False} for row in rows]
    text = sections(tmp_path, files() | {"tables/claims.parquet": (kind, rows + idle)})["claims"]
    assert "1 supported, 1 contradicted, 0 inconclusive." in text and "served" not in text


def test_lengths_and_warnings_of_every_stage_are_shown(tmp_path, page):
    stored, noted = files(), {"lengths": "64 to 320 image tokens a sample", "warnings": ["the truths: too long"]}
    rows = stored[PHOTOS][1]
    stored[PHOTOS] = stored[PHOTOS.replace("truncation", "decoding")] = ("scores", rows, noted)
    stored[PHOTOS.replace("truncation", "substitution")] = ("scores", rows, {"lengths": "64 image tokens a sample"})
    text = sections(tmp_path, stored)["checks"]
    assert f"Doubt the scores of {MODEL} on photos. In truncation, decoding, the truths: too long" in text
    assert "photos (truncation, decoding) : 64 to 320 image tokens a sample." in text
    assert "photos (substitution) : 64 image tokens a sample." in text
    assert page["checks"] == "Checks Scoring gave no warning."


def saved(root, name):
    """The text of a file that the page offers."""
    link = re.search(rf'download="{name}" href="data:[\w/]+;base64,([^"]*)"', (root / "report.html").read_text("utf-8"))
    return base64.b64decode(link[1]).decode("utf-8-sig")


def test_a_figures_tables_can_be_saved_and_names_stay_text_in_a_spreadsheet(tmp_path):
    rows = [letter_mass(-0.25, model="=1+1", dataset='猫, "a"', control="no_image")]
    sections(tmp_path, files() | {CONTROLS: ("controls", rows)})
    (row,) = csv.DictReader(saved(tmp_path, "controls.csv").splitlines())
    assert (row["model"], row["dataset"], row["mean"]) == ("'=1+1", '猫, "a"', "-0.25")


def test_a_table_too_large_for_the_page_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("visual_depth.report.table_formats.LARGEST_DOWNLOAD_BYTES", 10)
    assert "tables/controls.parquet in the results folder" in sections(tmp_path, files())["figures"]


def test_figures_follow_the_study_and_missing_stages_are_named(page):
    text = page["figures"]
    assert text.index(FIGURES["geometry"].caption) < text.index(FIGURES["truncation"].caption)
    assert FIGURES["recovery"].caption not in text
    assert "took part in them: recovery." in text
    assert text.count("A font is missing.") == 1


def test_cuts_with_one_text_share_a_line(page):
    text = page["outputs"].replace("\N{EN DASH}", "-")
    assert "cuts 2-3 A cat. cut 4 same as base A dog. cuts 5-6 same as base A dog. base A dog. no image A man." in text
    assert "letter cut 0 same as base B cut 3 A cut 6 same as base B base B" in text
    assert "cuts 3, 6 same as base (B) yes" in text


def test_chains_adapters_and_prunings_are_shown_with_their_prompts(tmp_path):
    def rows(form, by_cut, base, **columns):
        return [row | columns for row in outputs("shapes", MARKUP, form, by_cut, base=base)]

    chain = rows("chain", {3: "Look."}, "Look.", section="summary") + rows("chain", {3: "A"}, "B", section="conclusion")
    adapted = rows("letter", {3: "A"}, "B", adapted=False) + rows("letter", {3: "B"}, "B", adapted=True)[:1]
    pruned = rows("letter", {3: "A"}, "B", method="cut") + rows("letter", {3: "B", 4: "B"}, "B", method="fastv")[:2]
    more = {"reasoning": chain + rows("letter", {3: "direct"}, "B"), "recovery": adapted, "cost": pruned}
    stored = files() | {f"scores/{stage}/{MODEL}/shapes.parquet": ("scores", each) for stage, each in more.items()}
    page = sections(tmp_path, stored)
    text = page["outputs"].replace("\N{EN DASH}", "-")
    assert "reasoning chain cut 3 Summary: Look. Conclusion: A base Summary: Look. Conclusion: B" in text
    assert "cuts with adapters, letter cut 3 same as base B base B" in text
    assert "pruning, letter FastV at the cost of cuts 3-4 same as base B base B" in text
    assert "direct" not in text
    for prompt in ("A. no B. yes Answer with the letter.", "(B) yes Answer with the option's", "After <SUMMARY>"):
        assert prompt in text and prompt in page["prompts"]


def test_a_study_of_methods_alone_shows_each_settings_reply_and_ranks_by_them(tmp_path):
    def rows(name, **said):
        *each, base = outputs("photos", name, "caption", dict(enumerate(said.values())), base="A dog.")
        labels = ({"cut": None, "method": method, "setting": f"{method}(0.5)"} for method in said)
        return [*(row | label for row, label in zip(each, labels, strict=True)), base]

    scores = rows("p00", DART="A dog.", FastV="A dog.") + rows("p01", DART="A cat.", FastV="A dog.", Pool="A cat.")
    stored = {path: file for path, file in files().items() if file[0] != "scores"}
    text = sections(tmp_path, stored | {PHOTOS.replace("truncation", "methods"): ("scores", scores)})["outputs"]
    assert re.findall(r"(p\d+) Loss (\S+),", text) == [("p01", "0.67"), ("p00", "0.00")]
    assert "methods DART(0.5), Pool(0.5) A cat. every other setting same as base A dog. base A dog." in text
    assert "methods every setting same as base A dog. base A dog." in text


def test_the_recommended_setting_is_never_folded_into_the_others(tmp_path):
    *each, base = outputs("photos", "p00", "caption", {0: "A dog.", 1: "A dog."}, base="A dog.")
    rows = [
        row | {"cut": None, "setting": label} for row, label in zip(each, ("Pool(0.5)", "FastV(0.25)"), strict=True)
    ]
    scores = {PHOTOS.replace("truncation", "methods"): ("scores", [*rows, base])}
    page = sections(tmp_path, files() | BEST | scores | {RECOMMENDATION: ("recommendation", [])}, stages=["methods"])
    assert "methods FastV(0.25) same as base A dog. every other setting same as base" in page["outputs"]
    assert list(page)[:3] == ["summary", "checks", "figures"]


def test_the_worst_losses_come_first_and_only_they_are_decoded(tmp_path):
    def scored(name, base, *cuts):
        rows = outputs("photos", name, "caption", dict.fromkeys(range(len(cuts)), "A cat."), base="A dog.", no_image="")
        return [row | {"semantic_similarity_truth": score} for row, score in zip(rows, (*cuts, base, 0), strict=True)]

    # p00 scores least, but so does base. p01 gains. The others lose a hundredth for each of their number.
    rows = scored("p00", 0.1, 0.1, 0.1) + scored("p01", 0.2, 0.9, 0.9)
    rows += [row for index in range(2, 20) for row in scored(f"p{index:02}", 0.9, 0.9, 0.9 - index / 50)]
    adapted = [row | {"adapted": True} for row in scored("p01", 0.2, 0.9)]
    stored = files() | {PHOTOS: ("scores", rows), PHOTOS.replace("truncation", "recovery"): ("scores", adapted)}
    # The one sample that has adapters' replies takes the last place.
    expected = [(f"p{index:02}", f"{index / 100:.2f}") for index in range(19, 20 - gallery.SAMPLES_SHOWN, -1)]
    expected.append(("p01", "-0.70"))
    for row in stored["samples/photos/evaluation.parquet"][1]:
        row["images"] = row["images"] if row["sample"] in dict(expected) else [b"not an image"]
    text = sections(tmp_path, stored)["outputs"]
    assert re.findall(r"(p\d+) Loss (\S+), scored against the truth", text) == expected


def test_without_a_truth_the_loss_is_disagreement_with_base(page):
    assert "p00 Loss 0.57, scored against base" in page["outputs"]  # Four of seven cuts differ.


def test_provenance_gives_the_date_seed_command_and_config(tmp_path):
    before = datetime.now(UTC).replace(second=0, microsecond=0)
    text = sections(tmp_path, files())["provenance"]
    written = datetime.strptime(re.search(r"written on (.*?) UTC", text)[1], "%Y-%m-%d at %H:%M").replace(tzinfo=UTC)
    assert before <= written <= datetime.now(UTC)
    assert "The seed is 7." in text and INVOCATION.command in text
    assert yaml.safe_load(saved(tmp_path, "config.yaml")) == INVOCATION.config


def test_the_command_and_config_do_not_name_the_home_folder(monkeypatch):
    monkeypatch.setenv(COMMAND_VARIABLE, f"visual-depth run --config {Path.home()}/my.yaml")
    invocation = Invocation.of_this_process(Scoring(embedder=f"{Path.home()}/a{Path.home()}/b"))
    assert invocation.command == "visual-depth run --config ~/my.yaml"
    assert invocation.config == {"embedder": f"~/a{Path.home()}/b"}


def test_provenance_has_fingerprints_and_the_versions_that_made_the_replies_but_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.setitem(PROVENANCE["datasets"]["photos"], "source", f"{Path.home()}/photos")
    shard = f"generations/truncation/{MODEL}/photos/0.parquet"
    made = {"packages": {"torch": "3.0"}, "made_with": [{"torch": "1.0"}, {"torch": "2.0"}], "code": {"Python": "3"}}
    stored = files() | {shard: ("generations", [], made)}
    stored[PHOTOS] += ({"inputs": {shard: ""}, "embedder": "mini at f00d"},)
    page = sections(tmp_path, stored)
    assert "photos System prompt Be brief. Describe it." in page["prompts"]
    assert "Fingerprint beef Family idefics3 Layers 6 Dtype float32" in page["provenance"]
    assert "Format folder Source ~/photos Fingerprint f00d" in page["provenance"]
    assert page["provenance"].endswith("torch: 1.0 and 2.0; Python: 3. The sentence embedder was mini at f00d.")


def test_a_study_of_geometry_alone(tmp_path):
    stored = {path: file for path, file in files().items() if file[0] in ("model", "samples", "claims")}
    page = sections(tmp_path, stored | {RECOMMENDATION: ("recommendation", [])}, stages=["geometry"])
    assert "No saving was tried." in page["summary"] and "cuts" not in page
    assert page["outputs"].endswith("such as methods or truncation.")
    assert "Describe it." in page["prompts"]
    assert "Letter" in page["prompts"] and "Index and answer" not in page["prompts"]


def test_every_claim_that_is_tested_has_a_statement_and_a_figure():
    assert {wording.figure for wording in CLAIMS.values()} <= FIGURES.keys()
    assert [*CLAIMS] == [*(test.__name__ for test in STATISTICS), "across_models"]
