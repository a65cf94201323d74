"""The rows of the recommendation: a cut per dataset, with and without an adapter, and one for all tasks."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from visual_depth.config.sections import Recommendation
from visual_depth.names import ALL_TASKS
from visual_depth.scoring.metric import metric_for
from visual_depth.stats.promise import Promise, Retention, Totals, assess, outlook_for, samples_needed
from visual_depth.stats.weights import UNKNOWN_SIZES, weighted_mean
from visual_depth.store.parquet import Row
from visual_depth.verdicts.quality import quality_of
from visual_depth.verdicts.savings import SAVINGS, savings

VTW_FIRST_CUT = 5


@dataclass(frozen=True)
class Advice:
    """For one dataset, adapted or not: its row, and the `retained` and `low` of each cut that was tried."""

    row: Row
    curve: dict[int, tuple[float, float]]
    cost: pl.DataFrame
    layers: int
    weighted: bool = True

    def at(self, cut: int | None) -> tuple[float, float] | tuple[None, None]:
        return (None, None) if cut is None else self.curve.get(cut, (None, None))


def recommend(
    scores: pl.LazyFrame,
    costs: pl.DataFrame,
    stabilisation: pl.DataFrame,
    settings: Recommendation,
    unweighted: Collection[str],
    seed: int,
) -> list[Row]:
    """`scores` holds the weighted truncation and recovery rows, told apart by a column `stage`.

    Nothing is confirmed on the `unweighted` datasets, whose subsets' sizes are unknown.
    """
    pairs = scores.filter(control="base").select("model", "dataset", "task", layers="cut").unique().collect()
    settled = stabilisation.filter(modality="image", metric="entropy")
    rows = []
    for _, datasets in pairs.sort("model", "dataset").group_by("model", maintain_order=True):
        advice: list[Advice] = []
        for model, dataset, task, layers in datasets.iter_rows():
            pair = {"model": model, "dataset": dataset}
            shared = {**pair, "task": task, "stabilisation_cut": settled.filter(**pair)["layer"].first()}
            for each in _advise(shared, scores.filter(**pair), costs.filter(**pair), layers, settings, seed):
                advice.append(_withheld(each) if dataset in unweighted else each)
        rows += [each.row for each in advice]
        rows += [_for_all_tasks(advice, adapted) for adapted in sorted({a.row["adapted"] for a in advice})]
    return rows


def _advise(
    shared: Row, scores: pl.LazyFrame, cost: pl.DataFrame, layers: int, settings: Recommendation, seed: int
) -> Iterator[Advice]:
    metric = metric_for(settings.metric, shared["task"])
    quality = quality_of(scores, metric, shared["dataset"])
    stages = set(quality.scores["stage"].unique())
    sources = {False: "truncation" if "truncation" in stages else "recovery"}
    if "recovery" in stages:
        sources[True] = "recovery"
    vtw_cut = _vtw_cut(scores.filter(stage=sources[False]), settings.vtw_threshold, layers)
    promise = Promise(settings.retain, settings.confidence, settings.looks)

    for adapted, stage in sources.items():
        cuts, totals = quality.of_cuts(stage, adapted, layers)
        curve = {layers: (1.0, 1.0)}
        if not cuts:
            choice = _no_cut(layers, "No cut short of the full depth was scored.")
        elif not totals.base.any():
            choice, curve = _no_cut(layers, f"Base scores 0 on {metric}, so there is no quality to keep."), {}
        else:
            retention = assess(totals, promise, seed)
            choice = _choose(retention, totals, cuts, layers, promise, seed)
            curve |= zip(cuts, zip(retention.retained.tolist(), retention.low.tolist(), strict=True), strict=True)
            if adapted and choice["cut"] == layers:
                choice["note"] += " Or add a deeper cut to recovery.cuts: this row knows only the trained ones."
        choice["note"] += quality.needless_image(settings.retain)
        described = {"adapted": adapted, "metric": metric, "against": quality.against, "n": totals.samples}
        advice = Advice(shared | described | choice | {"vtw_cut": vtw_cut}, curve, cost, layers)
        advice.row.update(_outcome([advice], advice.row))
        yield advice


def _no_cut(layers: int, why: str) -> Row:
    return {"cut": layers, "confirmed": False, "n_needed": None, "note": f"{why} Keep all {layers} layers."}


def _choose(retention: Retention, totals: Totals, cuts: list[int], layers: int, promise: Promise, seed: int) -> Row:
    confirmed, estimated = retention.confirmed_from, retention.estimated_from
    if estimated == len(cuts):
        return _no_cut(
            layers,
            f"On {totals.samples} samples even the deepest cut tried, {cuts[-1]}, keeps only "
            f"{retention.retained[-1]:.1%} of base's quality, short of {100 * promise.retain:g}%.",
        )
    needed = samples_needed(totals, estimated, promise, seed) if estimated < confirmed else None
    outlook = outlook_for(needed, len(totals.base), promise)
    if confirmed == len(cuts):
        note = (
            f"Too few samples ({totals.samples}) to confirm a cut. Cut {cuts[estimated]} is the best estimate; "
            f"{outlook}. Only the uncut model is sure to keep its quality."
        )
        return {"cut": cuts[estimated], "confirmed": False, "n_needed": needed, "note": note}
    note = f"Confirmed on {len(totals.base):,} images."
    if estimated < confirmed:
        note += f" Cut {cuts[estimated]} may do as well; {outlook}."
    return {"cut": cuts[confirmed], "confirmed": True, "n_needed": None, "note": note}


def _withheld(advice: Advice) -> Advice:
    withheld = {"confirmed": False, "low": None, "n_needed": None, "note": UNKNOWN_SIZES}
    return replace(advice, row=advice.row | withheld, weighted=False)


def _vtw_cut(scores: pl.LazyFrame, threshold: float, layers: int) -> int | None:
    divergence = (
        scores.filter(pl.col("control").is_null(), pl.col("adapted").ne_missing(True))
        .group_by("cut")
        .agg(weighted_mean(pl.col("first_token_kl")))
        .drop_nulls()
        .collect()
    )
    close = [cut for cut, kl in divergence.iter_rows() if cut >= VTW_FIRST_CUT and kl <= threshold]
    return min(close, default=layers) if len(divergence) else None


def _outcome(served: list[Advice], row: Row) -> Row:
    """What the row's cut and the predictors' cuts keep and save, on the dataset where that is least."""
    saved = [savings(each.cost, row["cut"]) for each in served]
    outcomes = {
        "retained": [each.at(row["cut"])[0] for each in served],
        "low": [each.at(row["cut"])[1] for each in served],
        "stabilisation_retained": [each.at(row["stabilisation_cut"])[0] for each in served],
        "vtw_retained": [each.at(row["vtw_cut"])[0] for each in served],
        **{name: [shares[name] for shares in saved] for name in SAVINGS},
    }
    return {name: min(_if_all_known(values), default=None) for name, values in outcomes.items()}


def _if_all_known(values: list[Any]) -> list[Any]:
    return [] if None in values else values


def _for_all_tasks(advice: list[Advice], adapted: bool) -> Row:
    """The shallowest cut that every dataset was tried at and is served by."""
    # A dataset's adapted advice follows its unadapted one, and so replaces it.
    served = list({a.row["dataset"]: a for a in advice if adapted or not a.row["adapted"]}.values())
    rows, layers = [each.row for each in served], served[0].layers
    hardest = max(rows, key=lambda row: row["cut"])
    common = set.intersection(*(set(each.curve) for each in served))
    cut = min((cut for cut in common if cut >= hardest["cut"]), default=layers)
    unconfirmed = [row for row in rows if not row["confirmed"]]

    notes = [f"The deepest cut is needed by {hardest['dataset']}."]
    if cut == layers:
        notes.append(f"No cut tried serves every task. Keep all {layers} layers.")
    elif unweighted := [each.row["dataset"] for each in served if not each.weighted]:
        notes.append(f"It cannot be confirmed while the subsets' sizes are unknown in {', '.join(unweighted)}.")
    elif unconfirmed:
        notes.append(f"Too few samples to confirm it on {', '.join(row['dataset'] for row in unconfirmed)}.")
    if adapted:
        notes.append("Each dataset uses its own adapter, or none if none was trained.")
    row = {
        "model": hardest["model"],
        "dataset": ALL_TASKS,
        "task": None,
        "cut": cut,
        "adapted": adapted,
        "confirmed": cut < layers and not unconfirmed,
        "n": sum(row["n"] for row in rows),
        "n_needed": None,
        "note": " ".join(notes),
    }
    if unconfirmed and all(each["n_needed"] for each in unconfirmed):
        row["n_needed"] = sum(each["n_needed"] or each["n"] for each in rows)
    for name in ("metric", "against"):
        row[name] = ", ".join(sorted({each[name] for each in rows}))
    for name in ("stabilisation_cut", "vtw_cut"):
        row[name] = max(_if_all_known([each[name] for each in rows]), default=None)
    return row | _outcome(served, row) | ({} if all(each.weighted for each in served) else {"low": None})
