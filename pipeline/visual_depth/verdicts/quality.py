"""What a cut's quality is measured by, and what it is compared with, from one model and dataset's scores."""

from dataclasses import dataclass
from functools import cache

import polars as pl

from visual_depth.errors import InputError
from visual_depth.measures.weights import SUMS, UNWEIGHTED
from visual_depth.verdicts.metric import KEY, is_own, own_score
from visual_depth.verdicts.retention import Totals

KEYS = ("stage", "sample", "image", *UNWEIGHTED, "control", "cut", "adapted")


@dataclass(frozen=True)
class Quality:
    against: str
    # Columns: the KEYS, value and, beside each value, the `reference`.
    scores: pl.DataFrame

    def of_cuts(self, stage: str, adapted: bool, layers: int) -> tuple[list[int], Totals]:
        """The stage's cuts short of the full depth, on the samples that have a score at all of them."""
        rows = self.scores.filter(pl.col("control").is_null(), pl.col("cut") < layers, stage=stage, adapted=adapted)
        cuts = rows["cut"].unique().sort().to_list()
        by_image = (
            rows.filter(pl.len().over("sample") == len(cuts))
            .group_by("image", "cut")
            .agg(**SUMS, base=(pl.col("reference") * pl.col("weight")).sort().sum(), samples=pl.len())
            .sort("image", "cut")
        )
        kept, base, heaviest, samples = (
            by_image[column].to_numpy().reshape(-1, max(len(cuts), 1))
            for column in ("total", "base", "heaviest", "samples")
        )
        return cuts, Totals(kept, base[:, 0], heaviest.max(initial=0), int(samples[:, 0].sum()))

    def without_image(self) -> float | None:
        """The share of base's quality that the no-image control keeps."""
        blind = self.scores.filter(control="no_image")
        value, reference = blind.select(pl.col("value", "reference") * pl.col("weight")).sum().row(0)
        return value / reference if reference else None


def quality_of(scores: pl.LazyFrame, metric: str, dataset: str) -> Quality:
    """`scores` holds the weighted truncation and recovery rows, told apart by a column `stage`."""
    scores = scores.with_columns(pl.col("adapted").fill_null(False))
    against, scored = _own_values(scores, metric) if is_own(metric) else _stored_values(scores, metric)
    # A cosine can dip below 0, and the bound needs a floor.
    values = scored.select(*KEYS, pl.col("value").clip(0, 1)).drop_nulls("value").collect()
    if values.is_empty():
        raise InputError(f"{KEY}: dataset '{dataset}' has no '{metric}' scores; does it have answers?")
    if against == "truth":
        base = values.filter(control="base").select("stage", "sample", reference="value")
        return Quality(against, values.join(base, on=["stage", "sample"]))
    # Only truncation measures the noise floor; it serves recovery's samples too.
    floor = values.filter(control="noise_floor").select("sample", reference="value")
    return Quality(against, values.join(floor, on="sample", how="left").with_columns(pl.col("reference").fill_null(1)))


def _stored_values(scores: pl.LazyFrame, metric: str) -> tuple[str, pl.LazyFrame]:
    if scores.select(pl.col(f"{metric}_truth").count()).collect().item():
        return "truth", scores.with_columns(value=f"{metric}_truth")
    return "base", scores.with_columns(value=metric)


def _own_values(scores: pl.LazyFrame, metric: str) -> tuple[str, pl.LazyFrame]:
    rows = (
        scores.filter(pl.col("form").ne_missing("index_answer")).select(*KEYS, "text", "truth", "base_text").collect()
    )
    answered = rows.filter(pl.col("truth").list.len() > 0)
    against, rows = ("truth", answered) if len(answered) else ("base", rows)
    references = pl.col("truth") if against == "truth" else pl.concat_list("base_text")
    # Deep cuts mostly repeat base's text, and the function may be slow.
    score = cache(lambda text, references: own_score(metric, text, list(references)))
    values = [score(text, tuple(given)) for text, given in rows.select("text", references).iter_rows()]
    return against, rows.with_columns(value=pl.Series(values, dtype=pl.Float64)).lazy()
