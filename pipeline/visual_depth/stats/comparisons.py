"""Compares the settings of different methods: by their Pareto frontier, at equal cost, and at equal budgets."""

import json
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from visual_depth.names import BASE, BUILT_IN_METRICS, MAIN_METRIC, OUTPUT_METRICS
from visual_depth.stats.bounds import TAIL
from visual_depth.stats.summaries import BENCHMARK_TOTALS, GAIN_LIMITS, PAIR, score_columns, summarise_scores
from visual_depth.store.schemas import BILLED, SETTING_COSTS

VARIANT = ["method", "setting", "adapted"]
MEASURE = (*PAIR, "against", "metric")
# A method's distilled settings make a curve of their own.
CURVE = pl.col("method") + pl.when("adapted").then(pl.lit("+adapter")).otherwise(pl.lit(""))
# Where FLOPs are out of reach, the prompt's tokens stand in for them.
WORK = pl.coalesce("gflops", "prompt_tokens")
# Closer than this, two settings' FLOPs differ only by rounding.
SAME_COST = 1e-9
RANDOM_MIX = "random mix"
MIX = {"setting": pl.String, "part": pl.String, "share": pl.Float64}
SPENT = {
    "decoder": pl.coalesce(pl.col("gflops") - pl.col("vision_gflops"), "prompt_tokens"),
    "flops": pl.col("gflops"),
    "latency": pl.col("latency_ms"),
    "tokens": pl.coalesce("mean_image_tokens", "prompt_tokens"),
}
# A cost that rounds to a budget is within it: half of an odd number of tokens is a little over half.
ROUNDING = 0.005


def with_costs(summary: pl.DataFrame, costs: pl.DataFrame, paired: pl.DataFrame) -> pl.DataFrame:
    """Returns a summary's rows of settings, with their costs and the share of base's quality that they keep.

    The summary must also have base's rows. `paired` is the summary of `paired_base`.
    """
    base = summary.filter(control=BASE).select(*MEASURE, base="mean")
    paired = paired.filter(control=BASE).select(*MEASURE, "setting", paired="mean")
    is_paired = pl.col("paired").is_not_null().any().over(*PAIR, "setting")
    rows = (
        summary.filter(pl.col("control").is_null() | (pl.col("control") == BASE))
        .with_columns(pl.col("setting").fill_null(BASE))
        .join(
            costs.select(*PAIR, "setting", *SETTING_COSTS, *BILLED),
            on=[*PAIR, "setting"],
            validate="m:1",
            maintain_order="left",
        )
        .join(base, on=MEASURE, how="left", maintain_order="left")
        .join(paired, on=[*MEASURE, "setting"], how="left", maintain_order="left")
        .with_columns(base=pl.when(is_paired).then("paired").otherwise("base"))
    )
    added = set(summary["metric"]) - {*BUILT_IN_METRICS, *BENCHMARK_TOTALS}
    is_score = ~pl.col("metric").is_in(OUTPUT_METRICS)
    return rows.with_columns(
        retained=pl.when(is_score & (pl.col("base") > 0)).then(pl.col("mean") / pl.col("base")),
        # An added metric may be an error rate, of which less is better.
        on_frontier=pl.when(is_score & ~pl.col("metric").is_in(list(added))).then(on_frontier(WORK).over(MEASURE)),
    ).filter(pl.col("control").is_null())


def paired_base(scores: pl.LazyFrame) -> pl.LazyFrame:
    """Returns base's rows on the samples of each setting that answered only some, as in a search, under its name."""
    samples = pl.col("sample").n_unique()
    partial = scores.filter(pl.col("control").is_null(), samples.over("control", "setting") < samples)
    answered = partial.select("sample", *VARIANT).unique(maintain_order=True)
    return answered.join(scores.filter(control=BASE).drop(VARIANT), on="sample", maintain_order="left_right")


def deciding_metric(rows: pl.DataFrame, best_setting: pl.DataFrame) -> str:
    """Returns the metric that chose one model and dataset's best setting, or the task's main one if `rows` lack it."""
    model, dataset, task = rows.select(PAIR).row(0)
    used = best_setting.filter(model=model, dataset=dataset)["metric"].str.strip_prefix("1 - ")
    return next((metric for metric in used if metric in rows["metric"]), MAIN_METRIC[task])


def on_frontier(cost: pl.Expr) -> pl.Expr:
    """Says of each row whether it is Pareto-optimal: no other is as good in `cost` and `mean`, and better in one."""
    order = pl.arg_sort_by([cost, "mean"], descending=[False, True])
    costs, means = cost.gather(order), pl.col("mean").gather(order)
    is_record = means > means.cum_max().shift(fill_value=-float("inf"))
    # What equals a record, at the record's own cost, shares its place.
    record_cost = pl.when(is_record).then(costs).forward_fill()
    return ((means == means.cum_max()) & (costs == record_cost)).gather(order.arg_sort())


def at_equal_cost(scores: pl.LazyFrame, costs: pl.DataFrame, seed: int) -> Iterator[pl.DataFrame]:
    """Yields each setting's paired score difference from each other method at equal FLOPs, for a model and dataset.

    A rival seldom has a setting of just that cost. Its two neighbouring settings are then mixed, as if each served
    a share of the samples. Base is every method's costliest setting, and nothing is extrapolated.
    The comparisons share the error rate, so on one measure all their intervals hold together with 95% confidence.
    """
    scores = scores.filter(pl.col("control").is_null() | (pl.col("control") == BASE))
    values = scores.select("sample", *score_columns(scores), part=pl.col("setting").fill_null(BASE))
    costs = costs.with_columns(curve=CURVE, work=WORK)
    curves = costs.filter(pl.col("setting") != BASE)["curve"].unique(maintain_order=True)
    rivals = {rival: mixes for rival in curves if not (mixes := _mixes(costs, rival)).is_empty()}
    if not (mixes := _random_mixes(costs)).is_empty():
        rivals[RANDOM_MIX] = mixes
    for rival, mixes in rivals.items():
        tail = TAIL / sum(each["setting"].n_unique() for each in rivals.values())
        theirs = (
            mixes.lazy()
            .join(values, on="part")
            .sort("part")
            .group_by("setting", "sample")
            .agg(_mixed(column).alias(f"{column}_rival") for column in score_columns(scores))
        )
        differences = scores.join(theirs, on=["setting", "sample"]).with_columns(
            pl.col(column) - pl.col(f"{column}_rival") for column in score_columns(scores)
        )
        named = mixes.group_by("setting").agg(rival_settings="part", rival_shares="share")
        summary = summarise_scores(differences.collect().lazy(), VARIANT, seed, GAIN_LIMITS, tail)
        for more in (named, costs.select("setting", "gflops")):
            summary = summary.join(more, on="setting", maintain_order="left")
        yield summary.with_columns(rival=pl.lit(rival))


def _mixed(column: str) -> pl.Expr:
    """Returns a column's mean over the parts of a mix, weighted by share. It is null unless every part has a score."""
    is_whole = pl.col("share").filter(pl.col(column).is_not_null()).sum() > 1 - SAME_COST
    return pl.when(is_whole).then((pl.col(column) * pl.col("share")).sum())


def _mixes(costs: pl.DataFrame, rival: str) -> pl.DataFrame:
    """Returns, for each other method's setting, the mix of the rival's settings and base that has the same cost.

    Each row gives the `share` of one `part`.
    """
    is_theirs = pl.col("curve").is_in([rival, BASE])
    points = dict(costs.filter(is_theirs).select("setting", "work").iter_rows())
    others = costs.filter(~is_theirs).select("setting", "work").iter_rows()
    return pl.DataFrame([row for setting, cost in others for row in _mix(setting, cost, points)], MIX, orient="row")


def _random_mixes(costs: pl.DataFrame) -> pl.DataFrame:
    """Returns each cascade's two settings as a mix of equal cost, as if chance and not confidence routed samples."""
    plain = costs.filter(~pl.col("adapted")).to_dicts()
    by_entry, rows = {row["entry"]: row for row in plain}, list[tuple[str, str, float]]()
    for row in (row for row in plain if row["method"] == "Cascade"):
        entry = json.loads(row["entry"])
        parts = (by_entry.get(entry[key] and json.dumps(entry[key])) for key in ("first", "then"))
        rows += _mix(row["setting"], row["work"], {part["setting"]: part["work"] for part in parts if part})
    return pl.DataFrame(rows, MIX, orient="row")


def _mix(setting: str, cost: float, points: Mapping[str, float]) -> Iterator[tuple[str, str, float]]:
    below = max((each for each in points.values() if each <= cost * (1 + SAME_COST)), default=None)
    above = min((each for each in points.values() if each >= cost * (1 - SAME_COST)), default=None)
    if below is None or above is None:
        return
    upper = (cost - below) / (above - below) if above > below else 1.0
    for end, share in {below: 1 - upper, above: upper}.items():
        alike = [part for part, each in points.items() if each == end]  # Such as those of several seeds.
        yield from ((setting, part, share / len(alike)) for part in alike if share)


def at_equal_budgets(
    methods: pl.DataFrame,
    costs: pl.DataFrame,
    controls: pl.DataFrame,
    best_setting: pl.DataFrame,
    budgets: Sequence[float],
    of: str,
) -> pl.DataFrame:
    """Builds the table that papers print from the stored ones. `budgets` are shares of base's cost of the kind `of`."""
    measures = pl.concat(_measure(rows, best_setting) for rows in methods.partition_by("model", "dataset"))
    base = controls.filter(control=BASE).with_columns(setting=pl.lit(BASE), retained=pl.lit(1.0))
    scores = pl.concat([base, methods], how="diagonal").join(measures, on=measures.columns, maintain_order="left")
    heading = pl.format("{} ({}, against {})", "dataset", "metric", "against")
    by_dataset = scores.with_columns(heading=heading).pivot("heading", index=["model", "setting"], values="mean")
    # A mean over fewer datasets could not be compared with the others.
    kept = (
        scores.with_columns(datasets=pl.col("dataset").n_unique().over("model"))
        .group_by("model", "setting")
        .agg(kept=pl.when(pl.col("retained").count() == pl.first("datasets")).then(pl.mean("retained")))
    )
    shares = _shares_of_base(costs.join(measures, on=["model", "dataset"], how="semi", maintain_order="left"), of)
    chosen = _within(shares.join(kept, on=["model", "setting"], how="semi", maintain_order="left"), budgets)
    for more in (by_dataset, kept):
        chosen = chosen.join(more, on=["model", "setting"], maintain_order="left")
    return chosen


def _measure(rows: pl.DataFrame, best_setting: pl.DataFrame) -> pl.DataFrame:
    """Returns what to compare by: the deciding metric, against the truth, as far as `rows` have them."""
    order = [pl.col("metric") != deciding_metric(rows, best_setting), pl.col("against") != "truth"]
    return rows.sort(order, maintain_order=True).select("model", "dataset", "metric", "against").head(1)


def _shares_of_base(costs: pl.DataFrame, of: str) -> pl.DataFrame:
    """Returns each setting's cost as a share of base's, averaged over its datasets."""
    is_base = pl.col("setting") == BASE
    shares = {kind: SPENT[kind] / SPENT[kind].filter(is_base).first() for kind in (of, "flops")}
    shares = {kind: share.over("model", "dataset").fill_nan(None) for kind, share in shares.items()}
    return (
        costs.select("model", "setting", curve=CURVE, spent=shares[of], all_flops=shares["flops"])
        .group_by("model", "curve", "setting", maintain_order=True)
        .mean()
    )


def _within(shares: pl.DataFrame, budgets: Sequence[float]) -> pl.DataFrame:
    """Returns base, and each method's most expensive setting within each budget. Taking its best would flatter it."""
    columns, parts = ["model", "budget", "setting", "spent", "all_flops"], []
    for own in shares.partition_by("model"):
        parts.append(own.filter(setting=BASE).with_columns(budget=1.0).select(columns))
        for budget in sorted(set(budgets), reverse=True):
            allowed = own.filter(pl.col("setting") != BASE, pl.col("spent") <= budget + ROUNDING)
            costliest = allowed.filter(pl.col("spent") == pl.max("spent").over("curve"))
            costliest = costliest.unique("curve", keep="first", maintain_order=True)
            parts.append(costliest.with_columns(budget=pl.lit(budget, pl.Float64)).select(columns))
    return pl.concat(parts)
