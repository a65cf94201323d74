"""Means with their 95% intervals, for each group of a table's rows."""

from collections.abc import Sequence

import polars as pl

from visual_depth.measures.bounds import Limits, bounded_interval, percentile_interval
from visual_depth.measures.weights import SUMS, with_default_weights


def summarise(values: pl.DataFrame, keys: Sequence[str], seed: int, limits: Limits | None = None) -> pl.DataFrame:
    """The `mean` of `value`, its 95% interval (`low`, `high`) and `n` samples, for each group of `keys`.

    `values` also has the columns `sample` and `image`, and may have those of `Subsets.weigh`. Nulls are left out.
    `limits` are the least and the most that a value can be. Every group with as many images is resampled alike,
    so a group's interval does not depend on what else is summarised.
    """
    cells = (
        with_default_weights(values.lazy())
        .drop_nulls("value")
        .group_by(*keys, "image")
        .agg(**SUMS, n=pl.col("sample").n_unique())
        .sort("image")
        .group_by(keys)
        .agg("total", "size", pl.max("heaviest"), pl.col("n").sum().cast(pl.Int64), images=pl.len())
        .collect()
    )
    summaries = [cells.clear().with_columns(mean=0.0, low=0.0, high=0.0)]
    for (images,), alike in cells.group_by("images"):
        for part in alike.iter_slices(1024):
            totals, sizes = (part[column].list.to_array(images).to_numpy().T for column in ("total", "size"))
            if limits:
                low, high = bounded_interval(totals, sizes, part["heaviest"].to_numpy(), limits, seed)
            else:
                low, high = percentile_interval(totals, sizes, seed)
            mean = totals.sum(0) / sizes.sum(0)
            # Rounding must not leave the mean outside its interval.
            summaries.append(part.with_columns(mean=mean, low=low.clip(max=mean), high=high.clip(min=mean)))
    return pl.concat(summaries).select(*keys, "mean", "low", "high", "n").sort(keys)
