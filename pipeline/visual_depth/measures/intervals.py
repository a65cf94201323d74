"""Seeded bootstrap intervals that resample images, since several questions can share one."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

RESAMPLES = 2000
Floats = NDArray[np.float64]


def resampling_weights(images: int, seed: int) -> Floats:
    """How often each image is drawn in each resample: [resamples, images]."""
    draws = np.random.default_rng(seed).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return draws.astype(np.float64)


def summarise(values: pl.DataFrame, keys: Sequence[str], seed: int) -> pl.DataFrame:
    """The `mean` of `value`, its 95% interval (`low`, `high`) and `n` samples, for each group of `keys`.

    `values` also has the columns `sample` and `image`. Nulls are left out. Every group with as many images
    is resampled alike, so a group's interval does not depend on what else is summarised.
    """
    cells = (
        values.drop_nulls("value")
        .group_by(*keys, "image")
        .agg(total=pl.col("value").sort().sum(), count=pl.len(), n=pl.col("sample").n_unique())
        .sort("image")
        .group_by(keys)
        .agg("total", "count", pl.col("n").sum().cast(pl.Int64), images=pl.len())
    )
    summaries = [cells.clear().with_columns(mean=0.0, low=0.0, high=0.0)]
    for (images,), alike in cells.group_by("images"):
        weights = resampling_weights(images, seed).T
        for part in alike.iter_slices(1024):
            totals, counts = (part[column].list.to_array(images).to_numpy() for column in ("total", "count"))
            low, high = np.quantile((totals @ weights) / (counts @ weights), [0.025, 0.975], axis=1)
            summaries.append(part.with_columns(mean=totals.sum(1) / counts.sum(1), low=low, high=high))
    return pl.concat(summaries).select(*keys, "mean", "low", "high", "n").sort(keys)
