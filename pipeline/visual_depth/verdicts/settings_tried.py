"""The rows of the best setting, from the scores and costs of the methods stage."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import polars as pl

from visual_depth.measures.weights import UNKNOWN_SIZES
from visual_depth.spec.names import ANY_ENGINE, OUR_RUNTIME
from visual_depth.spec.settings import Recommendation
from visual_depth.store.parquet import Row
from visual_depth.verdicts.best_setting import UNCONFIRMED, Setting, best_settings, change_nothing
from visual_depth.verdicts.metric import metric_for
from visual_depth.verdicts.quality import quality_of
from visual_depth.verdicts.retention import Promise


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
            remarks += _where_the_time_goes(cost["base"])
        shared = pair | {"task": task, "metric": metric, "against": quality.against, "n": totals.samples}
        rows += [shared | row | {"note": row["note"] + remarks} for row in answers]
    return rows


def described(costs: Sequence[Row]) -> list[Setting]:
    """A series is a method or a combination of methods, with adapters or without.

    Where both halves of a combination vary, FLOPs say little about which setting keeps more, and an early failure
    would rule out good ones. So there each setting of the first half gets a series of its own.
    """
    by_kind = defaultdict(list)
    for row in costs:
        entry = json.loads(row["entry"])
        by_kind[(*_methods_in(entry), *["adapter"] * bool(row["adapted"]))].append((row, entry))
    settings = {}
    for kind, tried in by_kind.items():
        pairs = [entry for _, entry in tried if entry["use"] == "Then"]
        is_grid = all(len({str(entry[half]) for entry in pairs}) > 1 for half in ("first", "second"))
        # A grid whose first halves never repeat is one range already.
        is_grid &= len({str(entry["first"]) for entry in pairs}) < len(pairs)
        for row, entry in tried:
            series = f"{kind} {entry['first'] if is_grid else ''}"
            runs_in = ANY_ENGINE if set(kind) == {"Resolution"} else OUR_RUNTIME
            saved = row["flops_saved"], row["latency_saved"]
            settings[row["setting"]] = Setting(row["setting"], row["method"], series, runs_in, *saved)
    return [settings[row["setting"]] for row in costs]


def _methods_in(entry: Mapping[str, Any]) -> list[str]:
    return [*_methods_in(entry["first"]), *_methods_in(entry["second"])] if entry["use"] == "Then" else [entry["use"]]


def _where_the_time_goes(base: Row) -> str:
    whole = base["latency_ms"]
    vision, prefill = base["vision_ms"] / whole, base["first_token_ms"] / whole
    return (
        f" Of base's {whole:,.0f} ms a reply, the vision tower takes {vision:.0%}, the decoder's prefill "
        f"{prefill:.0%} and decoding {max(0, 1 - vision - prefill):.0%}."
    )
