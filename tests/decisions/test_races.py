"""The race holds its error rate, and saves work, in simulation."""

import numpy as np
import pytest

from decisions import simulated_races as races


@pytest.mark.slow
def test_a_user_who_looks_after_every_round_and_grows_the_study_seldom_sees_a_bad_setting_confirmed():
    """At a true rate of 10%, these 150 races would pass once in a hundred seeds."""
    worlds = (
        (races.agreement, races.just_under),
        (races.accuracy, races.falling),
        (races.shared_images, races.just_under),
    )
    assert np.mean([races.broken(kind, world, [150, 400], 50) for kind, world in worlds]) <= 0.05


def test_a_race_that_bet_on_the_images_that_chose_its_leader_would_break_it(monkeypatch):
    monkeypatch.setattr(races.Race, "next_alpha", lambda race: races.AlphaShare(0.6))
    assert races.broken(races.agreement, races.just_under, [150], 30) > 0.15


@pytest.mark.parametrize("world", [races.falling, races.not_monotone])
def test_it_finds_most_of_the_saving_for_a_quarter_of_the_grids_work(world):
    saving, work = races.efficiency(races.agreement, world, 500, 12)
    assert saving >= 0.9 and work <= 0.25


def test_a_setting_that_changes_no_reply_is_confirmed_within_90_images():
    assert np.max(races.images_to_confirm(0.5, 10)) <= 90


def test_a_setting_gets_a_leaders_alpha_only_once_it_has_answered_the_images_that_were_seen():
    study = races.Study.drawn(np.random.default_rng(0), races.reshuffled, races.falling, 800)
    answered, leaders = {}, set()
    for race in study.rounds([800]):
        if race.leader and race.leader not in leaders:
            assert answered[race.leader] == max(answered.values())
            leaders.add(race.leader)
        answered = {label: trial.n for label, trial in race.trials.items()}
    assert len(leaders) > 2
