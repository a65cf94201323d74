"""The rows of the best setting, from the scores and costs of the methods stage."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import polars as pl

from visual_depth.config.sections import Recommendation
from visual_depth.names import ANY_ENGINE, BASE, OUR_RUNTIME
from visual_depth.scoring.metric import metric_for
from visual_depth.stats.promise import Promise
from visual_depth.stats.weights import UNKNOWN_SIZES
from visual_depth.store.parquet import Row
from visual_depth.verdicts.best_setting import UNCONFIRMED, Setting, best_settings, change_nothing
from visual_depth.verdicts.quality import quality_of


def best_rows(
    scores: pl.LazyFrame, costs: pl.DataFrame, section: Recommendation, unweighted: Collection[str], seed: int
) -> list[Row]:
    """Two for each model and dataset. Nothing is confirmed on the `unweighted` datasets."""
    rows = []
    for model, dataset, task in costs.select("model", "dataset", "task").unique().sort(pl.all()).iter_rows():
        pair, metric = {"model": model, "dataset": dataset}, metric_for(section.metric, task)
        quality = quality_of(scores.filter(**pair), metric, dataset, variant="setting")
        labels, totals = quality.of_settings()
        cost = costs.filter(**pair).rows_by_key("setting", named=True, unique=True, include_key=True)
        if totals.base.any():
            promise = Promise(section.retain, section.confidence, section.looks)
            answers = best_settings(described([cost[each] for each in labels]), totals, promise, section.minimise, seed)
        else:
            nothing = change_nothing(f"Base scores 0 on {metric}, so there is no quality to keep.")
            answers = [
                nothing | {"runs_in": place, "retained": None, "low": None} for place in (ANY_ENGINE, OUR_RUNTIME)
            ]
        if dataset in unweighted:
            answers = [row | UNCONFIRMED | {"low": None, "note": UNKNOWN_SIZES} for row in answers]
        remarks = quality.needless_image(section.retain)
        if not any(row["recommended"] for row in answers):
            remarks += _where_the_time_goes(cost[BASE])
        shared = pair | {"task": task, "metric": metric, "against": quality.against, "n": totals.samples}
        rows += [shared | row | {"note": row["note"] + remarks} for row in answers]
    return rows


def described(costs: Sequence[Row]) -> list[Setting]:
    tried = [(json.loads(row["entry"]), bool(row["adapted"])) for row in costs]
    settings = []
    for row, (entry, adapted), series in zip(costs, tried, series_of(tried), strict=True):
        runs_in = ANY_ENGINE if set(_methods_in(entry)) == {"Resolution"} and not adapted else OUR_RUNTIME
        saved = row["flops_saved"], row["latency_saved"]
        settings.append(Setting(row["setting"], row["method"], series, runs_in, *saved))
    return settings


def series_of(tried: Sequence[tuple[Mapping[str, Any], bool]]) -> list[str]:
    """For each entry, adapted or not. A series is a method or a combination of methods, with adapters or without.

    Where both halves of a combination vary, FLOPs say little about which setting keeps more, and an early failure
    would rule out good ones. So there each setting of the first half gets a series of its own.
    """
    kinds = [(*_methods_in(entry), adapted) for entry, adapted in tried]
    pairs = defaultdict(list)
    for kind, (entry, _) in zip(kinds, tried, strict=True):
        if entry["use"] == "Then":
            pairs[kind].append((str(entry["first"]), str(entry["second"])))
    return [
        f"{kind} {entry['first'] if _is_grid(pairs[kind]) else ''}"
        for kind, (entry, _) in zip(kinds, tried, strict=True)
    ]


def _is_grid(pairs: Sequence[tuple[str, str]]) -> bool:
    """Pairs whose first halves never repeat are one range already."""
    return 1 < len({first for first, _ in pairs}) < len(pairs) and len({second for _, second in pairs}) > 1


def _methods_in(entry: Mapping[str, Any]) -> list[str]:
    return [*_methods_in(entry["first"]), *_methods_in(entry["second"])] if entry["use"] == "Then" else [entry["use"]]


def _where_the_time_goes(base: Row) -> str:
    whole = base["latency_ms"]
    vision, prefill = base["vision_ms"] / whole, base["first_token_ms"] / whole
    return (
        f" Of base's {whole:,.0f} ms a reply, the vision tower takes {vision:.0%}, the decoder's prefill "
        f"{prefill:.0%} and decoding {max(0, 1 - vision - prefill):.0%}."
    )
