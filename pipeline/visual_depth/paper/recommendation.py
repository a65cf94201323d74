"""The recommended cut: one per dataset, with and without an adapter, and one for all tasks.

It is decided as any setting is, with the cuts as one series. Beside it stand the cuts that two predictors would give.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from visual_depth.core import wording
from visual_depth.core.answer_table import outcome_columns
from visual_depth.core.evaluate import evaluate
from visual_depth.core.evidence import Stored
from visual_depth.core.schedules.grid import Ladder
from visual_depth.core.stored_answer import outcome_of
from visual_depth.core.verdict import Outcome
from visual_depth.methods.cuts import Cut
from visual_depth.methods.registry import as_entry
from visual_depth.names import ALL_TASKS, INTERPOLATED, OUR_RUNTIME, TIMED
from visual_depth.paper import geometry, recovery, truncation
from visual_depth.paper.cost import cut_costs
from visual_depth.stats.summaries import weighted_mean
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
    """The advice for one dataset, adapted or not: its row, each tried cut's `retained` and `low`, and every cost."""

    row: Row
    curve: dict[int, tuple[float, float]]
    costs: dict[int, Row]

    @property
    def layers(self) -> int:
        return max(self.costs)

    def at(self, cut: int | None) -> tuple[float, float] | tuple[None, None]:
        return (None, None) if cut is None else self.curve.get(cut, (None, None))


class Recommend(Decide):
    """Writes the recommended cut of each model, for each dataset and for all of them."""

    rule = "recommendation"
    version = 6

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
            for costs in of_model.partition_by("dataset"):
                pair = costs.select("model", "dataset").row(0, named=True)
                shared = pair | {
                    "task": costs["task"][0],
                    "stabilisation_cut": settled.filter(**pair)["layer"].first(),
                }
                advice += self._advise(shared, scores.filter(**pair), {row["cut"]: row for row in costs.to_dicts()})
            rows += [each.row for each in advice]
            rows += [_for_all_tasks(advice, adapted) for adapted in sorted({each.row["adapted"] for each in advice})]
        self.write(self.output(), "recommendation", [rows])

    def _advise(self, shared: Row, scores: pl.LazyFrame, costs: dict[int, Row]) -> Iterator[Advice]:
        layers = max(costs)
        as_settings = [
            row | {"method": "Cut", "entry": json.dumps(as_entry(Cut(cut))), "adapted": False, "runs_in": OUR_RUNTIME}
            for cut, row in sorted(costs.items(), reverse=True)
        ]
        evidence = self.stored_evidence(scores, as_settings)
        stages = set(evidence.quality.scores["stage"].unique())
        sources = {False: "truncation" if "truncation" in stages else "recovery"}
        if "recovery" in stages:
            sources[True] = "recovery"
        vtw_cut = _vtw_cut(scores.filter(stage=sources[False]), self.vtw_threshold, layers)
        for adapted, stage in sources.items():
            is_tried = (pl.col("cut") < layers) & (pl.col("stage") == stage) & (pl.col("adapted") == adapted)
            own = evidence.quality.scores.filter(pl.col("control").is_not_null() | is_tried)
            choice, curve = self._chosen(replace(evidence, quality=replace(evidence.quality, scores=own)), adapted)
            advice = Advice(shared | choice | {"adapted": adapted, "vtw_cut": vtw_cut}, curve, costs)
            advice.row.update(_outcome([advice], advice.row))
            yield advice

    def _chosen(self, evidence: Stored, adapted: bool) -> tuple[Row, dict[int, tuple[float, float]]]:
        """Returns the columns of the shallowest confirmed cut, or of the best estimate, and what each cut keeps."""
        verdict, cuts = evaluate(evidence, Ladder(self.goal)), {row["setting"]: row["cut"] for row in evidence.costs}
        (_, answer), layers = verdict.answers, evidence.costs[0]["cut"]
        named, row = answer.best or answer.estimate, outcome_columns(answer, verdict)
        if adapted and answer.outcome is Outcome.KEEP_BASE:
            row |= {key: f"{row[key]} {wording.ONLY_TRAINED_CUTS}" for key in ("note", "explanation")}
        row |= {"cut": cuts[named.label] if named else layers, "n": verdict.samples}
        curve = {layers: (1.0, 1.0)} | {cuts[each.label]: (each.retained, each.low) for each in verdict.assessments}
        return row | {"metric": verdict.metric, "against": verdict.against}, curve if verdict.base_score else {}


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
    """Returns what the row's cut and the predictors' cuts keep and save, on the dataset where that is least."""
    outcomes = {
        "retained": [each.at(row["cut"])[0] for each in served],
        "low": [each.at(row["cut"])[1] for each in served],
        "stabilisation_retained": [each.at(row["stabilisation_cut"])[0] for each in served],
        "vtw_retained": [each.at(row["vtw_cut"])[0] for each in served],
        **{name: [each.costs[row["cut"]][name] for each in served] for name in SAVINGS},
    }
    sources = {each.costs[row["cut"]].get("latency_source") for each in served}
    least = {name: min(_if_all_known(values), default=None) for name, values in outcomes.items()}
    return least | {"latency_source": INTERPOLATED if INTERPOLATED in sources else None if None in sources else TIMED}


def _if_all_known(values: list[Any]) -> list[Any]:
    return [] if None in values else values


def _for_all_tasks(advice: list[Advice], adapted: bool) -> Row:
    """Returns the row of the shallowest cut that every dataset was tried at and is served by."""
    # A dataset's adapted advice follows its unadapted one, and so replaces it.
    served = list({a.row["dataset"]: a for a in advice if adapted or not a.row["adapted"]}.values())
    rows, layers = [each.row for each in served], served[0].layers
    hardest = max(rows, key=lambda row: row["cut"])
    common = set.intersection(*(set(each.curve) for each in served))
    cut = min((cut for cut in common if cut >= hardest["cut"]), default=layers)
    unconfirmed = [row for row in rows if not row["confirmed"]]

    is_confirmed = cut < layers and not unconfirmed
    outcome = Outcome.CONFIRMED if is_confirmed else min(map(outcome_of, rows), key=list(Outcome).index)
    note = wording.for_all_tasks(hardest["dataset"], unconfirmed, cut < layers, adapted)
    row = {
        "model": hardest["model"],
        "dataset": ALL_TASKS,
        "task": None,
        "cut": cut,
        "adapted": adapted,
        "confirmed": is_confirmed,
        "outcome": Outcome.KEEP_BASE if outcome is Outcome.CONFIRMED and not is_confirmed else outcome,
        "n": sum(row["n"] for row in rows),
        "n_needed": None,
        "note": note,
        "explanation": note,
    }
    if unconfirmed and all(each["n_needed"] for each in unconfirmed):
        row["n_needed"] = sum(each["n_needed"] or each["n"] for each in rows)
    for name in ("metric", "against"):
        row[name] = ", ".join(sorted({each[name] for each in rows}))
    for name in ("stabilisation_cut", "vtw_cut"):
        row[name] = max(_if_all_known([each[name] for each in rows]), default=None)
    return row | _outcome(served, row)


RULE = Rule.of(Recommend, layout.tables("recommendation"))
