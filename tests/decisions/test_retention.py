import numpy as np
import pytest
from scipy import stats

from decisions.simulated_cuts import (
    JUST_UNDER,
    KINDS,
    PROMISE,
    RISING,
    TRUE_CUT,
    agreement,
    anywhere,
    assess,
    confirmed_cuts,
    confirmed_while_growing,
    outcomes_of_advice,
)
from visual_depth.stats.promise import POWER, Promise, Totals, fewest_images, samples_needed


def matching(matches, n):
    return Totals((np.arange(n) < matches).astype(float)[:, None], np.ones(n), 1, n)


@pytest.mark.parametrize("chances", [1, 50])
@pytest.mark.parametrize(("matches", "n"), [(8, 8), (59, 59), (90, 100), (480, 500)])
def test_the_bound_on_matches_is_clopper_pearsons(matches, n, chances):
    exact = stats.beta.ppf(0.05 / chances, matches, n - matches + 1)
    low = assess(matching(matches, n), Promise(0.95, 0.95, chances), seed=0).low[0]
    assert 1 - low == pytest.approx(1 - exact, rel=0.08)


def test_a_confidence_beyond_the_resamples_still_gets_its_exact_bound():
    assert assess(matching(40, 40), Promise(0.1, 1 - 1e-9), seed=0).low[0] == pytest.approx(1e-9 ** (1 / 40), abs=0.002)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n", [8, 40, 100, 300, 1000])
def test_quality_just_under_the_bar_is_seldom_confirmed(kind, n):
    broken = np.sum(confirmed_cuts(kind, n, JUST_UNDER, trials=200) < len(JUST_UNDER))
    # The true rate is close to 5%, so the count may pass it by chance.
    assert broken <= stats.binom.ppf(0.99, 200, 0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_ample_samples_confirm_a_cut_near_the_true_one(kind):
    cuts = confirmed_cuts(kind, 2000, RISING, trials=60)
    assert np.mean((cuts == TRUE_CUT) | (cuts == TRUE_CUT + 1)) >= 0.85


def test_a_bad_deeper_cut_rules_out_the_shallower_ones():
    totals = agreement(np.random.default_rng(0), 400, np.array([1, 1, 0.5, 1]))
    assert assess(totals, PROMISE, seed=0).confirmed_from == 3


def test_looking_again_breaks_the_promise_unless_looks_is_set():
    assert confirmed_while_growing(looks=5, trials=500) <= 0.05 < confirmed_while_growing(looks=1, trials=500)


def test_a_study_of_the_size_asked_for_mostly_confirms():
    outcomes = [each for n in (55, 150) for each in outcomes_of_advice(agreement, n, anywhere, trials=400)]
    given = [each for each in outcomes if each is not None]
    assert len(given) >= 60 and np.mean(given) >= 0.75


def test_the_size_asked_for_is_near_the_exact_answer():
    def power(n):
        """Of Clopper and Pearson's test, when the rate of failures is as uncertain as 2 in 120 leave it."""
        return stats.betabinom.cdf(stats.binom.ppf(0.05, n, 0.05) - 1, n, 2 + 1, 118)

    exact = next(n for n in range(130, 10_000, 10) if power(n) >= POWER)
    assert exact / 1.5 <= samples_needed(matching(118, 120), 0, PROMISE, seed=0) <= exact * 1.5


def test_no_size_is_named_on_few_images_or_at_the_bar():
    assert samples_needed(matching(49, 49), 0, PROMISE, seed=0) is None
    assert samples_needed(matching(285, 300), 0, PROMISE, seed=0) is None


def test_the_fewest_images_that_can_confirm():
    assert fewest_images(PROMISE) == 59
    assert [assess(matching(n, n), PROMISE, seed=0).confirmed_from for n in (54, 64)] == [1, 0]
