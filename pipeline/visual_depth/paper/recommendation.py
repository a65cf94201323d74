"""The recommended cut: one per dataset, with and without an adapter, and one for all tasks.

It is decided as any setting is, with the cuts as one series. Beside it stand the cuts that two predictors would give.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from visual_depth.core.decide import Candidate, Decision, pick
from visual_depth.core.verdict import NO_CHANGE, TOO_FEW, measured_against, no_quality, outlook, too_few, withheld
from visual_depth.names import ALL_TASKS, OUR_RUNTIME
from visual_depth.paper import geometry, recovery, truncation
from visual_depth.paper.cost import cut_costs
from visual_depth.stats.summaries import PAIR, weighted_mean
from visual_depth.store.parquet import Row
from visual_depth.store.schemas import TIME_SAVED
from visual_depth.study import layout
from visual_depth.study.decision import Decide
from visual_depth.study.job import Rule
from visual_depth.study.study import Study

VTW_FIRST_CUT = 5
SAVINGS = ("flops_saved", *TIME_SAVED, "cache_saved")


@dataclass(frozen=True)
class Advice:
    """For one dataset, adapted or not: its row, the `retained` and `low` of each cut tried, and every cut's price."""

    row: Row
    curve: dict[int, tuple[float, float]]
    prices: dict[int, Row]

    @property
    def layers(self) -> int:
        return max(self.prices)

    def at(self, cut: int | None) -> tuple[float, float] | tuple[None, None]:
        return (None, None) if cut is None else self.curve.get(cut, (None, None))


class Recommend(Decide):
    rule = "recommendation"
    version = 5

    @classmethod
    def plan(cls, study: Study) -> dict[str, Any]:
        stages = (truncation.STAGE, recovery.STAGE)
        inputs = {stage.name: stage.scores(study) for stage in stages} | {"costs": cut_costs(study, *stages)}
        return cls.on(study, **inputs, **geometry.STAGE.table_inputs(study, "stabilisation"))

    def run(self) -> None:
        scores = pl.concat(self.weighted(stage, stage) for stage in ("truncation", "recovery"))
        scores = scores.with_columns(setting=pl.format("Cut({})", "cut"))
        settled = self.read("stabilisation", "stabilisation").filter(modality="image", metric="entropy")
        rows = []
        for of_model in self.read("costs", "cost").sort("model", "dataset").partition_by("model"):
            advice: list[Advice] = []
            for prices in of_model.partition_by("dataset"):
                pair = prices.select("model", "dataset").row(0, named=True)
                shared = pair | {
                    "task": prices["task"][0],
                    "stabilisation_cut": settled.filter(**pair)["layer"].first(),
                }
                advice += self._advise(shared, scores.filter(**pair), {row["cut"]: row for row in prices.to_dicts()})
            rows += [each.row for each in advice]
            rows += [_for_all_tasks(advice, adapted) for adapted in sorted({each.row["adapted"] for each in advice})]
        self.write(self.output(), "recommendation", [rows])

    def _advise(self, shared: Row, scores: pl.LazyFrame, prices: dict[int, Row]) -> Iterator[Advice]:
        (quality, doubts), layers = self.judged(scores, *(shared[key] for key in PAIR)), max(prices)
        stages = set(quality.scores["stage"].unique())
        sources = {False: "truncation" if "truncation" in stages else "recovery"}
        if "recovery" in stages:
            sources[True] = "recovery"
        vtw_cut = _vtw_cut(scores.filter(stage=sources[False]), self.vtw_threshold, layers)

        for adapted, stage in sources.items():
            by_cut = quality.totals(pl.col("cut") < layers, stage=stage, adapted=adapted)
            totals = next(iter(by_cut.values()), None)
            curve = {layers: (1.0, 1.0)}
            if not totals:
                choice = _unconfirmed(layers, "No cut short of the full depth was scored.")
            elif not totals.base.any():
                choice, curve = _unconfirmed(layers, withheld([no_quality(quality), *doubts], totals)), {}
            else:
                tried = [row for _, row in sorted(prices.items(), reverse=True) if row["setting"] in by_cut]
                candidates = [Candidate.of(row, "Cut", OUR_RUNTIME) for row in tried]
                decision = Decision(candidates, by_cut, self.target, self.seed, doubts)
                cuts = {row["setting"]: row["cut"] for row in tried}
                choice = _choose(decision, cuts, layers)
                curve |= {cuts[each.candidate.label]: (each.retained, each.low) for each in decision.assessed}
                if adapted and choice["note"].startswith(NO_CHANGE):
                    choice["note"] += " Or add a deeper cut to recovery.cuts: this row knows only the trained ones."
            choice["note"] += measured_against(quality)
            described = {"adapted": adapted, "metric": quality.metric, "against": quality.against}
            described["n"] = totals.samples if totals else 0
            advice = Advice(shared | described | choice | {"vtw_cut": vtw_cut}, curve, prices)
            advice.row.update(_outcome([advice], advice.row))
            yield advice


def _unconfirmed(cut: int, note: str) -> Row:
    return {"cut": cut, "confirmed": False, "n_needed": None, "note": note}


def _choose(decision: Decision, cuts: Mapping[str, int], layers: int) -> Row:
    """The shallowest cut that is confirmed, or else the best estimate."""
    (best, estimate), totals, deepest = pick(decision.assessed), decision.totals, decision.assessed[-1]
    if decision.doubts:
        return _unconfirmed(cuts[estimate.candidate.label] if estimate else layers, withheld(decision.doubts, totals))
    if not estimate:
        found = (
            f"The deepest cut tried, {cuts[deepest.candidate.label]}, keeps {deepest.retained:.1%} of base's quality"
        )
        if not decision.rules_out([deepest]):
            return _unconfirmed(layers, f"{too_few(decision)} {found} on them.")
        bar = f"{100 * decision.target.retain:g}%"
        return _unconfirmed(layers, f"{NO_CHANGE} {found} on {totals.samples:,} samples, short of {bar}.")
    estimated = cuts[estimate.candidate.label]
    if best:
        note = f"Confirmed on {totals.images:,} images."
        if estimate is not best:
            note += f" Cut {estimated} may do as well; {outlook(decision, estimate)[1]}."
        return {"cut": cuts[best.candidate.label], "confirmed": True, "n_needed": None, "note": note}
    needed, p_feasible = outlook(decision, estimate)
    note = f"{TOO_FEW} No cut is confirmed on {totals.samples:,} samples. Cut {estimated} is the best estimate; {p_feasible}."
    return {"cut": estimated, "confirmed": False, "n_needed": needed, "note": note}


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
    outcomes = {
        "retained": [each.at(row["cut"])[0] for each in served],
        "low": [each.at(row["cut"])[1] for each in served],
        "stabilisation_retained": [each.at(row["stabilisation_cut"])[0] for each in served],
        "vtw_retained": [each.at(row["vtw_cut"])[0] for each in served],
        **{name: [each.prices[row["cut"]][name] for each in served] for name in SAVINGS},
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
    if unconfirmed:
        notes = [f"{row['dataset']}: {row['note']}" for row in unconfirmed]
    elif cut == layers:
        notes.append("No cut was tried that serves every task.")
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
    return row | _outcome(served, row)


RULE = Rule.of(Recommend, layout.tables("recommendation"))
