"""The race keeps its promise, and its economy, in simulation."""

import numpy as np
import pytest
from scipy import stats

from decisions import simulated_races as races


@pytest.mark.parametrize(
    ("kind", "world"),
    [(races.agreement, races.just_under), (races.accuracy, races.falling), (races.shared_images, races.not_monotone)],
)
def test_a_user_who_looks_after_every_round_and_grows_the_study_seldom_sees_a_bad_setting_confirmed(kind, world):
    assert 30 * races.broken(kind, world, [150, 400], 30) <= stats.binom.ppf(0.99, 30, 0.05)


def test_a_race_that_bet_on_the_images_that_chose_its_favourite_would_break_it(monkeypatch):
    monkeypatch.setattr(races.Race, "next_stake", lambda race: races.AlphaShare(0.6))
    assert races.broken(races.agreement, races.just_under, [150], 30) > 0.15


@pytest.mark.parametrize("world", [races.falling, races.not_monotone])
def test_it_finds_most_of_the_saving_for_a_quarter_of_the_grids_work(world):
    saving, work = races.efficiency(races.agreement, world, 500, 12)
    assert saving >= 0.9 and work <= 0.25


def test_a_setting_that_changes_no_reply_is_confirmed_within_90_images():
    assert np.max(races.images_to_confirm(0.5, 10)) <= 90
