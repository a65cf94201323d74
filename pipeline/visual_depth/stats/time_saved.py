"""The share of a workload's time that a setting saves, from a few timed replies and the sizes of all its replies.

A reply's time is taken to be a fixed part, plus a rate for the work on its prompt, plus a rate for each token that it
writes. The timed replies give these three rates, for the setting and for base. The stored replies give the mix of sizes
that they are applied to. The interval allows for the noise of both.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from visual_depth.stats.bounds import Floats

# On each side. It is under 2.5%, since stopping once an interval is narrow favours those that are narrow by luck.
TAIL = 0.01
# The rates are not trusted if more than this share of some size lies outside the range that was timed.
MOST_EXTRAPOLATED = 0.025
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Mix(NamedTuple):
    """The samples that a setting and base have both answered. A size is a reply's prompt work and later tokens."""

    own: Floats
    """The sizes of the setting's replies, as [samples, 2]."""
    base: Floats
    """The sizes of base's replies."""
    weights: Floats
    images: NDArray[np.int64]
    """A number for each sample's image. Samples that share one are not independent."""


class Timed(NamedTuple):
    """One side's timed replies, with a row for each round."""

    sizes: Floats
    ms: Floats


class TimeSaved(NamedTuple):
    """The share of base's time that is saved, with its 95% interval."""

    share: float
    low: float
    high: float
    timing_error: float
    """The part of the interval's half-width that more timing would remove."""


def mean_ms(timed: Timed, sizes: Floats, weights: Floats) -> float:
    """Returns the weighted mean time of replies of these sizes."""
    return float(np.average(_with_constant(sizes) @ _rates(timed), weights=weights))


def time_saved(own: Timed, base: Timed, mix: Mix) -> TimeSaved:
    """Estimates the saving from rounds in which both sides were timed together. It takes at least two."""
    sides, rounds = [_with_constant(each) * mix.weights[:, None] for each in (mix.own, mix.base)], len(own.ms)
    totals = [each.sum(0) for each in sides]

    def log_ratio(kept: NDArray[np.bool_]) -> float:
        mine, theirs = (
            total @ _rates(Timed(each.sizes[kept], each.ms[kept]))
            for total, each in zip(totals, (own, base), strict=True)
        )
        return math.log(mine / theirs)

    # The jackknife leaves out whole rounds, so a drift that slows both sides cancels.
    left_out = np.array([log_ratio(np.arange(rounds) != each) for each in range(rounds)])
    of_timing = stdtrit(rounds - 1, 1 - TAIL) * math.sqrt((rounds - 1) * left_out.var())

    mine, theirs = (
        np.bincount(mix.images, sizes @ _rates(each)) for sizes, each in zip(sides, (own, base), strict=True)
    )
    images, ratio = len(mine), mine.sum() / theirs.sum()
    variance = ((mine / mine.sum() - theirs / theirs.sum()) ** 2).sum() * images / max(1, images - 1)
    of_mix = stdtrit(max(1, images - 1), 1 - TAIL) * math.sqrt(variance)

    spread = math.exp(min(math.hypot(of_timing, of_mix), 10))
    return TimeSaved(float(1 - ratio), float(1 - ratio * spread), float(1 - ratio / spread), float(ratio * of_timing))


def time_saved_in_bursts(own_ms: Floats, base_ms: Floats) -> TimeSaved:
    """Estimates the saving from rounds in which both sides answered the same burst of requests."""
    rounds, ratio = len(own_ms), own_ms.sum() / base_ms.sum()
    left_out = np.log((own_ms.sum() - own_ms) / (base_ms.sum() - base_ms))
    error = stdtrit(rounds - 1, 1 - TAIL) * math.sqrt((rounds - 1) * left_out.var())
    spread = math.exp(min(error, 10))
    return TimeSaved(float(1 - ratio), float(1 - ratio * spread), float(1 - ratio / spread), float(ratio * error))


def _rates(timed: Timed) -> Floats:
    """Fits rates that are not negative, to errors in proportion to the time, as a clock's are."""
    from scipy.optimize import nnls  # It is slow to import.

    sizes, expected = _with_constant(timed.sizes), timed.ms
    scales = sizes.max(0).clip(min=1e-12)
    for _ in range(3):
        rates = nnls(sizes / scales / expected[:, None], timed.ms / expected)[0] / scales
        expected = (sizes @ rates).clip(min=timed.ms.min() / 2)
    return rates


def _with_constant(sizes: Floats) -> Floats:
    return np.column_stack([np.ones(len(sizes)), sizes])


def beyond_the_timed(timed: Floats, mix: Mix) -> int | None:
    """Returns a sample whose size the timed rounds say too little about, if there is one.

    `timed` holds the sizes of the samples that were timed, the setting's beside base's.
    """
    sizes = np.hstack([mix.own, mix.base])
    beyond = np.maximum(sizes - timed.max(0), timed.min(0) - sizes).clip(min=0)
    # A reply's first token is no part of its size, but a few more tokens matter little beside it.
    shares = mix.weights @ beyond / (mix.weights @ (sizes + np.array([1e-12, 1, 1e-12, 1])))
    return int(beyond[:, shares.argmax()].argmax()) if shares.max() > MOST_EXTRAPOLATED else None


def sample_to_time(mix: Mix, round: int) -> int:
    """Returns the sample for a round. The rounds spread evenly over the samples, each weighted by its likely time."""
    sizes = _with_constant(np.hstack([mix.own, mix.base])) * mix.weights[:, None]
    chances = (sizes / sizes.sum(0).clip(min=1e-12)).sum(1)
    order = np.argsort(chances, kind="stable")
    ends = chances[order].cumsum()
    return int(order[np.searchsorted(ends, (0.5 + round * GOLDEN_RATIO) % 1 * ends[-1])])
