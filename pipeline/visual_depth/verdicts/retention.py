"""How much of base's quality each cut keeps, and from which cut on that is confirmed to be enough."""

from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import NDArray

from visual_depth.measures.intervals import RESAMPLES, Floats

# The estimate on a quarter of the images is about as far off as the 95% bound on the rest.
CHOOSING_SHARE = 0.25
# The chance of confirming that `samples_needed` aims for.
POWER = 0.8


@dataclass(frozen=True)
class Totals:
    """Scores from 0 to 1, summed over each image's samples."""

    kept: Floats  # [images, cuts], shallowest cut first
    base: Floats  # [images]
    samples: Floats  # [images]

    def split(self, seed: int) -> tuple[Self, Self]:
        """The images that choose a cut, and those that confirm it."""
        order = np.random.default_rng(seed).permutation(len(self.base))
        choosing, confirming = (
            type(self)(self.kept[part], self.base[part], self.samples[part])
            for part in np.split(order, [int(CHOOSING_SHARE * len(order))])
        )
        return choosing, confirming

    def reaches(self, retain: float) -> NDArray[np.bool_]:
        return self.kept.sum(0) >= retain * self.base.sum() - 1e-9


@dataclass(frozen=True)
class Retention:
    """Arrays have an entry per cut. An index one past their end stands for no cut."""

    retained: Floats
    low: Floats
    needed: Floats
    confirmed_from: int
    estimated_from: int


def assess(totals: Totals, retain: float, confidence: float, seed: int) -> Retention:
    """Base must have scored above 0 somewhere."""
    choosing, confirming = totals.split(seed)
    retained = totals.kept.sum(0) / totals.base.sum()
    low = np.minimum(lower_bound(confirming, confidence, seed), retained)
    # Walking from the deepest cut and stopping at the first failure, a false promise needs the deepest bad
    # cut to pass. That is one test, so many cuts need no correction.
    return Retention(
        retained=retained,
        low=low,
        needed=samples_needed(totals, retain, confidence),
        confirmed_from=_holds_from(choosing.reaches(retain) & (low >= retain)),
        estimated_from=_holds_from(totals.reaches(retain)),
    )


def _holds_from(holds: NDArray[np.bool_]) -> int:
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1


def lower_bound(totals: Totals, confidence: float, seed: int) -> Floats:
    """Of each cut's share of base's score: a Bayesian bootstrap with one more image, the worst possible.

    On that image base scores in full and the cut scores nothing. It stands for the failures that a small
    sample may have missed, and makes the bound Clopper and Pearson's when scores are 0 or 1 and base's are 1.
    """
    weights = _image_weights(len(totals.base) + 1, seed)
    base = weights @ np.append(totals.base, totals.samples.max())
    return np.quantile(weights[:, :-1] @ totals.kept / base[:, None], 1 - confidence, axis=0, method="lower")


@lru_cache(maxsize=1)
def _image_weights(images: int, seed: int) -> Floats:
    """Dirichlet weights, but for a factor that cancels in a ratio."""
    return np.random.default_rng(seed).standard_exponential((RESAMPLES, images))


def samples_needed(totals: Totals, retain: float, confidence: float) -> Floats:
    """About how many samples like these would confirm each cut and all deeper ones; infinite if none would.

    Over m confirming images, the surplus above the bar must outgrow its noise and the worst-case image:
    m * margin = sqrt(m) * noise + worst.
    """
    surplus = totals.kept - retain * totals.base[:, None]
    margin = surplus.mean(0)
    noise = surplus.std(0) * (NormalDist().inv_cdf(confidence) + NormalDist().inv_cdf(POWER))
    worst = -np.log1p(-confidence) * retain * totals.samples.max()
    root = np.divide(
        noise + np.sqrt(noise**2 + 4 * margin.clip(0) * worst),
        2 * margin,
        out=np.full_like(margin, np.inf),
        where=margin > 1e-6,
    )
    samples = root**2 * totals.samples.mean() / (1 - CHOOSING_SHARE)
    return np.maximum.accumulate(samples[::-1])[::-1]
