"""The table that papers print: methods by dataset at equal budgets, with the share of base that each keeps."""

from collections.abc import Sequence

import polars as pl

from visual_depth.names import BASE
from visual_depth.stats.comparisons import CURVE, deciding_metric

SPENT = {
    "decoder": pl.col("gflops") - pl.col("vision_gflops"),
    "flops": pl.col("gflops"),
    "latency": pl.col("latency_ms"),
    "tokens": pl.col("mean_image_tokens"),
}
# A cost that rounds to a budget is within it: half of an odd number of tokens is a little over half.
ROUNDING = 0.005


def at_equal_budgets(
    methods: pl.DataFrame,
    costs: pl.DataFrame,
    controls: pl.DataFrame,
    best_setting: pl.DataFrame,
    budgets: Sequence[float],
    of: str,
) -> pl.DataFrame:
    """`budgets` are shares of what base spends `of` one kind. The arguments before are the stored tables."""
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
    priced = _shares_of_base(costs.join(measures, on=["model", "dataset"], how="semi", maintain_order="left"), of)
    chosen = _within(priced.join(kept, on=["model", "setting"], how="semi", maintain_order="left"), budgets)
    for more in (by_dataset, kept):
        chosen = chosen.join(more, on=["model", "setting"], maintain_order="left")
    return chosen


def _measure(rows: pl.DataFrame, best_setting: pl.DataFrame) -> pl.DataFrame:
    """The deciding metric, against the truth, as far as `rows` have them."""
    order = [pl.col("metric") != deciding_metric(rows, best_setting), pl.col("against") != "truth"]
    return rows.sort(order, maintain_order=True).select("model", "dataset", "metric", "against").head(1)


def _shares_of_base(costs: pl.DataFrame, of: str) -> pl.DataFrame:
    """Each setting's, as a mean over its datasets."""
    is_base = pl.col("setting") == BASE
    shares = {kind: SPENT[kind] / SPENT[kind].filter(is_base).first() for kind in (of, "flops")}
    shares = {kind: share.over("model", "dataset").fill_nan(None) for kind, share in shares.items()}
    return (
        costs.select("model", "setting", curve=CURVE, spent=shares[of], all_flops=shares["flops"])
        .group_by("model", "curve", "setting", maintain_order=True)
        .mean()
    )


def _within(priced: pl.DataFrame, budgets: Sequence[float]) -> pl.DataFrame:
    """Base, and each method's costliest setting within each budget. Taking its best would flatter it."""
    columns, parts = ["model", "budget", "setting", "spent", "all_flops"], []
    for own in priced.partition_by("model"):
        parts.append(own.filter(setting=BASE).with_columns(budget=1.0).select(columns))
        for budget in sorted(set(budgets), reverse=True):
            allowed = own.filter(pl.col("setting") != BASE, pl.col("spent") <= budget + ROUNDING)
            costliest = allowed.filter(pl.col("spent") == pl.max("spent").over("curve"))
            costliest = costliest.unique("curve", keep="first", maintain_order=True)
            parts.append(costliest.with_columns(budget=pl.lit(budget, pl.Float64)).select(columns))
    return pl.concat(parts)
