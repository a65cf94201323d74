"""The intervals and the verdicts hold their error rates in simulation."""

import pytest

from decisions.simulated_claims import JUST_TRUE, contradicted, coverage


@pytest.mark.parametrize("mean", [0.05, 0.5, 0.95, 0.99])
@pytest.mark.parametrize("n", [8, 16, 60])
def test_intervals_on_matches_cover_the_true_mean(mean, n):
    assert coverage(mean, n, trials=500) >= 0.94


@pytest.mark.parametrize("make", JUST_TRUE)
def test_a_true_claim_of_several_parts_is_seldom_contradicted(make):
    assert contradicted(make, n=30, trials=40) <= 0.05
