"""Races of 10 methods of 6 settings, whose true quality is known. Run this file for docs/statistics.md."""

from typing import NamedTuple

import numpy as np

from visual_depth.core.schedules.race import Race
from visual_depth.stats.noninferiority import AlphaShare, QualityTarget, Totals, is_confirmed

TARGET = QualityTarget(retain=0.95, confidence=0.95)
METHODS, STEPS = 10, 6
LABELS = [f"{method}({step})" for method in range(METHODS) for step in range(STEPS)]
# Besides its settings, the grid asks base and three controls about every sample.
GRID_REQUESTS = len(LABELS) + 4


def savings_of(rng):
    """A method's settings save evenly more, up to a limit of its own."""
    return np.outer(rng.uniform(0.4, 0.9, METHODS), np.arange(1, STEPS + 1) / STEPS).ravel()


def just_under(rng):
    return np.full(len(LABELS), 0.949)


def falling(rng):
    """Each method holds for up to five settings, has one just under the bar, and then falls away."""
    steps = np.arange(STEPS) - rng.integers(1, STEPS, (METHODS, 1))
    return np.select([steps < -1, steps == -1, steps == 0, steps == 1], [1, 0.99, 0.949, 0.85], 0.6).ravel()


def not_monotone(rng):
    return rng.choice([1, 0.99, 0.949, 0.949, 0.85, 0.6], len(LABELS))


def one_unchanged(others):
    return lambda rng: np.where(np.arange(len(LABELS)) == rng.integers(len(LABELS)), 1, others)


def agreement(rng, n, shares):
    """Every setting fails on images of its own, which gives luck the most chances."""
    return (rng.random((n, len(shares))) < shares) * 1.0, np.ones(n), np.ones(n)


def accuracy(rng, n, shares):
    """Base gets 70% right. A setting that changes replies fixes 1% of them, and spoils enough to keep its share."""
    base, luck, fixed = rng.random((n, 1)) < 0.7, rng.random((n, len(shares))), 0.01 * (shares < 1)
    return np.where(base, luck < shares - fixed / 0.7, luck < fixed / 0.3) * 1.0, base[:, 0] * 1.0, np.ones(n)


def reshuffled(rng, n, shares):
    """Base gets 60% right. A setting fixes up to 6% of the replies, and spoils so many more."""
    base, luck, fixed = rng.random((n, 1)) < 0.6, rng.random((n, len(shares))), rng.uniform(0, 0.06, len(shares))
    return np.where(base, luck < shares - fixed / 0.6, luck < fixed / 0.4) * 1.0, base[:, 0] * 1.0, np.ones(n)


def similarity(rng, n, shares):
    """Continuous scores around 0.6, with noise and rare collapses to 0."""
    base = rng.uniform(0.4, 0.8, n)
    noise = rng.uniform(0.85, 1.15, (n, len(shares)))
    return base[:, None] * noise * (rng.random((n, len(shares))) < shares), base, np.ones(n)


def shared_images(rng, n, shares):
    """One to four questions an image, which fail together. Images with one never fail, so the weights matter."""
    questions = rng.integers(1, 5, n) * 1.0
    fails = rng.random((n, len(shares))) < np.outer(questions > 1, (1 - shares) / 0.9)
    return ~fails * questions[:, None], questions, questions


class Study(NamedTuple):
    savings: np.ndarray
    shares: np.ndarray
    kept: np.ndarray
    base: np.ndarray
    questions: np.ndarray

    @classmethod
    def drawn(cls, rng, kind, world, images):
        shares = world(rng)
        return cls(savings_of(rng), shares, *kind(rng, images, shares))

    def totals(self, column, n):
        asked = int(self.questions[:n].sum())
        return Totals(self.kept[:n, column], self.base[:n], self.questions.max(), asked, asked)

    def rounds(self, sizes):
        """The race after each round. At each of the `sizes` it is stored, and taken up again with more images."""
        race = Race(target=TARGET, seed=0)
        race.enter(dict(zip(LABELS, self.savings, strict=True)))
        for images in sizes:
            race = Race.model_validate_json(race.model_dump_json())
            race.tell({label: self.totals(LABELS.index(label), own.n) for label, own in race.trials.items() if own.n})
            while reach := race.next_round(images):
                for label, n in reach.items():
                    race.trials[label].n = n
                race.tell({label: self.totals(LABELS.index(label), n) for label, n in reach.items()})
                yield race

    def confirms_a_bad_setting(self, sizes):
        """Whether a user who looks after every round ever sees a bad setting confirmed."""
        bad = {label for label, share in zip(LABELS, self.shares, strict=True) if share < TARGET.retain}
        return any(bad & race.among("confirmed").keys() for race in self.rounds(sizes))

    def best_confirmable(self):
        """The saving of the best good setting that all the images confirm if it alone is tested."""
        good = np.flatnonzero(self.shares >= TARGET.retain)
        passed = [each for each in good if is_confirmed(self.totals(each, len(self.base)), [AlphaShare(1)], TARGET)]
        return self.savings[passed].max(initial=0)

    def grid_needs(self, saving):
        """The fewest images on which the grid confirms a setting that saves so much, or else all of them."""

        def confirms(n, column):
            series = range(column - column % STEPS, column + 1)
            return all(is_confirmed(self.totals(each, n), [AlphaShare(1 / METHODS)], TARGET) for each in series)

        enough = np.flatnonzero((self.savings >= saving) & (self.shares >= TARGET.retain))
        sizes = range(110, len(self.base), 10)
        return next((n for n in sizes if any(confirms(n, each) for each in enough)), len(self.base))


def broken(kind, world, sizes, trials):
    rng = np.random.default_rng(0)
    return np.mean([Study.drawn(rng, kind, world, sizes[-1]).confirms_a_bad_setting(sizes) for _ in range(trials)])


def efficiency(kind, world, images, trials):
    """The race's share of the best saving that could be confirmed, and of the grid's replies for the same saving."""
    rng, sums = np.random.default_rng(0), np.zeros(4)
    for _ in range(trials):
        study = Study.drawn(rng, kind, world, images)
        *_, race = study.rounds([images])
        # The control without the image is settled within 20.
        replies = sum(trial.n for trial in race.trials.values()) + race.seen + 20
        grid = GRID_REQUESTS * study.grid_needs(race.best_saving)
        sums += race.best_saving, study.best_confirmable(), replies, grid
    return sums[0] / sums[1], sums[2] / sums[3]


def images_to_confirm(others, trials):
    """In each race, how many images it took to confirm the one setting that changes no reply."""
    rng = np.random.default_rng(0)
    studies = (Study.drawn(rng, agreement, one_unchanged(others), 500) for _ in range(trials))
    return [next((race.seen for race in study.rounds([500]) if race.among("confirmed")), np.inf) for study in studies]


if __name__ == "__main__":
    for kind in (agreement, accuracy, reshuffled, similarity, shared_images):
        rates = [broken(kind, world, [150, 400, 1000], 100) for world in (just_under, falling, not_monotone)]
        print(f"| {kind.__name__} |", *(f"{rate:.1%} |" for rate in rates), flush=True)
    for kind in (agreement, accuracy, reshuffled, similarity):
        found = [efficiency(kind, world, images, 30) for world in (falling, not_monotone) for images in (500, 2000)]
        print(f"| {kind.__name__} |", *(f"{saving:.0%}, {work:.0%} |" for saving, work in found), flush=True)
    for others in (0.5, 0.7, 0.85):
        needed = np.array(images_to_confirm(others, 50))
        print(f"others keep {others}: {np.mean(needed <= 90):.0%} within 90 images, median {np.median(needed)}")
