"""Computes confidence bounds from seeded resamples of images, since several questions can share one.

The resamples are a Bayesian bootstrap with one more image, which stands for what the sample may have missed. Where the
images are enough to show their spread, it is like the worst of them. Otherwise it is the worst possible. Either way,
scores of 0 and 1 get Clopper and Pearson's bound.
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
# Images show their spread if there are this many, some of which differ from the rest, and none outweighs its share.
ENOUGH_IMAGES, FEWEST_DIFFERING, LARGEST_SHARE = 30, 3, 0.15
# Their interval is then at most this many times as wide as Student's.
WIDEST = 1.3
# Values that are closer than this differ by rounding.
SAME_VALUE = 1e-6


def mean_interval(
    totals: Floats, sizes: Floats, heaviest: Floats, limits: Limits, seed: int, tail: float = TAIL
) -> tuple[Floats, Floats]:
    """Returns the ends of a confidence interval on each column's `totals.sum(0) / sizes.sum(0)`. A row is an image.

    `heaviest` is the most that an image could weigh. Too few values without limits give NaN.
    """
    values, mean = totals / sizes, totals.sum(0) / sizes.sum(0)
    least, most = values.min(0), values.max(0)
    # A score can pass the limit that it normally keeps to, as a cosine does when it dips below 0.
    floor, ceiling = np.minimum(least, limits[0]), np.maximum(most, limits[1])
    if not np.isfinite(limits).all():
        if len(totals) < FEWEST_UNBOUNDED:
            return mean + np.nan, mean + np.nan
        floor = np.maximum(floor, extrapolated(least, mean, len(totals)))
        ceiling = np.minimum(ceiling, extrapolated(most, mean, len(totals)))
    is_shown = is_ample(sizes, heaviest) & varies(values)
    low = lower_bound(totals, sizes, heaviest, np.where(is_shown, least, floor), tail, seed)
    high = 0 - lower_bound(-totals, sizes, heaviest, -np.where(is_shown, most, ceiling), tail, seed)
    if is_shown.any():
        ends = narrowed(low, mean, high, (totals - mean * sizes) / sizes.mean(0), tail)
        low, high = np.where(is_shown, ends, (low, high))
    return low, high


def extrapolated(worst: Floats, mean: Floats, images: int) -> Floats:
    """Returns what stands for the worst case of values without limits: the worst seen, but further from the mean."""
    return mean + max(3, 28 / images) * (worst - mean)  # The factors come from simulations of skewed values.


def is_ample(sizes: Floats, heaviest: Floats) -> NDArray[np.bool_]:
    """Says of each column whether it has enough images, of which none could carry much of the weight."""
    return ((sizes > 0).sum(0) >= ENOUGH_IMAGES) & (heaviest <= LARGEST_SHARE * sizes.sum(0))


def varies(values: Floats) -> NDArray[np.bool_]:
    """Says of each column whether enough values differ from the rest for their spread to mean anything."""
    return (abs(values - np.median(values, axis=0)) > SAME_VALUE).sum(0) >= FEWEST_DIFFERING


def narrowed(low: Floats, value: Floats, high: Floats, influences: Floats, tail: float) -> tuple[Floats, Floats]:
    """Shrinks each interval towards its value until it is at most `WIDEST` times as wide as Student's.

    Each row of `influences` is one image's pull on the value, which for a plain mean is its residual.
    """
    count = len(influences)
    widest = WIDEST * 2 * stdtrit(count - 1, 1 - tail) * influences.std(0, ddof=1) / math.sqrt(count)
    scale = widest / np.maximum(high - low, widest).clip(min=1e-300)
    return value + scale * (low - value), value + scale * (high - value)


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


def low_quantile(resampled: Floats, error: float) -> Floats:
    """Returns the value that a new resample falls under with a chance of at most `error`, or -inf if too few exist."""
    rank = math.floor(error * (len(resampled) + 1))
    return np.partition(resampled, rank - 1, axis=0)[rank - 1] if rank else np.full(resampled.shape[1:], -np.inf)


def bayesian_sums(totals: Floats, sizes: Floats, error: float, seed: int) -> tuple[Floats, Floats, Floats]:
    """Returns `totals` and `sizes` summed over the images of each Bayesian resample, and the worst image's weight.

    The weight has the shape [resamples, 1].
    """
    count = min(math.ceil(BEYOND / error / BLOCK), MOST_BLOCKS)
    blocks = (_exponential_weights(len(totals) + 1, seed, block) for block in range(count))
    sums = [(weights[:, :-1] @ totals, weights[:, :-1] @ sizes, weights[:, -1:].copy()) for weights in blocks]
    total, size, worst = map(np.vstack, zip(*sums, strict=True))
    return total, size, worst


@lru_cache(maxsize=1)
def _exponential_weights(images: int, seed: int, block: int) -> Floats:
    """Returns Dirichlet weights, up to a factor that cancels in a ratio."""
    return np.random.default_rng([seed, block]).standard_exponential((BLOCK, images))
