"""Runs of `verify` on settings whose true quality is known. Run this file for docs/export.md."""

import numpy as np

from visual_depth.core.savings import Goal
from visual_depth.core.schedules.gate import has_regressed, looks
from visual_depth.core.subsets import weak_subsets
from visual_depth.stats.noninferiority import AlphaShare, QualityTarget, Totals, is_confirmed

IMAGES, ACCURACY, WEEKS = 200, 0.8, 52


def scores(rng, kept, won, images=IMAGES):
    """A setting gets this share of all the images right that base gets wrong, and loses enough to keep its share."""
    base, luck = rng.random(images) < ACCURACY, rng.random(images)
    return np.where(base, luck < kept - won / ACCURACY, luck < won / (1 - ACCURACY)) * 1.0, base * 1.0


def gate(rng, kept, won, confidence=0.95):
    """The verdict of one run, and the images that it took."""
    own, base = scores(rng, kept, won)
    goal = Goal(QualityTarget(0.95, confidence))
    for n in looks(IMAGES):
        if has_regressed(totals := Totals(own[:n], base[:n], 1, n, n), {}, goal):
            return "regressed", n
        if is_confirmed(totals, [AlphaShare(1)], goal.target):
            return "confirmed", n
    return "undecided", IMAGES


def rates(kept, won, trials, confidence=0.95):
    rng = np.random.default_rng(0)
    verdicts, sizes = zip(*(gate(rng, kept, won, confidence) for _ in range(trials)), strict=True)
    return {name: verdicts.count(name) / trials for name in ("confirmed", "regressed")} | {"images": np.median(sizes)}


def years_with_a_false_alarm(kept, won, years, confidence):
    rng = np.random.default_rng(0)
    return np.mean(
        [any(gate(rng, kept, won, confidence)[0] == "regressed" for _ in range(WEEKS)) for _ in range(years)]
    )


def studies_that_name_a_good_subset(subsets, trials):
    """Every subset keeps just the bar, on 100 images."""
    rng, target = np.random.default_rng(0), QualityTarget(0.95, 0.95)
    drawn = (
        {str(n): Totals(*scores(rng, 0.95, 0.04, 100), 1, 100, 100) for n in range(subsets)} for _ in range(trials)
    )
    return np.mean([bool(weak_subsets(each, target)) for each in drawn])


if __name__ == "__main__":
    for kept, won in ((1, 0), (1, 0.04), (0.95, 0), (0.95, 0.04), (0.8, 0), (0.8, 0.02), (0.8, 0.04), (0.8, 0.08)):
        print(kept, won, rates(kept, won, 2000), "at 0.999:", rates(kept, won, 500, 0.999), flush=True)
    for kept, confidence in ((1, 0.95), (0.95, 0.95), (0.95, 0.999)):
        print(kept, confidence, "years with a false alarm:", years_with_a_false_alarm(kept, 0.04, 100, confidence))
    print("a good subset of 20 is named:", studies_that_name_a_good_subset(20, 1000))
