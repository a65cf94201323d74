"""How much of base's quality each cut keeps, and from which cut on that is confirmed to be enough."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from visual_depth.measures.bounds import Floats, lower_bound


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


def assess(totals: Totals, promise: Promise, seed: int) -> Retention:
    """Base must have scored above 0 somewhere."""
    return walk(*shares_kept(totals, promise, seed), promise.retain)


def shares_kept(totals: Totals, promise: Promise, seed: int) -> tuple[Floats, Floats]:
    """Each column's share of base's quality, and a lower bound on it."""
    retained = totals.kept.sum(0) / totals.base.sum()
    # On the worst image base scores in full and the cut scores nothing.
    bound = lower_bound(totals.kept, totals.base[:, None], totals.heaviest, 0, promise.error, seed)
    return retained, np.minimum(bound, retained)


def walk(retained: Floats, low: Floats, retain: float) -> Retention:
    """From the deepest cut to the first failure.

    A false promise needs the deepest bad cut to pass. That is one test, so many cuts need no correction.
    """
    return Retention(retained, low, _holds_from(low >= retain), _holds_from(retained >= retain - 1e-9))


def _holds_from(holds: NDArray[np.bool_]) -> int:
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1
