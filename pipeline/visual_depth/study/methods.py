"""The stage `methods`: every setting of every method beside base and its controls, their costs, and the best one."""

import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from visual_depth.core.ask import Asked, Case, settings_and_controls
from visual_depth.core.decide import decide
from visual_depth.core.score import quality_of
from visual_depth.errors import InputError
from visual_depth.figures.methods import CAPTION, sheet
from visual_depth.methods.registry import as_entry, use_of
from visual_depth.scoring.metric import metric_for
from visual_depth.stats import comparisons
from visual_depth.stats.summaries import PAIR
from visual_depth.study import layout
from visual_depth.study.decision import Decide, Price
from visual_depth.study.experiment import Experiment
from visual_depth.study.job import Rule
from visual_depth.study.settings import StoredSetting, layer_order
from visual_depth.study.stage import Batches, Figure, Stage, Tables
from visual_depth.study.study import Pair, Study
from visual_depth.study.training import Calibration, adapter_files


class Methods(Experiment):
    rule = stage = "methods"
    minutes = 120

    methods: list[StoredSetting]

    @classmethod
    def settings_for(cls, study: Study, pair: Pair) -> dict[str, Any]:
        return {"methods": study.methods(pair).settings}

    @classmethod
    def inputs_for(cls, study: Study, pair: Pair) -> dict[str, list[str]]:
        settings = study.methods(pair).settings
        adapters = adapter_files(pair, (each.adapter for each in settings if each.adapter))
        return adapters | Calibration.needed_by(study, pair, settings)

    def requests(self, case: Case) -> Iterator[Asked]:
        return settings_and_controls(case, (each.rebuilt(case.model.layer_order) for each in self.methods))


class MethodCosts(Price):
    rule = "method_costs"
    stage = "methods"

    methods: list[StoredSetting]

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str) -> dict[str, Any]:
        pair = Pair(model, dataset)
        settings = study.methods(pair).settings
        inputs = {"generations": Methods.files(study, pair), **Calibration.needed_by(study, pair, settings)}
        return cls.on(study, pair, **inputs) | study.config.cost.model_dump() | {"methods": settings}

    def run(self) -> None:
        for path in self.paths("generations"):
            if self.footers[path].provenance["settings"]["methods"] != self.settings["methods"]:
                raise InputError(f"a method's code was edited after {path} was made: run again")
        order = layer_order(self.paths("calibration"))
        settings = [each.rebuilt(order) for each in self.methods]
        rows, provenance = self.priced(settings)
        for row, setting, stored in zip(rows[1:], settings, self.methods, strict=True):
            row["entry"], row["sources"] = json.dumps(as_entry(setting.method, use_of)), json.dumps(stored.sources)
            row["adapter"] = stored.adapter and f"adapters/{self.model}/{self.dataset}/{stored.adapter}"
        self.write(self.output(), "method_costs", [rows], **provenance)


def _costs(study: Study) -> list[str]:
    return [layout.path(layout.METHOD_COSTS, **pair._asdict()) for pair in STAGE.pairs(study)]


class MethodsTables(Tables):
    @classmethod
    def names(cls, stage: str) -> list[str]:
        return [*super().names(stage), "method_costs", "method_differences"]

    @classmethod
    def plan(cls, study: Study, stage: Stage) -> dict[str, Any]:
        return super().plan(study, stage) | {"inputs": {"results": stage.scores(study), "costs": _costs(study)}}

    def variants(self) -> pl.DataFrame:
        return comparisons.priced(self.summary, self.read("costs", "method_costs"))

    def tables(self) -> list[Batches]:
        costs = self.read("costs", "method_costs")
        differences = (
            rows.to_arrow()
            for scores, own in zip(self.by_pair, costs.partition_by(*PAIR), strict=True)
            for rows in comparisons.at_equal_cost(scores.collect().lazy(), own, self.seed)
        )
        return [*super().tables(), [costs.to_arrow()], differences]


class BestSetting(Decide):
    """Two rows for each model and dataset: the best setting for any engine, and for our runtime."""

    rule = "best_setting"

    @classmethod
    def plan(cls, study: Study) -> dict[str, Any]:
        STAGE.check_runs(study)
        return cls.on(study, scores=STAGE.scores(study), costs=_costs(study))

    def run(self) -> None:
        scores, costs, rows = self.weighted("scores", "methods"), self.read("costs", "method_costs"), []
        for model, dataset, task in costs.select(PAIR).unique().sort(pl.all()).iter_rows():
            pair, metric = {"model": model, "dataset": dataset}, metric_for(self.metric, task)
            quality, prices = quality_of(scores.filter(**pair), metric, dataset), costs.filter(**pair).to_dicts()
            answers = decide(quality, prices, metric, self.promise, self.minimise, self.seed).answers
            rows += [pair | row | {"task": task, "note": row["note"] + self._doubts(model, dataset)} for row in answers]
        self.write(self.output(), "best_setting", [rows])

    def _doubts(self, model: str, dataset: str) -> str:
        """What the scoring and the timing warned of. The note is shown wherever the answer is."""
        scores = layout.path(layout.SCORES, stage="methods", model=model, dataset=dataset)
        costs = layout.path(layout.METHOD_COSTS, model=model, dataset=dataset)
        of_scores, of_costs = (
            self.footers[self.root / each].provenance.get("warnings", []) for each in (scores, costs)
        )
        busy = (
            " The machine was busy during the timing, so noise may have decided between settings: "
            f"delete {costs} and run again."
        )
        return "".join(f" Doubt these scores: {warning}." for warning in of_scores) + busy * bool(of_costs)


def _has_no_settings(study: Study, pair: Pair) -> str | None:
    if not study.config.methods:
        return "the config names no methods; add `methods: auto`"
    return None if study.methods(pair).settings else "none of the config's `methods` suits it"


STAGE = Stage(
    Methods,
    Figure("methods", sheet, ("methods", "method_costs", "controls/methods", "best_setting"), CAPTION),
    MethodsTables,
    _has_no_settings,
    (Rule.of(MethodCosts, layout.METHOD_COSTS), Rule.of(BestSetting, layout.tables("best_setting"))),
)
