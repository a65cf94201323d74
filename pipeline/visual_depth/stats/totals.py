"""Scores of a whole dataset that are no plain mean over its rows.

Each is a weighted mean, so it gets the same intervals as every other score.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import polars as pl

from visual_depth.scoring.short_answers import YES_OR_NO
from visual_depth.stats.summaries import PAIR, SCORE_LIMITS, summarise
from visual_depth.stats.weights import with_default_weights

MME_COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
MME_CATEGORY_POINTS = 200


@dataclass(frozen=True)
class Benchmark:
    name: str
    subset_of: Mapping[str, str]
    """By sample."""
    subsets: Collection[str]
    """All that the source has. Empty where they are not known, as when the config chose some."""


def summarise_totals(scores: pl.LazyFrame, keys: list[str], seed: int, benchmark: Benchmark | None) -> pl.DataFrame:
    """A row for each group of `keys` and each such score that applies, as `summarise_scores` gives them."""
    groups, scores = [*PAIR, *keys], with_default_weights(scores)
    totals = list(_yes_and_no(scores, is_pope=benchmark is not None and benchmark.name == "pope"))
    if benchmark:
        totals += _over_subsets(scores, groups, benchmark)
    columns = [*groups, "sample", "image", "value", "weight", "undrawn_weight"]
    return pl.concat(
        summarise(rows.select(columns).collect(), groups, seed, SCORE_LIMITS).with_columns(
            pl.col("mean", "low", "high") * scale, against=pl.lit("truth"), metric=pl.lit(metric)
        )
        for metric, rows, scale in totals
    )


def _yes_and_no(scores: pl.LazyFrame, is_pope: bool) -> Iterator[tuple[str, pl.LazyFrame, int]]:
    """With yes as the positive class."""
    if is_pope:  # It compares the whole reply, and leaves out one that is neither word.
        said = pl.col("text").str.strip_chars().str.to_lowercase()
        asked = scores.filter(said.is_in(["yes", "no"]))
    else:
        said = pl.col("text").str.extract(YES_OR_NO).str.to_lowercase()
        asked = scores.filter(pl.col("yes_no_accuracy_truth").is_not_null())
    says_yes, is_yes = said.eq_missing("yes"), pl.col("truth").list.first().str.contains("(?i)yes")
    asked = asked.with_columns(value=(says_yes & is_yes).cast(pl.Float64))
    yield "precision", asked.filter(says_yes), 1
    yield "recall", asked.filter(is_yes), 1
    # F1 is 2 TP / (2 TP + FP + FN): a mean in which a true positive counts twice, and a true negative not at all.
    twice = {"weight": pl.col("weight") * (1 + pl.col("value")), "undrawn_weight": 2 * pl.col("undrawn_weight")}
    yield "f1", asked.filter(says_yes | is_yes).with_columns(**twice), 1


def _over_subsets(
    scores: pl.LazyFrame, groups: list[str], benchmark: Benchmark
) -> Iterator[tuple[str, pl.LazyFrame, int]]:
    """Every subset counts alike, whatever its size. A total that would lack one is left out."""
    subsets = set(benchmark.subsets)
    cognition = subsets & set(MME_COGNITION)
    parts = {
        "mme": {"mme_perception": subsets - cognition, "mme_cognition": cognition, "mme_total": subsets},
        "mmstar": {"mmstar_average": subsets},
    }
    for metric, own in parts.get(benchmark.name, {}).items():
        subset = pl.col("sample").replace_strict(dict(benchmark.subset_of), return_dtype=pl.String)
        rows = (
            scores.with_columns(subset=subset, value="benchmark_score_truth")
            .filter(pl.col("value").is_not_null(), pl.col("subset").is_in(list(own)))
            .filter(pl.col("subset").n_unique().over(groups) == len(own))
            .with_columns(weight=1 / pl.len().over(*groups, "subset"), undrawn_weight=0.0)
        )
        yield metric, rows, MME_CATEGORY_POINTS * len(own) if benchmark.name == "mme" else 1
