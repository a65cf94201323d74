"""Summarises one model's and dataset's scores, weighted by subset, into the rows of the tables."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from visual_depth.names import MATCH_METRICS, OUTPUT_METRICS
from visual_depth.scoring.short_answers import YES_OR_NO
from visual_depth.stats.bounds import TAIL, Limits, mean_interval

# Over a group of weighted rows: its weighted sum of `value`, its weight, and the most that its like could weigh.
# Sorting makes a sum independent of the rows' order.
SUMS = {
    "total": (pl.col("value") * pl.col("weight")).sort().sum(),
    "size": pl.col("weight").sort().sum(),
    "heaviest": pl.max_horizontal("weight", "undrawn_weight").sort().sum(),
}
UNWEIGHTED = {"weight": 1.0, "undrawn_weight": 0.0}
PAIR = ("model", "dataset", "task")
SCORE_COLUMNS = {metric: (metric, "base") for metric in (*MATCH_METRICS, *OUTPUT_METRICS)} | {
    f"{metric}_truth": (metric, "truth") for metric in MATCH_METRICS
}
SCORE_LIMITS = (0.0, 1.0)
NOT_NEGATIVE = (0.0, math.inf)
LIMITS = dict.fromkeys((*MATCH_METRICS, *OUTPUT_METRICS), SCORE_LIMITS)
LIMITS |= {"cider": (0.0, 10.0), "first_token_kl": NOT_NEGATIVE}
GAIN_LIMITS = {metric: (least - most, most - least) for metric, (least, most) in LIMITS.items()}
IS_VARIANT = pl.col("control").is_null()
# Of the last state only the last position is read, so a substitution that leaves that alone changes nothing.
IS_INERT = (pl.col("target") == pl.col("target").max()) & (
    (pl.col("modality") == "image") | pl.col("control").eq_missing("keep_last")
)
MME_COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
MME_CATEGORY_POINTS = 200
BENCHMARK_TOTALS = ("mme_perception", "mme_cognition", "mme_total", "mmstar_average")


def score_columns(scores: pl.LazyFrame) -> dict[str, tuple[str, str]]:
    """Returns the metric and the reference of each column of scores, with those of any added metrics."""
    names = (name.removesuffix("_truth") for name in scores.collect_schema() if name.endswith("_truth"))
    pairs = ((name, suffix) for name in names if name not in MATCH_METRICS for suffix in ("", "_truth"))
    return SCORE_COLUMNS | {name + suffix: (name, "truth" if suffix else "base") for name, suffix in pairs}


def weighted_mean(value: pl.Expr) -> pl.Expr:
    """Returns the mean of `value` weighted by the column `weight`, which is null if every value is."""
    weight = pl.col("weight").filter(value.is_not_null()).sum()
    return pl.when(weight > 0).then((value * pl.col("weight")).sum() / weight)


def with_default_weights(rows: pl.LazyFrame) -> pl.LazyFrame:
    present = rows.collect_schema()
    return rows.with_columns(**{name: weight for name, weight in UNWEIGHTED.items() if name not in present})


@dataclass(frozen=True)
class Subsets:
    """The subsets of each dataset, from which samples are weighted.

    Sampling takes subsets in turn, whatever their sizes. Weights give each its share of the source back.
    The fields are by dataset. The samples of a dataset that is not listed count equally.
    """

    of_sample: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    sizes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """The number of samples that each subset has in the source."""

    def weigh(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Adds two weight columns to one stage's rows, computed for each model and dataset from its samples there.

        `weight` averages 1 over samples. `undrawn_weight` is what a sample of the largest subset that sampling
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


def summarise_scores(
    scores: pl.LazyFrame, keys: list[str], seed: int, limits: Mapping[str, Limits] = LIMITS, tail: float = TAIL
) -> pl.DataFrame:
    """Returns a mean with its interval for each group of `keys`, metric and reference."""
    groups, scores, found = [*PAIR, *keys], with_default_weights(scores), []
    for column, (metric, against) in score_columns(scores).items():
        values = scores.select(*groups, "sample", "image", *UNWEIGHTED, value=column).drop_nulls("value").collect()
        # An added metric is taken to have the range of a share, unless a value shows otherwise.
        usual = limits.get(metric) or limits["exact_match"]
        is_within = metric in limits or values["value"].is_between(*usual).all()
        own = usual if is_within else (usual[0] if values["value"].ge(0).all() else -math.inf, math.inf)
        found.append(
            summarise(values, groups, seed, own, tail).with_columns(against=pl.lit(against), metric=pl.lit(metric))
        )
    return pl.concat(found)


def chance(scores: pl.LazyFrame, summary: pl.DataFrame, seed: int) -> pl.DataFrame:
    """Returns what a guess among each question's options would score, for the choice metrics in `summary`."""
    guesses = (
        with_default_weights(scores)
        .filter(control="base", task="choice")
        .unique("sample")
        .select(*PAIR, "sample", "image", *UNWEIGHTED, value=1 / pl.col("choices").list.len())
    )
    scored = summary.filter(pl.col("metric").is_in(["choice_match", "index_answer_match"]))
    metrics = scored.select("against", "metric", control=pl.lit("chance")).unique(maintain_order=True)
    return summarise(guesses.collect(), PAIR, seed, NOT_NEGATIVE).join(
        metrics, how="cross", maintain_order="left_right"
    )


def summarise(
    values: pl.DataFrame, keys: Sequence[str], seed: int, limits: Limits = (-math.inf, math.inf), tail: float = TAIL
) -> pl.DataFrame:
    """Returns the `mean` of `value`, its 95% interval (`low`, `high`) and `n` samples, for each group of `keys`.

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
            low, high = mean_interval(totals, sizes, part["heaviest"].to_numpy(), limits, seed, tail)
            mean = totals.sum(0) / sizes.sum(0)
            # Rounding must not leave the mean outside its interval.
            summaries.append(part.with_columns(mean=mean, low=low.clip(max=mean), high=high.clip(min=mean)))
    return pl.concat(summaries).select(*keys, "mean", pl.col("low", "high").fill_nan(None), "n").sort(keys)


@dataclass(frozen=True)
class Benchmark:
    name: str
    subset_of: Mapping[str, str]
    """The subset of each sample, by its id."""
    subsets: Collection[str]
    """All the subsets that the source has. It is empty where they are not known, as when the config chose some."""


def summarise_totals(scores: pl.LazyFrame, keys: list[str], seed: int, benchmark: Benchmark | None) -> pl.DataFrame:
    """Summarises the scores of a whole dataset that are weighted means, such as F1, as `summarise_scores` does."""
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
    """Yields the rows whose weighted means are precision, recall and F1, with yes as the positive class."""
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
    """Yields the rows of a benchmark's totals, in which every subset counts equally, whatever its size.

    A total that would lack a subset is left out.
    """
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
