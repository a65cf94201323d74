import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from decisions.simulated_cuts import (
    JUST_UNDER,
    KINDS,
    RISING,
    TARGET,
    TRUE_CUT,
    agreement,
    anywhere,
    confirmed_cuts,
    confirmed_from,
    confirmed_while_growing,
    confirmed_while_questions_are_added,
    outcomes_of_advice,
    totals_of,
)
from visual_depth.stats.noninferiority import (
    BETS,
    MIX,
    AlphaShare,
    QualityTarget,
    Totals,
    fewest_images,
    is_confirmed,
    least_kept,
    most_kept,
    samples_needed,
)

WHOLE = [AlphaShare(1)]


def matching(matches, n):
    return totals_of((np.arange(n) < matches).astype(float)[:, None], np.ones(n))[0]


@pytest.mark.parametrize("share", [1, 0.02])
@pytest.mark.parametrize(("matches", "n"), [(8, 8), (59, 59), (90, 100), (480, 500)])
def test_the_bound_is_where_the_wealth_meets_the_goal_and_under_the_one_for_a_single_look(matches, n, share):
    low = least_kept(matching(matches, n), [AlphaShare(share)], TARGET)
    wealth = sum(
        mix * (1 + bet * (1 / low - 1)) ** matches * (1 - bet) ** (n - matches)
        for bet, mix in zip(BETS, MIX, strict=True)
    )
    assert math.log(share * wealth) == pytest.approx(math.log(20), abs=0.03)
    assert low < stats.beta.ppf(0.05 * share, matches, n - matches + 1)


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0.01, 1)), min_size=1, max_size=60), st.floats(0.3, 1))
def test_the_bounds_hold_the_estimate_and_the_lower_one_decides(scores, retain):
    kept, base = np.array(scores).T
    totals, target = Totals(kept, base, 1, len(kept), len(kept)), QualityTarget(retain, 0.95)
    low = least_kept(totals, WHOLE, target)
    assert low <= totals.retained <= most_kept(totals, 1, target) * (1 + 1e-9)
    assert (low >= retain) == is_confirmed(totals, WHOLE, target)


def test_a_share_of_alpha_gains_nothing_from_the_images_before_it():
    assert is_confirmed(matching(79, 79), [AlphaShare(1, 12)], TARGET)
    assert not is_confirmed(matching(78, 78), [AlphaShare(1, 12)], TARGET)


@pytest.mark.parametrize("kind", KINDS)
def test_quality_just_under_the_bar_is_seldom_confirmed_however_often_it_is_looked_at(kind):
    assert np.mean(confirmed_cuts(kind, 300, JUST_UNDER, trials=60) < len(JUST_UNDER)) <= 0.05
    # The true rate is close to 5%, so the count may pass it by chance.
    assert 150 * confirmed_while_growing(kind, 150) <= stats.binom.ppf(0.99, 150, 0.05)


def test_nor_while_images_gain_questions():
    assert confirmed_while_questions_are_added(150) <= 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_ample_samples_confirm_a_cut_near_the_true_one(kind):
    cuts = confirmed_cuts(kind, 2000, RISING, trials=40)
    assert np.mean((cuts == TRUE_CUT) | (cuts == TRUE_CUT + 1)) >= 0.85


def test_a_bad_deeper_cut_rules_out_the_shallower_ones():
    assert confirmed_from(agreement(np.random.default_rng(0), 400, np.array([1, 1, 0.5, 1]))) == 3


def test_a_study_that_grows_to_the_size_asked_for_mostly_confirms():
    outcomes = [each for n in (55, 150) for each in outcomes_of_advice(agreement, n, anywhere, trials=200)]
    assert len(outcomes) >= 40 and np.mean(outcomes) >= 0.6


def test_no_size_is_named_on_few_images_or_at_the_bar():
    assert samples_needed(matching(49, 49), WHOLE, TARGET, seed=0) is None
    assert samples_needed(matching(285, 300), WHOLE, TARGET, seed=0) is None


def test_the_fewest_images_that_can_confirm():
    assert fewest_images(TARGET) == 67
    assert [confirmed_from([matching(n, n)]) for n in (66, 67)] == [1, 0]
