"""Computes confidence bounds from seeded resamples of images, since several questions can share one.

Bounded scores get a Bayesian bootstrap with one more image, the worst possible. That image stands for what a small
sample may have missed, and makes the bound Clopper and Pearson's when scores are 0 or 1. Values without limits have
no worst case, and get the wider of Student's interval and the studentised bootstrap's, which follows their skew.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, stdtrit

Floats = NDArray[np.float64]
Limits = tuple[float, float]

# What a 95% interval may miss on each side.
TAIL = 0.025
BLOCK, MOST_BLOCKS = 2000, 50
# A bound is read this many resamples from the extreme, or more, so that the seed moves it little.
BEYOND = 20
# Further out, resampling takes too long, and a bound is computed from the resamples' distribution.
FAR_TAIL = 0.002
# Fewer values without limits do not show their skew, and any interval on them would be too narrow.
FEWEST_UNBOUNDED = 4
# The studentised bootstrap itself runs narrow on skewed values, so its ends are read further out.
PIVOT_TAIL = 0.0075


def lower_bound(
    totals: Floats, sizes: Floats, heaviest: Floats | float, floor: Floats | float, error: float, seed: int
) -> Floats:
    """Returns a lower bound on each column's `totals.sum(0) / sizes.sum(0)` that fails with a chance of `error`.

    A row is an image. The worst image has the size `heaviest`, and the ratio `floor`.
    """
    if error < FAR_TAIL:
        return _far_bound(totals, sizes, heaviest, floor, error)
    total, size, worst = bayesian_sums(totals, sizes, error, seed)
    worst = worst * heaviest
    return np.maximum(low_quantile((total + worst * floor) / (size + worst), error), floor)


def _far_bound(totals: Floats, sizes: Floats, heaviest: Floats | float, floor: Floats | float, error: float) -> Floats:
    """Computes `lower_bound` without resampling, for a very small `error`.

    A resample is under r if its weighted sum of `total - r * size` is negative.
    The chance of that is Barndorff-Nielsen's saddlepoint approximation, and r is found by bisection.
    """
    totals, sizes = np.broadcast_arrays(totals, sizes)
    worst = np.broadcast_to(heaviest, totals.shape[1:])
    totals, sizes = np.vstack([totals, worst * floor]), np.vstack([sizes, worst])
    low, high, tilt = np.zeros(len(worst)) + floor, totals.sum(0) / sizes.sum(0), np.zeros(len(worst))
    with np.errstate(all="ignore"):  # Where every image is at the floor, so is the bound.
        for _ in range(16):
            middle = (low + high) / 2
            surplus = totals - middle * sizes
            surplus /= -surplus.min(0)
            for _ in range(10):  # Newton's steps, damped so that `tilt` stays under 1.
                tilted = surplus / (1 + tilt * surplus)
                slope, spread = tilted.sum(0), np.sqrt((tilted**2).sum(0))
                tilt = tilt + slope / (spread * (spread + abs(slope)))
            root = np.sqrt(2 * np.log1p(tilt * surplus).sum(0))
            is_safe = (root > 1) & (ndtr(-root - np.log(tilt * spread / root) / root) <= error)
            low, high = np.where(is_safe, middle, low), np.where(is_safe, high, middle)
    return low


def bounded_interval(
    totals: Floats, sizes: Floats, heaviest: Floats, limits: Limits, seed: int, tail: float = TAIL
) -> list[Floats]:
    """Returns the ends of a confidence interval on each column's mean score."""
    # A score can pass the limit that it normally keeps to, as a cosine does when it dips below 0.
    floor, ceiling = (totals / sizes).min(0, initial=limits[0]), (totals / sizes).max(0, initial=limits[1])
    return [
        lower_bound(totals, sizes, heaviest, floor, tail, seed),
        0 - lower_bound(-totals, sizes, heaviest, -ceiling, tail, seed),
    ]


def student_interval(totals: Floats, sizes: Floats, tail: float = TAIL) -> list[Floats]:
    """Returns the ends of Student's interval on each column's `totals.sum(0) / sizes.sum(0)`. It needs two rows."""
    mean, count = totals.sum(0) / sizes.sum(0), len(totals)
    spread = np.sqrt(((totals - mean * sizes) ** 2).sum(0) * count / (count - 1)) / sizes.sum(0)
    return [mean + sign * stdtrit(count - 1, tail) * spread for sign in (1, -1)]


def unbounded_interval(totals: Floats, sizes: Floats, seed: int, tail: float = TAIL) -> list[Floats]:
    """Returns Student's interval, with an end moved out where the values are skewed. Too few images give NaN."""
    if (count := len(totals)) < FEWEST_UNBOUNDED:
        return [np.full(totals.shape[1], np.nan)] * 2
    mean, weights = totals.sum(0) / sizes.sum(0), _multinomial_weights(count, seed, 0)
    residuals = totals - mean * sizes
    total = weights @ residuals
    shift = total / (weights @ sizes)
    squares = weights @ residuals**2 - 2 * shift * (weights @ (residuals * sizes)) + shift**2 * (weights @ sizes**2)
    # A resample of one value alone has no spread to be measured in.
    whole = (residuals**2).sum(0)
    pivots = np.divide(total, np.sqrt(squares.clip(0)), np.zeros_like(total), where=squares > 1e-9 * whole)
    # Beyond the 95% interval, each end moves out as far as Student's does.
    scale = np.sqrt(whole) / sizes.sum(0) * stdtrit(count - 1, tail) / stdtrit(count - 1, TAIL)
    (low, high), (under, over) = (
        student_interval(totals, sizes, tail),
        np.quantile(pivots, [PIVOT_TAIL, 1 - PIVOT_TAIL], axis=0),
    )
    return [np.minimum(low, mean - over * scale), np.maximum(high, mean - under * scale)]


def widened(error: float, images: int) -> float:
    """Returns the tail at which a percentile bootstrap of few images misses as seldom as `error` (Hesterberg, 2015)."""
    return float(ndtr(stdtrit(images - 1, error) * math.sqrt(images / (images - 1))))


def low_quantile(resampled: Floats, error: float) -> Floats:
    """Returns the value that a new resample falls under with a chance of at most `error`, or -inf if too few exist."""
    rank = math.floor(error * (len(resampled) + 1))
    return np.partition(resampled, rank - 1, axis=0)[rank - 1] if rank else np.full(resampled.shape[1:], -np.inf)


def bayesian_sums(totals: Floats, sizes: Floats, error: float, seed: int) -> tuple[Floats, Floats, Floats]:
    """Returns `totals` and `sizes` summed over the images of each Bayesian resample, and the worst image's weight.

    The weight has the shape [resamples, 1].
    """
    blocks = (_exponential_weights(len(totals) + 1, seed, block) for block in _blocks(error))
    sums = [(weights[:, :-1] @ totals, weights[:, :-1] @ sizes, weights[:, -1:].copy()) for weights in blocks]
    total, size, worst = map(np.vstack, zip(*sums, strict=True))
    return total, size, worst


def bootstrap_sums(totals: Floats, sizes: Floats, error: float, seed: int) -> tuple[Floats, Floats]:
    """Returns `totals` and `sizes` summed over the images of each bootstrap resample."""
    blocks = (_multinomial_weights(len(totals), seed, block) for block in _blocks(error))
    total, size = map(np.vstack, zip(*((weights @ totals, weights @ sizes) for weights in blocks), strict=True))
    return total, size


def _blocks(error: float) -> range:
    return range(min(math.ceil(BEYOND / error / BLOCK), MOST_BLOCKS))


@lru_cache(maxsize=1)
def _exponential_weights(images: int, seed: int, block: int) -> Floats:
    """Returns Dirichlet weights, up to a factor that cancels in a ratio."""
    return np.random.default_rng([seed, block]).standard_exponential((BLOCK, images))


@lru_cache(maxsize=1)
def _multinomial_weights(images: int, seed: int, block: int) -> Floats:
    draws = np.random.default_rng([seed, block]).multinomial(images, np.full(images, 1 / images), BLOCK)
    return draws.astype(np.float64)
