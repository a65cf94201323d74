"""Confidence bounds from seeded resamples of images, since several questions can share one.

Bounded scores get a Bayesian bootstrap with one more image, the worst possible. That image stands for what a small
sample may have missed, and makes the bound Clopper and Pearson's when scores are 0 or 1. Values without limits have
no worst case, and get the percentile bootstrap.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Limits = tuple[float, float]

# What a 95% interval may miss on each side.
TAIL = 0.025
BLOCK, MOST_BLOCKS = 2000, 50
# A bound is read this many resamples from the extreme, or more, so that the seed moves it little.
BEYOND = 20


def lower_bound(
    totals: Floats, sizes: Floats, heaviest: Floats | float, floor: Floats | float, error: float, seed: int
) -> Floats:
    """Under each column's `totals.sum(0) / sizes.sum(0)`, but for a chance of `error`. A row is an image.

    The worst image has the size `heaviest`, and the ratio `floor`.
    """
    total, size, worst = bayesian_sums(totals, sizes, error, seed)
    worst = worst * heaviest
    return np.maximum(low_quantile((total + worst * floor) / (size + worst), error), floor)


def bounded_interval(totals: Floats, sizes: Floats, heaviest: Floats, limits: Limits, seed: int) -> list[Floats]:
    """The ends of a 95% interval on each column's mean score."""
    # A score can pass the limit that it normally keeps to, as a cosine does when it dips below 0.
    floor, ceiling = (totals / sizes).min(0, initial=limits[0]), (totals / sizes).max(0, initial=limits[1])
    return [
        lower_bound(totals, sizes, heaviest, floor, TAIL, seed),
        0 - lower_bound(-totals, sizes, heaviest, -ceiling, TAIL, seed),
    ]


def percentile_interval(totals: Floats, sizes: Floats, seed: int) -> list[Floats]:
    """The ends of a 95% interval on each column's mean."""
    total, size = bootstrap_sums(totals, sizes, TAIL, seed)
    return list(np.quantile(total / size, [TAIL, 1 - TAIL], axis=0))


def low_quantile(resampled: Floats, error: float) -> Floats:
    """What one more resample would fall under with a chance of at most `error`; -inf if too few were drawn."""
    rank = math.floor(error * (len(resampled) + 1))
    return np.partition(resampled, rank - 1, axis=0)[rank - 1] if rank else np.full(resampled.shape[1:], -np.inf)


def bayesian_sums(totals: Floats, sizes: Floats, error: float, seed: int) -> tuple[Floats, Floats, Floats]:
    """Both, summed over images in each resample, and the worst image's weight there: [resamples, 1]."""
    blocks = (_exponential_weights(len(totals) + 1, seed, block) for block in _blocks(error))
    sums = [(weights[:, :-1] @ totals, weights[:, :-1] @ sizes, weights[:, -1:].copy()) for weights in blocks]
    total, size, worst = map(np.vstack, zip(*sums, strict=True))
    return total, size, worst


def bootstrap_sums(totals: Floats, sizes: Floats, error: float, seed: int) -> tuple[Floats, Floats]:
    """Both, summed over images in each resample."""
    blocks = (_multinomial_weights(len(totals), seed, block) for block in _blocks(error))
    total, size = map(np.vstack, zip(*((weights @ totals, weights @ sizes) for weights in blocks), strict=True))
    return total, size


def _blocks(error: float) -> range:
    return range(min(math.ceil(BEYOND / error / BLOCK), MOST_BLOCKS))


@lru_cache(maxsize=1)
def _exponential_weights(images: int, seed: int, block: int) -> Floats:
    """Dirichlet weights, but for a factor that cancels in a ratio."""
    return np.random.default_rng([seed, block]).standard_exponential((BLOCK, images))


@lru_cache(maxsize=1)
def _multinomial_weights(images: int, seed: int, block: int) -> Floats:
    draws = np.random.default_rng([seed, block]).multinomial(images, np.full(images, 1 / images), BLOCK)
    return draws.astype(np.float64)
