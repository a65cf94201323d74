"""Summarises a metric that is defined over a corpus, such as BLEU, and so is no mean over the samples."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import polars as pl

from visual_depth.names import MATCH_METRICS
from visual_depth.scoring.added import Added, references_of
from visual_depth.stats.bounds import TAIL
from visual_depth.stats.summaries import PAIR
from visual_depth.store.parquet import Row

Item = TypeVar("Item")
PARTS = 20
SUMMARY = {"against": pl.String, "metric": pl.String, "mean": pl.Float64, "low": pl.Float64, "high": pl.Float64}


def jackknife(
    statistic: Callable[[list[Item]], float], by_image: Sequence[Sequence[Item]]
) -> tuple[float, float, float]:
    """Returns a statistic and its 95% interval, from leaving out each of up to 20 parts of the images in turn."""
    from scipy.special import stdtrit

    count = min(PARTS, len(by_image))

    def without(part: int | None) -> float:
        return statistic([item for index, items in enumerate(by_image) if index % count != part for item in items])

    whole = without(None)
    if count < 2:
        return whole, math.nan, math.nan
    values = [without(part) for part in range(count)]
    margin = stdtrit(count - 1, 1 - TAIL) * np.std(values) * math.sqrt(count - 1)
    # Like any added metric, it is taken to be a share unless a value shows otherwise.
    least, most = 0.0 if min(whole, *values) >= 0 else -math.inf, 1.0 if max(whole, *values) <= 1 else math.inf
    return whole, max(whole - margin, least), min(whole + margin, most)


def summarise_corpora(scores: pl.LazyFrame, keys: Sequence[str], metrics: Sequence[Added]) -> pl.DataFrame:
    """Returns each metric's score of all the replies of each group of `keys`, in the form of `summarise_scores`."""
    groups = [*PAIR, *keys]
    schema: dict[str, Any] = {**scores.select(groups).collect_schema(), **SUMMARY, "n": pl.Int64}
    if not metrics:
        return pl.DataFrame(schema=schema)
    columns = dict.fromkeys([*groups, "sample", "image", "form", "section", "text", "base_text", "truth"])
    # A sample that base failed on has no scores.
    rows = (
        scores.filter(pl.any_horizontal(pl.col(MATCH_METRICS).is_not_null()))
        .select(*columns)
        .collect()
        .sort("image", maintain_order=True)
    )
    found = [
        dict(zip(groups, names, strict=True)) | summary
        for names, own in rows.group_by(groups)
        for summary in _summaries(own, metrics)
    ]
    return pl.DataFrame(found, schema).fill_nan(None).sort("against", "metric", *groups)


def _summaries(rows: pl.DataFrame, metrics: Sequence[Added]) -> Iterator[Row]:
    for against, suffix in (("base", ""), ("truth", "_truth")):
        scored = [(row, texts) for row in rows.to_dicts() if (texts := references_of(row).get(suffix))]
        by_image: dict[str, list[tuple[str, tuple[str, ...]]]] = {}
        for row, references in scored:
            by_image.setdefault(row["image"], []).append((row["text"], references))
        for metric in metrics if scored else ():
            mean, low, high = jackknife(metric.of_corpus, list(by_image.values()))
            n = len({row["sample"] for row, _ in scored})
            yield {"against": against, "metric": metric.name, "mean": mean, "low": low, "high": high, "n": n}
