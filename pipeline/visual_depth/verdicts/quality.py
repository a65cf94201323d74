"""What a cut's quality is measured by, and what it is compared with, from one model and dataset's scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import polars as pl

from visual_depth.errors import InputError
from visual_depth.scoring.metric import KEY, is_own, own_score
from visual_depth.stats.promise import Totals
from visual_depth.stats.weights import SUMS, UNWEIGHTED

KEYS = ("stage", "sample", "image", *UNWEIGHTED, "control", "adapted")


@dataclass(frozen=True)
class Quality:
    against: str
    # Columns: the KEYS, what names a variant, value and, beside each value, the `reference`.
    scores: pl.DataFrame

    def of_cuts(self, stage: str, adapted: bool, layers: int) -> tuple[list[int], Totals]:
        """The stage's cuts short of the full depth, on the samples that have a score at all of them."""
        rows = self.scores.filter(pl.col("control").is_null(), pl.col("cut") < layers, stage=stage, adapted=adapted)
        return _totals(rows, "cut")

    def of_settings(self) -> tuple[list[str], Totals]:
        """The methods' settings, on the samples that have a score at all of them."""
        return _totals(self.scores.filter(pl.col("control").is_null()), "setting")

    def needless_image(self, retain: float) -> str:
        """A sentence to add to a note, if the no-image control keeps `retain` of base's quality."""
        blind = self.scores.filter(control="no_image")
        value, reference = blind.select(pl.col("value", "reference") * pl.col("weight")).sum().row(0)
        if not reference or value / reference < retain:
            return ""
        return (
            f" With no image the model keeps {value / reference:.0%} of base's quality:"
            " by this metric the task does not need the image."
        )


def _totals(rows: pl.DataFrame, variant: str) -> tuple[list[Any], Totals]:
    variants = rows[variant].unique().sort().to_list()
    by_image = (
        rows.filter(pl.len().over("sample") == len(variants))
        .group_by("image", variant)
        .agg(**SUMS, base=(pl.col("reference") * pl.col("weight")).sort().sum(), samples=pl.len())
        .sort("image", variant)
    )
    kept, base, heaviest, samples = (
        by_image[column].to_numpy().reshape(-1, max(len(variants), 1))
        for column in ("total", "base", "heaviest", "samples")
    )
    return variants, Totals(kept, base[:, 0], heaviest.max(initial=0), int(samples[:, 0].sum()))


def quality_of(scores: pl.LazyFrame, metric: str, dataset: str, variant: str = "cut") -> Quality:
    """`scores` holds weighted rows, and a column `stage` that says where each is from."""
    scores, keys = scores.with_columns(pl.col("adapted").fill_null(False)), (*KEYS, variant)
    against, scored = _own_values(scores, metric, keys) if is_own(metric) else _stored_values(scores, metric)
    # A cosine can dip below 0, and the bound needs a floor.
    values = scored.select(*keys, pl.col("value").clip(0, 1)).drop_nulls("value").collect()
    if values.is_empty():
        raise InputError(f"{KEY}: dataset '{dataset}' has no '{metric}' scores; does it have answers?")
    if against == "truth":
        base = values.filter(control="base").select("stage", "sample", reference="value")
        return Quality(against, values.join(base, on=["stage", "sample"]))
    # Recovery does not measure the noise floor; truncation's serves its samples too.
    floor = values.filter(control="noise_floor").select("sample", reference="value")
    return Quality(against, values.join(floor, on="sample", how="left").with_columns(pl.col("reference").fill_null(1)))


def _stored_values(scores: pl.LazyFrame, metric: str) -> tuple[str, pl.LazyFrame]:
    if scores.select(pl.col(f"{metric}_truth").count()).collect().item():
        return "truth", scores.with_columns(value=f"{metric}_truth")
    return "base", scores.with_columns(value=metric)


def _own_values(scores: pl.LazyFrame, metric: str, keys: Sequence[str]) -> tuple[str, pl.LazyFrame]:
    rows = (
        scores.filter(pl.col("form").ne_missing("index_answer")).select(*keys, "text", "truth", "base_text").collect()
    )
    answered = rows.filter(pl.col("truth").list.len() > 0)
    against, rows = ("truth", answered) if len(answered) else ("base", rows)
    references = pl.col("truth") if against == "truth" else pl.concat_list("base_text")
    # Deep cuts mostly repeat base's text, and the function may be slow.
    score = cache(lambda text, references: own_score(metric, text, list(references)))
    values = [score(text, tuple(given)) for text, given in rows.select("text", references).iter_rows()]
    return against, rows.with_columns(value=pl.Series(values, dtype=pl.Float64)).lazy()
