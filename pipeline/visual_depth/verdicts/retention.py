"""How much of base's quality each cut keeps, and from which cut on that is confirmed to be enough."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from visual_depth.measures.bounds import Floats, lower_bound

Name = TypeVar("Name")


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


@dataclass(frozen=True)
class Totals:
    """Scores from 0 to 1, weighted, and summed over each image's samples."""

    kept: Floats  # [images, cuts], shallowest cut first; for any method, its cheapest setting first
    base: Floats  # [images]
    heaviest: float  # the most that one image could add to `base`
    samples: int


@dataclass(frozen=True)
class Retention:
    """Arrays have an entry per cut. An index one past their end stands for no cut."""

    retained: Floats
    low: Floats
    confirmed_from: int
    estimated_from: int


def assess(totals: Totals, promise: Promise, seed: int) -> Retention:
    """Base must have scored above 0 somewhere."""
    retained = totals.kept.sum(0) / totals.base.sum()
    # On the worst image base scores in full and the cut scores nothing.
    bound = lower_bound(totals.kept, totals.base[:, None], totals.heaviest, 0, promise.error, seed)
    low = np.minimum(bound, retained)
    # Walking from the deepest cut and stopping at the first failure, a false promise needs the deepest bad
    # cut to pass. That is one test, so many cuts need no correction.
    return Retention(
        retained=retained,
        low=low,
        confirmed_from=_holds_from(low >= promise.retain),
        estimated_from=_holds_from(retained >= promise.retain - 1e-9),
    )


def assess_methods(methods: Mapping[Name, Totals], promise: Promise, seed: int) -> dict[Name, Retention]:
    """The methods share the error rate, so the promise holds for whichever confirmed setting is then picked."""
    shared = replace(promise, chances=promise.chances * len(methods))
    return {name: assess(totals, shared, seed) for name, totals in methods.items()}


def _holds_from(holds: NDArray[np.bool_]) -> int:
    return int(np.flatnonzero(~holds).max(initial=-1)) + 1
