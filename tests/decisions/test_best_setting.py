from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from decisions.simulated_cuts import totals_of
from decisions.simulated_settings import TARGET, accuracy, agreement, labelled, outcomes
from visual_depth.core import verdict
from visual_depth.core.answer_table import answer_rows
from visual_depth.core.evidence import Coverage
from visual_depth.core.savings import Goal, Savings
from visual_depth.core.schedules.grid import Grid
from visual_depth.names import ANY_ENGINE, OUR_RUNTIME


def answers(*tried, n=1000, minimise="latency"):
    """Each of `tried` is a label, its savings in FLOPs and time (perhaps with an interval), and its matches."""
    savings = {}
    for label, flops, latency, _ in tried:
        method = label.partition("(")[0]
        place = ANY_ENGINE if method == "Res" else OUR_RUNTIME
        savings[label] = Savings(label, method, method, place, flops, *np.resize(latency, 3))
    kept = np.arange(n)[:, None] < np.round([n * each[-1] for each in tried])
    evidence = SimpleNamespace(
        savings=savings,
        totals=labelled(savings.values(), totals_of(kept.astype(float), np.ones(n))),
        quality=SimpleNamespace(metric="exact_match", against="truth", base_score=1, failures={}),
        costs=[{"setting": label, "flops_saved": 0} for label in ("base", *savings)],
        coverage=Coverage(n, n, None),
        embedder_warnings=(),
        was_busy=False,
        subsets=lambda label: {},
    )
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(verdict, "failed_checks", lambda *_: [])
        plain, ours = answer_rows(verdict.decide(evidence, Grid(Goal(TARGET, minimise))))
    assert (plain["runs_in"], ours["runs_in"]) == ("any engine", "visual-depth")
    return plain, ours


def brief(row):
    return row["setting"], row["confirmed"], row["recommended"]


@pytest.mark.slow
@pytest.mark.parametrize(("study", "world"), [(agreement, "all bad"), (accuracy, "falling")])
def test_ten_methods_of_six_settings_seldom_confirm_a_bad_one(study, world):
    broken, found = outcomes(study, world, n=300, trials=60)
    assert broken <= 0.05
    assert found >= 0.9 or world == "all bad"


def test_each_place_gets_its_cheapest_confirmed_setting():
    plain, ours = answers(
        ("Res(0.25)", 0.9, 0.8, 0.6),
        ("Res(0.75)", 0.3, 0.3, 1),
        ("Res(0.5)", 0.6, 0.5, 0.99),
        ("Prune(0.5)", 0.2, 0.1, 1),
        ("Both(0.5)", 0.7, 0.6, 0.98),
    )
    assert brief(plain) == ("Res(0.5)", True, False) and brief(ours) == ("Both(0.5)", True, True)
    assert (plain["method"], plain["retained"], plain["flops_saved"], plain["latency_saved"]) == ("Res", 0.99, 0.6, 0.5)
    assert 0.97 < plain["low"] < stats.beta.ppf(0.05 / 3, 990, 11)


def test_methods_share_the_error_rate_and_settings_do_not():
    def confirmed(labels):
        tried = [(label, 0.5, 0.5, 1) for label in labels]
        return answers(*tried, n=70)[1]["confirmed"]

    assert confirmed([f"A({index})" for index in range(6)])
    assert not confirmed(["A()", "B()", "C()"])


def test_minimise_chooses_between_time_and_flops():
    tried = ("A()", 0.7, 0.2, 1), ("B()", 0.4, 0.4, 1), ("Res()", 0.5, 0.3, 1)
    assert brief(answers(*tried)[1]) == ("B()", True, True)
    assert brief(answers(*tried, minimise="flops")[1]) == ("A()", True, True)


@pytest.mark.parametrize("minimise", ["latency", "flops"])
@pytest.mark.parametrize("latency_saved", [-0.2, 0, 0.02])
def test_a_setting_that_is_no_faster_is_never_named(minimise, latency_saved):
    for row in answers(("A()", 0.9, latency_saved, 1), ("Res()", 0.9, latency_saved, 1), minimise=minimise):
        assert brief(row) == (None, False, False) and row["note"].endswith("saves even 5% of base's time.")
        assert ("No setting for any engine" in row["note"]) == (row["runs_in"] == "any engine")


@pytest.mark.parametrize(("minimise", "flops_saved"), [("latency", 0.7), ("flops", 0.6)])
def test_our_runtime_must_earn_its_place(minimise, flops_saved):
    plain, ours = answers(("Res()", 0.6, 0.5, 1), ("Both()", flops_saved, 0.51, 1), minimise=minimise)
    assert brief(plain) == ("Res()", True, True) and brief(ours) == ("Both()", True, False)
    assert "no better than Res()" in ours["note"]


def test_a_bad_costlier_setting_rules_out_the_cheaper_ones():
    plain, ours = answers(("Res(0.75)", 0.3, 0.3, 0.8), ("Res(0.5)", 0.6, 0.6, 1))
    assert brief(plain) == (None, False, False) and "perhaps by luck" in plain["note"]
    assert "No setting for visual-depth's runtime was tried" in ours["note"]


def test_an_unconfirmed_setting_shows_no_bound_over_the_bar():
    plain, _ = answers(("Res(0.75)", 0.3, 0.3, 0.96), ("Res(0.5)", 0.6, 0.6, 1), n=100)
    assert brief(plain) == ("Res(0.5)", False, False) and plain["low"] < 0.95


def test_too_few_samples_give_an_estimate_that_is_not_recommended():
    plain, _ = answers(("Res(0.75)", 0.3, 0.3, 1), ("Res(0.5)", 0.6, 0.6, 1), n=20)
    assert brief(plain) == ("Res(0.5)", False, False) and plain["n_needed"] is None
    # With both settings sharing the error rate, 20 matches in 20 prove a little under 0.025 ** (1 / 20) = 83%.
    assert "67 images or more" in plain["note"] and "keeps 81%" in plain["note"]


def test_a_near_miss_says_how_many_samples_would_confirm_it():
    _, ours = answers(("A()", 0.5, 0.5, 1), ("B()", 0.1, 0.1, 0.5), ("C()", 0.1, 0.1, 0.5), n=60)
    assert brief(ours) == ("A()", False, False) and ours["n_needed"] >= 80


def test_when_nothing_keeps_enough_the_nearest_setting_is_described():
    plain, _ = answers(("Res(0.75)", 0.3, 0.25, 0.9), ("Res(0.5)", 0.6, 0.6, 0.7))
    assert brief(plain) == (None, False, False) and (plain["flops_saved"], plain["latency_saved"]) == (0, 0)
    assert "Res(0.75) saves 25% of the time (25% to 25%) and keeps 90.0%" in plain["note"]
    assert any(f"only that it keeps {share}%" in plain["note"] for share in (85, 86))
