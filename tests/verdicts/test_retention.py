import numpy as np
import pytest
from scipy import stats

from verdicts.simulated_cuts import JUST_UNDER, KINDS, RISING, TRUE_CUT, accuracy, agreement, confirmed_cuts
from visual_depth.verdicts.retention import Totals, assess, lower_bound, samples_needed


@pytest.mark.parametrize(("matches", "n"), [(8, 8), (59, 59), (90, 100), (480, 500)])
def test_the_bound_on_matches_is_clopper_pearsons(matches, n):
    totals = Totals((np.arange(n) < matches).astype(float)[:, None], np.ones(n), np.ones(n))
    exact = stats.beta.ppf(0.05, matches, n - matches + 1)
    assert 1 - lower_bound(totals, 0.95, seed=0)[0] == pytest.approx(1 - exact, rel=0.08)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [8, 40, 100, 300, 1500])
def test_quality_just_under_the_bar_is_seldom_confirmed(kind, n):
    assert np.mean(confirmed_cuts(kind, n, JUST_UNDER, trials=200) < len(JUST_UNDER)) <= 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_ample_samples_confirm_a_cut_near_the_true_one(kind):
    cuts = confirmed_cuts(kind, 2000, RISING, trials=100)
    assert np.mean(cuts < TRUE_CUT) <= 0.05
    assert np.mean((cuts == TRUE_CUT) | (cuts == TRUE_CUT + 1)) >= 0.85


@pytest.mark.parametrize("kind", [agreement, accuracy])
def test_the_samples_said_to_be_needed_mostly_suffice_and_a_third_do_not(kind):
    shares = np.array([0.985])
    needed = int(samples_needed(kind(np.random.default_rng(0), 50_000, shares), 0.95, 0.95)[0])
    assert np.mean(confirmed_cuts(kind, needed, shares, trials=200) == 0) > 0.7
    assert np.mean(confirmed_cuts(kind, needed // 3, shares, trials=200) == 0) < 0.6


def test_a_bad_deeper_cut_rules_out_the_shallower_ones():
    totals = agreement(np.random.default_rng(0), 400, np.array([1, 1, 0.5, 1]))
    assert assess(totals, 0.95, 0.95, seed=0).confirmed_from == 3


def test_choosing_and_confirming_images_are_apart_and_seeded():
    totals = Totals(np.zeros((40, 1)), np.arange(40.0), np.ones(40))
    choosing, confirming = (set(part.base) for part in totals.split(seed=0))
    assert (len(choosing), len(confirming), len(choosing | confirming)) == (10, 30, 40)
    assert choosing == set(totals.split(seed=0)[0].base) != set(totals.split(seed=1)[0].base)
