"""The draw takes subsets in turn, whatever their sizes. Weights give each its share of the source back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

# Over a group of weighted rows: its weighted sum of `value`, its weight, and the most that its like could weigh.
# Sorting makes a sum independent of the rows' order.
SUMS = {
    "total": (pl.col("value") * pl.col("weight")).sort().sum(),
    "size": pl.col("weight").sort().sum(),
    "heaviest": pl.max_horizontal("weight", "undrawn_weight").sort().sum(),
}
UNWEIGHTED = {"weight": 1.0, "undrawn_weight": 0.0}


def weighted_mean(value: pl.Expr) -> pl.Expr:
    """Null if every value is."""
    weight = pl.col("weight").filter(value.is_not_null()).sum()
    return pl.when(weight > 0).then((value * pl.col("weight")).sum() / weight)


def with_default_weights(rows: pl.LazyFrame) -> pl.LazyFrame:
    present = rows.collect_schema()
    return rows.with_columns(**{name: weight for name, weight in UNWEIGHTED.items() if name not in present})


@dataclass(frozen=True)
class Subsets:
    """By dataset. The samples of a dataset that is not listed count equally."""

    of_sample: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    sizes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """In the source."""

    def weigh(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Adds two columns to one stage's rows, each model's and dataset's on the samples that it has there.

        `weight` averages 1 over samples. `undrawn_weight` is what a sample of the largest subset that the draw
        has not reached would weigh.
        """
        if not self.sizes:
            return rows.with_columns(**UNWEIGHTED)
        keys = ["model", "dataset", "sample"]
        scored = rows.select(keys).filter(pl.col("dataset").is_in(list(self.sizes))).unique()
        weights = [self._weights(pair) for _, pair in scored.collect(engine="streaming").group_by(keys[:2])]
        if not weights:
            return rows.with_columns(**UNWEIGHTED)
        return rows.join(pl.concat(weights).lazy(), on=keys, how="left", maintain_order="left").with_columns(
            pl.col(name).fill_null(weight) for name, weight in UNWEIGHTED.items()
        )

    def _weights(self, scored: pl.DataFrame) -> pl.DataFrame:
        dataset = scored["dataset"][0]
        sizes, subset = self.sizes[dataset], scored["sample"].replace_strict(dict(self.of_sample[dataset]))
        drawn = set(subset)
        scale = len(scored) / sum(sizes[name] for name in drawn)
        return (
            scored.with_columns(subset=subset, size=subset.replace_strict(dict(sizes)))
            .with_columns(
                weight=scale * pl.col("size") / pl.len().over("subset"),
                undrawn_weight=scale * max((size for name, size in sizes.items() if name not in drawn), default=0),
            )
            .drop("subset", "size")
        )
