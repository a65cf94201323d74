"""Breaks a setting's quality down by sample, and by subset: those that the data declare, and a document's fields."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from visual_depth.core.score import Quality, row_limit
from visual_depth.names import BASE, FIELD
from visual_depth.stats.noninferiority import (
    AlphaShare,
    QualityTarget,
    Totals,
    falls_short,
    least_kept,
    log_wealth,
    most_kept,
)
from visual_depth.store.parquet import Row

# The keys of JSON that is no form, but a mapping from names that vary, are rare. Only the commonest are fields.
MOST_FIELDS = 50


def changes(quality: Quality, label: str) -> pl.DataFrame:
    """Returns each sample that a setting and base have answered, with both replies and scores, the worst loss first."""
    bases = quality.bases.select("sample", base_text="text")
    own = quality.scores.filter(pl.col("control").is_null(), setting=label).join(bases, on="sample")
    subset = pl.col("subsets").list.filter(~pl.element().str.starts_with(FIELD)).list.first()
    rows = own.select("sample", subset.alias("subset"), "base_text", "text", base_score="reference", score="value")
    return rows.sort(pl.col("score") - pl.col("base_score"), "sample")


def subset_totals(
    quality: Quality, label: str, order: Sequence[str] | None = None, declared: Iterable[str] = ()
) -> dict[str, Totals]:
    """Returns a setting's scores by image in each subset, and in each `declared` one that it has not come to.

    Every image keeps its place in the `order`, and counts for nothing in a subset that it is not in.
    """
    own = quality.scores.filter(pl.col("control").is_null(), "has_image", setting=label)
    rows = own.select("image", "value", "reference", subset="subsets").explode("subset").drop_nulls("subset")
    if quality.metric == "json_fields":
        rows = pl.concat([rows, _by_field(quality, own)])
    places = {image: place for place, image in enumerate(sorted(set(own["image"])) if order is None else order)}
    rows = rows.filter(pl.col("image").is_in(list(places)))
    found = {name: _totals(rows.clear(), places) for name in declared}
    found |= {each["subset"][0]: _totals(each, places) for each in rows.partition_by("subset")}
    return dict(sorted(found.items()))


def _by_field(quality: Quality, own: pl.DataFrame) -> pl.DataFrame:
    def fields(rows: pl.DataFrame, name: str) -> pl.DataFrame:
        listed = rows.select("sample", "image", "field_scores").explode("field_scores").unnest("field_scores")
        return listed.drop_nulls("subset").rename({"score": name}).unique(["sample", "subset"])

    beside = quality.scores.filter(control=BASE if quality.against == "truth" else "noise_floor")
    rows = fields(own, "value").join(fields(beside, "reference"), on=["sample", "image", "subset"], how="left")
    common = rows["subset"].value_counts().sort(-pl.col("count").cast(pl.Int64), "subset").head(MOST_FIELDS)["subset"]
    rows = rows.filter(pl.col("subset").is_in(common.to_list()))
    return rows.select("image", "value", pl.col("reference").fill_null(1), "subset")


def _totals(rows: pl.DataFrame, places: Mapping[str, int]) -> Totals:
    """Sums one subset's rows by image. Within a subset the samples weigh alike, as they were drawn alike."""
    most, at = row_limit(rows["image"]), np.array([places[image] for image in rows["image"]], int)
    counts = np.bincount(at, minlength=len(places))
    weights = np.minimum(1, most / counts[at])
    sums = (np.bincount(at, rows[name].to_numpy() * weights, len(places)) for name in ("value", "reference"))
    kept, base = (each.astype(np.float64) for each in sums)
    return Totals(kept, base, most, len(rows), float(weights.sum()), int((counts == 0).sum()))


class Subset(NamedTuple):
    """A setting's scores in one subset, with the share of the error rate that falls to a test of it."""

    name: str
    totals: Totals
    share: float

    def falls_short(self, target: QualityTarget) -> bool:
        return falls_short(self.totals, self.share, target)

    def row(self, target: QualityTarget) -> Row:
        """Returns its row of `tables/subsets.parquet`. Each bound holds for all the subsets together."""
        totals = self.totals
        row: Row = {"subset": self.name, "n": totals.samples, "falls_short": self.falls_short(target)}
        row |= {"base_quality": totals.base.sum() / totals.weight, "quality": totals.kept.sum() / totals.weight}
        if totals.base.any():
            low, high = least_kept(totals, [AlphaShare(self.share)], target), most_kept(totals, self.share, target)
            row |= {"retained": totals.retained, "low": low, "high": high if np.isfinite(high) else None}
        return row


def tested_subsets(totals: Mapping[str, Totals], share: float = 1) -> list[Subset]:
    """Returns the subsets that have samples, among which this share of the error rate is divided."""
    return [Subset(name, own, share / len(totals)) for name, own in totals.items() if own.samples]


def weak_subsets(totals: Mapping[str, Totals], target: QualityTarget) -> list[Row]:
    """Returns the rows of the subsets in which a setting is shown to fall short, allowing for their number."""
    return [each.row(target) for each in tested_subsets(totals) if each.falls_short(target)]


def hardest(
    whole: Totals, subsets: Mapping[str, Totals], alphas: Sequence[AlphaShare], target: QualityTarget
) -> tuple[str | None, Totals]:
    """Returns the subset that is furthest from being confirmed, or None for the whole, and its scores.

    A setting passes only if every part does, and then so does a bad part. So the parts need no correction.
    """
    parts: list[tuple[str | None, Totals]] = [(None, whole), *subsets.items()]
    return min(parts, key=lambda part: log_wealth(part[1], alphas, target)) if subsets else parts[0]
