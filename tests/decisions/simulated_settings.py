"""Studies of 10 methods of 6 settings, whose true quality is known. Run this file for docs/statistics.md."""

import numpy as np

from decisions.simulated_cuts import totals_of
from visual_depth.core.savings import Goal, Savings
from visual_depth.core.schedules.grid import Grid
from visual_depth.names import ANY_ENGINE, OUR_RUNTIME
from visual_depth.stats.noninferiority import QualityTarget

TARGET = QualityTarget(retain=0.95, confidence=0.95)
METHODS, SAVED = 10, (0.1, 0.2, 0.3, 0.4, 0.5, 0.6)
# Each method's true shares of base's quality, from its costliest setting to its cheapest.
WORLDS = {
    "all bad": [0.949] * 6,
    "falling": [1, 0.99, 0.949, 0.949, 0.85, 0.6],
}
SETTINGS = [
    Savings(f"{method}({index})", str(method), str(method), OUR_RUNTIME if method else ANY_ENGINE, *[saved] * 4)
    for method in range(METHODS)
    for index, saved in enumerate(SAVED)
]


def _luck(rng, n):
    """A method's settings fail together, and apart from other methods', which gives luck the most chances."""
    return rng.random((n, METHODS)).repeat(len(SAVED), axis=1)


def agreement(rng, n, shares):
    return totals_of((_luck(rng, n) < shares).astype(float), np.ones(n))


def accuracy(rng, n, shares):
    """Base gets 70% right. A setting fixes 1% of answers, and spoils enough others to keep its share."""
    base, luck = rng.random((n, 1)) < 0.7, _luck(rng, n)
    kept = np.where(base, luck < shares - 0.01 / 0.7, luck < 0.01 / 0.3)
    return totals_of(kept.astype(float), base[:, 0].astype(float))


def labelled(settings, totals):
    return {setting.label: each for setting, each in zip(settings, totals, strict=True)}


def outcomes(study, world, n, trials):
    """How often any bad setting is confirmed, whether or not it is then picked, and how often a good one is."""
    rng, shares = np.random.default_rng(n), np.tile(WORLDS[world], METHODS)
    good = {setting for setting, share in zip(SETTINGS, shares, strict=True) if share >= TARGET.retain}
    studies = (Grid(Goal(TARGET)).test(SETTINGS, labelled(SETTINGS, study(rng, n, shares))) for _ in range(trials))
    confirmed = [{each.savings for each in assessed if each.passes} for assessed in studies]
    return np.mean([bool(each - good) for each in confirmed]), np.mean([bool(each & good) for each in confirmed])


if __name__ == "__main__":
    for study, sizes in ((agreement, (150, 300)), (accuracy, (300,))):
        for n in sizes:
            (bad, _), (falling, found) = (outcomes(study, world, n, 200) for world in WORLDS)
            print(f"| {study.__name__} | {n} | {bad:.1%} | {falling:.1%} | {found:.1%} |", flush=True)
