"""The test behind a confirmation, and how many samples it needs."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray

from visual_depth.stats.bounds import Floats, lower_bound


@dataclass(frozen=True)
class Promise:
    """That a confirmed cut keeps `retain` of base's quality."""

    retain: float
    confidence: float
    chances: int = 1
    """How many chances the promise has of being broken: looks at a growing study, times methods."""

    @property
    def error(self) -> float:
        """Of each chance."""
        return (1 - self.confidence) / self.chances

    def shared_among(self, count: int) -> Self:
        return replace(self, chances=self.chances * count)


@dataclass(frozen=True)
class Totals:
    """Scores from 0 to 1, weighted, and summed over each image's samples."""

    kept: Floats  # [images, cuts], shallowest cut first; for any method, its cheapest setting first
    base: Floats  # [images]
    heaviest: float  # the most that one image could add to `base`
    samples: int

    def of(self, columns: Sequence[int]) -> Self:
        return replace(self, kept=self.kept[:, columns])


@dataclass(frozen=True)
class Retention:
    """Arrays have an entry per cut. An index one past their end stands for no cut."""

    retained: Floats
    low: Floats
    confirmed_from: int
    estimated_from: int


def shares_kept(totals: Totals, promise: Promise, seed: int) -> tuple[Floats, Floats]:
    """Each column's share of base's quality, and a lower bound on it."""
    retained = totals.kept.sum(0) / totals.base.sum()
    # On the worst image base scores in full and the cut scores nothing.
    bound = lower_bound(totals.kept, totals.base[:, None], totals.heaviest, 0, promise.error, seed)
    return retained, np.minimum(bound, retained)


def most_kept(totals: Totals, promise: Promise, seed: int) -> Floats:
    """An upper bound on each column's share. On the best image the setting scores in full and base nothing."""
    with np.errstate(divide="ignore"):
        return 1 / lower_bound(totals.base[:, None], totals.kept, totals.heaviest, 0, promise.error, seed)


def walk(retained: Floats, low: Floats, retain: float) -> Retention:
    """From the deepest cut to the first failure.

    A false promise needs the deepest bad cut to pass. That is one test, so many cuts need no correction.
    """
    return Retention(retained, low, _holds_from(low >= retain), _holds_from(retained >= retain - 1e-9))


def _holds_from(holds: NDArray[np.bool_]) -> int:
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1


FEWEST_IMAGES = 50
# The chance of confirming that is aimed for: over four in five, as some cuts only looked good enough.
POWER = 0.85
STUDIES = 500
ROUND_SIZES = [step * 10**power for power in range(3) for step in (12, 15, 20, 25, 30, 40, 50, 60, 80, 100)]


def fewest_images(promise: Promise) -> int | None:
    """That confirm a cut which always matches base."""
    return math.ceil(math.log(promise.error) / math.log(promise.retain)) if promise.retain < 1 else None


def samples_needed(totals: Totals, first: int, promise: Promise, seed: int) -> int | None:
    """About how many samples would confirm the cuts from index `first` on; None if 10,000 are not likely to.

    Each simulated study draws its images from a population of its own, resampled from these and the worst image.
    So the answer allows for these images having been lucky.
    """
    images = len(totals.base)
    if images < FEWEST_IMAGES:
        return None
    each = totals.kept[:, first:] - promise.retain * totals.base[:, None]
    # Match scores take few values, and images that are alike can be drawn as one.
    surplus, alike = np.unique(each, axis=0, return_counts=True)
    surplus = np.vstack([surplus, np.full(surplus.shape[1], -promise.retain * totals.heaviest)])
    rng = np.random.default_rng(seed)
    populations = rng.dirichlet([*alike, 1], STUDIES)

    def suffices(samples: int) -> bool:
        counts = rng.multinomial(round(samples * images / totals.samples), populations)
        counts[:, -1] += 1  # That study's own worst image.
        return bool((_bound_on_surplus(counts.astype(float), surplus, promise.error) >= 0).all(1).mean() >= POWER)

    sizes = [size for size in ROUND_SIZES if size >= 1.2 * totals.samples]
    found = bisect_left(sizes, True, key=suffices)
    return sizes[found] if found < len(sizes) else None


def outlook_for(needed: int | None, images: int, promise: Promise) -> str:
    """What `samples_needed` found, as a clause."""
    if needed:
        return f"about {needed:,} samples would confirm it"
    if (fewest := fewest_images(promise)) and images < fewest:
        return f"even with no reply changed, it needs {fewest:,} images or more"
    if images < FEWEST_IMAGES:
        return f"it takes {FEWEST_IMAGES} images to tell how many would confirm it"
    return "it is too near the bar to tell how many samples would confirm it"


def _bound_on_surplus(counts: Floats, surplus: Floats, error: float) -> Floats:
    """[studies, cuts], and not negative where `shares_kept` would pass the cut.

    Its bootstrap gives each image an exponential weight. Cornish and Fisher's expansion finds the quantile of such
    a sum from three cumulants, at a cost that does not grow with the study.
    """
    mean, variance, third = (counts @ surplus**power for power in (1, 2, 3))
    z = NormalDist().inv_cdf(error)
    return mean + z * np.sqrt(variance) + (z**2 - 1) * third / (3 * variance)
