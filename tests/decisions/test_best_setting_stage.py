import numpy as np
import pytest

from decisions.made_up_study import Study
from visual_depth.core.savings import series_of

ANY, OURS = ("short", "any engine"), ("short", "visual-depth")


def resolution(scale):
    return {"use": "Resolution", "scale": scale}


def fastv(share):
    return {"use": "FastV", "share": share}


def both(scale, share):
    return {"use": "Then", "first": resolution(scale), "second": fastv(share)}


def with_base(root, truth=None, n=400):
    study = Study(root, n)
    study.setting("short", "base", {"use": "base"}, 0, 1.0, truth, control="base")
    return study


def test_quality_is_the_share_of_bases_score_against_the_truth(tmp_path):
    right = (np.arange(400) < 300) * 1.0
    study = with_base(tmp_path, right)
    # Agreement with base would rank these the other way round.
    study.setting("short", "Resolution(0.5)", resolution(0.5), 0.5, 0.2, right * (np.arange(400) > 2))
    study.setting("short", "Resolution(0.25)", resolution(0.25), 0.8, 1.0, right / 2)
    study.setting("short", "Resolution(0.5)+FastV(0.5)", both(0.5, 0.5), 0.6, 0.2, right)
    rows = study.best()
    expected = {"setting": "Resolution(0.5)", "retained": 0.99, "against": "truth", "n": 400, "recommended": False}
    assert expected.items() <= rows[ANY].items() and rows[ANY]["confirmed"]
    assert (rows[OURS]["method"], rows[OURS]["latency_saved"], rows[OURS]["recommended"]) == ("Then", 0.6, True)
    assert study.best(retain=0.4)[ANY]["setting"] == "Resolution(0.25)"


def test_change_nothing_says_where_the_time_goes(tmp_path):
    study = with_base(tmp_path)
    study.setting("short", "FastV(0.5)", fastv(0.5), 0.01, 1.0)
    row = study.best()[OURS]
    assert row["setting"] is None and row["note"].startswith("Change nothing.")
    assert (
        "1,000 ms a reply, the vision tower takes 60%, the processor and the prefill 30% and decoding 10%"
        in row["note"]
    )


def test_a_base_that_scores_nothing_confirms_nothing(tmp_path):
    study = with_base(tmp_path, truth=0.0)
    study.setting("short", "FastV(0.5)", fastv(0.5), 0.5, 1.0, 0.0)
    row = study.best()[OURS]
    assert (row["confirmed"], row["retained"]) == (False, None) and "Base scores 0" in row["note"]


def test_subsets_count_by_their_size(tmp_path):
    study = with_base(tmp_path, n=2800)
    study.setting("short", "FastV(0.5)", fastv(0.5), 0.5, (np.arange(2800) % 28 != 0) * 1.0)
    subsets = np.resize(["common", "rare"], 2800)
    study.drawn("short", subsets, subset_sizes={"common": 2000, "rare": 18_000})
    assert study.best()[OURS]["recommended"]
    study.drawn("short", subsets, subset_sizes={"common": 18_000, "rare": 2000})
    assert "keeps 93.6%" in study.best()[OURS]["note"]


def test_a_metric_of_the_users_scores_the_settings(tmp_path):
    (tmp_path / "mine.py").write_text("def starts(text, references):\n    return text[0] == references[0][0]\n")
    study = Study(tmp_path, 100)
    study.setting("short", "base", {"use": "base"}, 0, 1.0, control="base", text="yes", base_text="yes")
    study.setting("short", "FastV(0.5)", fastv(0.5), 0.5, 0.0, text="yeah", base_text="yes")
    assert not study.best()[OURS]["confirmed"]
    assert study.best(metric=f"{tmp_path}/mine.py:starts")[OURS]["confirmed"]


@pytest.mark.parametrize(
    ("entries", "series"),
    [
        ([fastv(0.5), resolution(0.5), fastv(0.1), both(0.5, 0.5)], [0, 1, 0, 3]),
        ([both(0.5, 0.5), both(0.25, 0.5)], [0, 0]),
        ([both(0.5, 0.5), both(0.5, 0.1)], [0, 0]),
        ([both(0.5, 0.5), both(0.25, 0.1)], [0, 0]),
        ([both(0.5, 0.5), both(0.5, 0.1), both(0.25, 0.5), both(0.25, 0.1)], [0, 0, 2, 2]),
        ([both(0.5, 0.5), both(0.5, 0.5) | {"second": {"use": "Cut", "layer": 3}}], [0, 1]),
    ],
)
def test_settings_are_tested_in_series(entries, series):
    names = series_of([(entry, False) for entry in entries])
    assert [names.index(name) for name in names] == series
