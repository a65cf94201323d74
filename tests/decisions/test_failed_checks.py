"""A failed check withholds the guarantee from settings and cuts alike, and too little evidence is called that."""

import numpy as np
import pytest

from decisions.made_up_study import Study
from decisions.test_best_setting import answers, brief

FASTV = {"use": "FastV", "share": 0.5}
SOUND = {"text": "4", "truth_": ["4"], "token_ids": [1], "new_tokens": 2}


def decided(root, task="short", n=400, base=(), blind=None, warning=None, kept=1.0, **settings):
    """The rows of a setting and of a cut that both keep this share."""
    rows = []
    for stage in ("methods", "truncation"):
        study, said = Study(root / stage, n), SOUND | dict(base)
        truths, score = said.pop("truth_"), said.pop("score", 1.0)
        own = score * (np.arange(n) < kept * n)
        if stage == "methods":
            study.setting(task, "base", {"use": "base"}, 0, 1.0, score, control="base", **said)
            study.setting(task, "FastV(0.5)", FASTV, 0.5, 1.0, own)
        else:
            study.base(stage, task, truth=score, **said)
            study.scores(stage, task, 1.0, own, cut=6)
        if blind is not None:
            study.scores(stage, task, 0.0, blind, control="no_image")
        for row in study.files[f"scores/{stage}/m/{task}", "scores"]:
            row["truth"] = truths
        study.warnings[f"scores/{stage}/m/{task}"] = [warning] * bool(warning)
        found = study.best(**settings)[task, "visual-depth"] if stage == "methods" else study.recommend(**settings)
        rows += [found] if stage == "methods" else [found[task, False], found["all tasks", False]]
    return rows


@pytest.mark.parametrize(
    ("invalid", "said"),
    [
        ({"blind": 0.97}, "does not need the image"),
        ({"base": {"text": "The chart shows four bars."}, "metric": "exact_match"}, "400 questions in a sentence"),
        (
            {"base": {"new_tokens": 1, "score": 0.9}},
            "cut off at 1 tokens, any thinking included; raise `max_new_tokens`",
        ),
        ({"task": "caption", "warning": "the embedder cannot read them"}, "The embedder cannot read them."),
        ({"task": "choice", "base": {"letter_mass": 0.1}}, "only 10% of its probability"),
    ],
)
def test_a_failed_check_withholds_the_guarantee(tmp_path, invalid, said):
    for row in decided(tmp_path, **invalid):
        assert (
            not row["confirmed"] and not row.get("recommended") and "No answer. " in row["note"] and said in row["note"]
        )


@pytest.mark.parametrize(
    "harmless",
    [
        {"blind": 0.5},
        {"base": {"new_tokens": 1}},  # It had given the right answer by then.
        {"base": {"new_tokens": 1, "score": 0.9, "logged_limit": True}},
        {"warning": "the embedder cannot read them"},  # It decides nothing here.
        {"task": "choice", "base": {"letter_mass": 0.9, "new_tokens": 1, "score": 0.9}},
    ],
)
def test_what_leaves_the_guarantee_whole_does_not(tmp_path, harmless):
    assert all(row["confirmed"] for row in decided(tmp_path, **harmless))


@pytest.mark.parametrize(
    ("n", "kept", "opening"), [(4, 0.25, "Too little"), (30, 0.9, "Too little"), (400, 0.5, "Change")]
)
def test_only_evidence_says_to_change_nothing(tmp_path, n, kept, opening):
    setting, cut, for_all = decided(tmp_path, n=n, kept=kept)
    assert setting["note"].startswith(opening) and cut["note"].startswith(opening) and opening in for_all["note"]


def test_on_a_few_samples_a_failed_check_is_not_the_headline(tmp_path):
    setting, cut, _ = decided(tmp_path, n=4, blind=1.0)
    assert all(row["note"].startswith("Too little") and "need the image" in row["note"] for row in (setting, cut))


def test_a_saving_in_time_counts_only_if_its_lower_end_does():
    _, ours = answers(("A()", 0.03, (0.12, -0.02, 0.26), 1))
    assert brief(ours) == (None, False, False) and "the timing cannot show" in ours["note"]
    _, ours = answers(("A()", 0.5, (0.4, 0.1, 0.7), 1), ("B()", 0.5, (0.3, 0.28, 0.32), 1))
    assert brief(ours) == ("B()", True, True)
