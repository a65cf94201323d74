"""The error rates of the quality gate, and of naming a subset, by simulation."""

import pytest

from decisions.simulated_gates import rates, studies_that_name_a_good_subset


@pytest.mark.parametrize("won", [0, 0.04])
def test_a_setting_that_keeps_just_the_bar_passes(won):
    assert rates(0.95, won, 200)["regressed"] <= 0.05


@pytest.mark.parametrize("won", [0, 0.02])
def test_a_setting_that_keeps_80_percent_fails_within_200_images(won):
    found = rates(0.8, won, 200)
    assert found["regressed"] >= 0.9 and found["images"] < 150


def test_subsets_that_keep_the_bar_are_seldom_named_however_many_they_are():
    assert studies_that_name_a_good_subset(20, 200) <= 0.05
