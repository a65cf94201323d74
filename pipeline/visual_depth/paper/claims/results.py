"""A study's results as the claims read them: lazily, and only the columns that they need."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import polars as pl

from visual_depth.names import MAIN_METRIC
from visual_depth.stats.summaries import IS_VARIANT

IS_BASE = pl.col("control").eq_missing("base")
# Base's rows carry the layer count as their cut.
IS_CUT = IS_VARIANT & (pl.col("cut") < pl.col("cut").max())


def main_metric(suffix: str = "") -> pl.Expr:
    return pl.coalesce(pl.when(task=task).then(metric + suffix) for task, metric in MAIN_METRIC.items())


def truth_or_base(truth: pl.Expr, base: pl.Expr) -> pl.Expr:
    return pl.when(truth.count().over("dataset") > 0).then(truth).otherwise(base)


AGREEMENT = main_metric()
AGREEMENT_OF_ANY_FORM = pl.coalesce(AGREEMENT, "index_answer_match")
QUALITY = truth_or_base(main_metric("_truth"), AGREEMENT)


@dataclass(frozen=True)
class Results:
    # Each generating stage's scores under its name and geometry, all weighted; stabilisation, costs and models.
    # What did not run is an empty frame.
    frames: Mapping[str, pl.LazyFrame]
    seed: int
    tolerance: float
    parts_of: int = 1
    """How many claims make up the one at stake, any of which would contradict it."""

    def __getitem__(self, name: str) -> pl.LazyFrame:
        return self.frames[name]

    def models(self) -> list[str]:
        named = pl.concat(frame.select("model").unique() for frame in self.frames.values())
        return named.unique().collect(engine="streaming")["model"].sort().to_list()

    def of(self, model: str) -> Self:
        return replace(self, frames={name: frame.filter(model=model) for name, frame in self.frames.items()})
