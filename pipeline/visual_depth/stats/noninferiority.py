"""The sequential non-inferiority test behind a confirmation, and how many images it needs.

It tests by betting (Waudby-Smith and Ramdas, arXiv 2010.09686). Each image pays what the setting scored beyond `retain`
of base's score. If the setting keeps too little, no way of betting gains on average, so by Ville's inequality a
wealth of 1 ever grows to 1 / error with a chance of at most `error`. A setting whose wealth does is confirmed.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from visual_depth.stats.bounds import Floats

# The shares of the wealth that the worst image would take, and how a share of alpha is divided among them. A bold bet
# suits a setting that changes few replies, and a timid one a setting that reshuffles them.
BETS = np.array([0.999, 0.9, 0.7, 0.45, 0.2, 0.08])
MIX = np.array([0.45, 0.2, 0.12, 0.1, 0.08, 0.05])
# A setting that has fallen short changes many replies, in both directions, so the bets against one are more timid.
MIX_AGAINST = np.array([0.04, 0.06, 0.3, 0.45, 0.12, 0.03])


@dataclass(frozen=True)
class QualityTarget:
    """The guarantee to give: with this `confidence`, a confirmed setting keeps `retain` of base's quality."""

    retain: float
    confidence: float

    @property
    def goal(self) -> float:
        """The logarithm of the wealth that confirms."""
        return -math.log(1 - self.confidence)


class AlphaShare(NamedTuple):
    """A share of the error rate. One that was placed after seeing `start` images is bet only on the later ones."""

    share: float
    start: int = 0


@dataclass(frozen=True)
class Totals:
    """One setting's scores and base's, from 0 to 1, weighted, and summed over each image's samples."""

    kept: Floats
    base: Floats
    heaviest: float
    """The most that one image could add to either."""
    samples: int
    weight: float
    """The weight of all the samples together."""
    uncounted: int = 0
    """How many of the entries only keep a place in the order, as those of samples without an image do."""
    is_against: bool = False
    """Whether the bets are those against a setting, whose scores then stand in base's place."""

    @property
    def images(self) -> int:
        return len(self.base) - self.uncounted

    @property
    def retained(self) -> float:
        return float(self.kept.sum() / self.base.sum()) if self.base.any() else math.nan

    def returns(self, retain: float) -> Floats:
        """Returns what each image pays for a bet of 1. None takes more than that."""
        return (self.kept / retain - self.base) / self.heaviest

    def swapped(self) -> Self:
        return replace(self, kept=self.base, base=self.kept, is_against=True)


def _wealths(totals: Totals, alphas: Sequence[AlphaShare], retain: float) -> Floats:
    """Returns the logarithm of each bet's wealth."""
    growth = np.log1p(np.outer(totals.returns(retain), BETS))
    grown = [math.log(alpha.share) + growth[alpha.start :].sum(0) for alpha in alphas]
    return np.logaddexp.reduce([np.full(len(BETS), -np.inf), *grown]) + np.log(
        MIX_AGAINST if totals.is_against else MIX
    )


def log_wealth(totals: Totals, alphas: Sequence[AlphaShare], target: QualityTarget) -> float:
    return float(np.logaddexp.reduce(_wealths(totals, alphas, target.retain)))


def is_confirmed(totals: Totals, alphas: Sequence[AlphaShare], target: QualityTarget) -> bool:
    return log_wealth(totals, alphas, target) >= target.goal


def falls_short(totals: Totals, share: float, target: QualityTarget) -> bool:
    """Says whether a setting is shown to keep less than `retain`, with this share of the error rate."""
    return is_confirmed(totals.swapped(), [AlphaShare(share)], replace(target, retain=1 / target.retain))


def least_kept(totals: Totals, alphas: Sequence[AlphaShare], target: QualityTarget) -> float:
    """Returns the largest `retain` that would be confirmed: a lower bound on the share that the setting keeps."""
    low, high = 0.0, 0.0 if math.isnan(totals.retained) else totals.retained
    if is_confirmed(totals, alphas, target):
        low, high = target.retain, max(high, target.retain)
    else:
        high = min(high, target.retain)
    while high - low > 1e-4 * max(high, 1):
        middle = (low + high) / 2
        low, high = (middle, high) if is_confirmed(totals, alphas, replace(target, retain=middle)) else (low, middle)
    return low


def most_kept(totals: Totals, share: float, target: QualityTarget) -> float:
    """Returns an upper bound, from the same test with base and the setting in each other's place."""
    swapped = totals.swapped()
    if not totals.kept.any():  # Base's share of nothing has no estimate to search under.
        swapped = replace(swapped, base=totals.base * 1e-6)
    least = least_kept(swapped, [AlphaShare(share)], target)
    return 1 / least if least else math.inf


@cache
def fewest_images(target: QualityTarget, share: float = 1) -> int | None:
    """Returns the fewest images that confirm a setting which matches base every time, where base scores in full."""
    if target.retain == 1:
        return None
    growth = np.log1p(BETS * (1 / target.retain - 1))
    return bisect_left(range(10**9), target.goal, key=lambda images: logsumexp(images * growth, b=share * MIX))


def most_confirmable(images: int, alphas: Sequence[AlphaShare], target: QualityTarget) -> float:
    """Returns the `retain` that so many images could confirm at best."""
    return least_kept(Totals(np.ones(images), np.ones(images), 1, images, images), alphas, target)


FUTURES = 400
# Imagined images, for what a few real ones may have missed: base's score is lost or stays, or an error is fixed.
LOST, UNCHANGED, FIXED = 0.3, 2.0, 0.3
BINS_PER_UNIT = 20


class Forecast:
    """How a setting may fare on more images. It only guides and advises: no guarantee rests on it.

    Each future gives random weights to the images so far, and draws its own from them. So it allows for their luck.
    """

    def __init__(self, totals: Totals, target: QualityTarget, seed: int) -> None:
        self._totals, self._promise, self._seed = totals, target, seed
        returns, scored = totals.returns(target.retain), totals.base[totals.base > 0]
        _, bins, counts = np.unique(np.round(returns * BINS_PER_UNIT), return_inverse=True, return_counts=True)
        usual = scored.mean() / totals.heaviest if len(scored) else 1.0
        imagined = {-usual: LOST, usual * (1 / target.retain - 1): UNCHANGED}
        if totals.base.sum() < totals.weight * (1 - 1e-9):
            imagined[usual / target.retain] = FIXED
        self._returns = np.concatenate([np.bincount(bins, returns, len(counts)) / counts, list(imagined)])
        self._futures = np.random.default_rng(seed).dirichlet([*counts, *imagined.values()], FUTURES)

    @cached_property
    def is_good(self) -> float:
        """The probability that the setting keeps enough."""
        return float((self._futures @ self._returns > 0).mean())

    def chance(self, alphas: Sequence[AlphaShare], more: int) -> float:
        """Returns the probability that `more` images confirm the setting."""
        counts = np.random.default_rng(self._seed).multinomial(more, self._futures)
        now = _wealths(self._totals, alphas, self._promise.retain)
        grown = now + counts @ np.log1p(np.outer(self._returns, BETS))
        # Capping each bet at the goal changes no outcome, and keeps the sum finite.
        return float((np.exp((grown - self._promise.goal).clip(-50, 0)).sum(1) >= 1).mean())

    def images_needed(self, alphas: Sequence[AlphaShare], chance: float, most: int) -> int | None:
        """Returns how many more images give that chance of a confirmation, or None if `most` do not."""
        if self.chance(alphas, most) < chance:
            return None
        return bisect_left(range(most), True, key=lambda more: self.chance(alphas, more) >= chance)


FEWEST_TO_FORECAST, MOST_SAMPLES = 50, 10_000
PROBABLY = 0.75


def samples_needed(totals: Totals, alphas: Sequence[AlphaShare], target: QualityTarget, seed: int) -> int | None:
    """Returns about how many samples in all would probably confirm a setting, or None if that cannot be told."""
    if totals.images < FEWEST_TO_FORECAST:
        return None
    per_image = totals.samples / totals.images
    more = Forecast(totals, target, seed).images_needed(alphas, PROBABLY, round(MOST_SAMPLES / per_image))
    if more is None:
        return None
    samples = totals.samples + more * per_image
    step = 10 ** max(1, math.floor(math.log10(samples)) - 1)
    return step * math.ceil(samples / step)
