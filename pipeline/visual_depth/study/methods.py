"""The stage `methods`: every setting of every method beside base and its controls, their costs, and the best one."""

from typing import Any

import polars as pl

from visual_depth.core.answer_table import answer_rows
from visual_depth.core.evaluate import evaluate
from visual_depth.core.savings import Goal
from visual_depth.core.schedules.grid import Grid
from visual_depth.errors import InputError
from visual_depth.figures import race, tradeoff
from visual_depth.stats import comparisons
from visual_depth.stats.summaries import PAIR
from visual_depth.study import layout
from visual_depth.study.decision import Decide, MeasureCosts
from visual_depth.study.job import Rule
from visual_depth.study.schedules import GridShard, SearchJob, job_of_schedule
from visual_depth.study.settings import StoredSetting, layer_order
from visual_depth.study.stage import Batches, Figure, Gather, Stage, Tables
from visual_depth.study.study import Pair, Study
from visual_depth.study.training import Calibration


class MethodCosts(MeasureCosts):
    """Measures the costs of a grid's settings."""

    rule = "method_costs"
    stage = "methods"
    version = 3

    methods: list[StoredSetting]

    @property
    def runs_own_code(self) -> bool:
        return any(each.runs_own_code for each in self.methods)

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str) -> dict[str, Any]:
        pair = Pair(model, dataset)
        settings = study.methods(pair).settings
        inputs = {"generations": GridShard.files(study, pair), **Calibration.needed_by(study, pair, settings)}
        load = Goal.of(study.config.recommendation).load(study.models[model].entry.in_flight)
        own = {"methods": settings, "load_in_flight": load}
        return cls.on(study, pair, **inputs) | study.config.cost.model_dump() | own

    def run(self) -> None:
        for path in self.paths("generations"):
            if self.footers[path].provenance["settings"]["methods"] != self.settings["methods"]:
                raise InputError(f"a method's code was edited after {path} was made: run again")
        order = layer_order(self.paths("calibration"))
        settings = [each.rebuilt(order) for each in self.methods]
        rows, provenance = self.measured(settings)
        for row, setting, stored in zip(rows[1:], settings, self.methods, strict=True):
            row |= stored.cost_columns(setting, self.model, self.dataset)
        self.write(self.output(), "method_costs", [rows], **provenance)


def _of_each_pair(path: str, study: Study) -> list[str]:
    return [path.format(**pair._asdict()) for pair in STAGE.pairs(study)]


def _rounds(study: Study) -> list[str]:
    if "search" not in job_of_schedule(study).tables:
        raise InputError("the config has no search; add `search: {}`")
    return _of_each_pair(layout.SEARCH["rounds"], study)


class MethodsTables(Tables):
    @classmethod
    def names(cls, stage: str) -> list[str]:
        return [*super().names(stage), "method_costs", "method_differences"]

    @classmethod
    def plan(cls, study: Study, stage: Stage) -> dict[str, Any]:
        costs = _of_each_pair(job_of_schedule(study).costs, study)
        return super().plan(study, stage) | {"inputs": {"results": stage.scores(study), "costs": costs}}

    def variants(self) -> pl.DataFrame:
        paired = self.summarised(map(comparisons.paired_base, self.by_pair))
        return comparisons.with_costs(self.summary, self.read("costs", "method_costs"), paired)

    def tables(self) -> list[Batches]:
        costs = self.read("costs", "method_costs")
        differences = (
            rows.to_arrow()
            for scores, own in zip(self.by_pair, costs.partition_by(*PAIR), strict=True)
            for rows in comparisons.at_equal_cost(scores.collect().lazy(), own, self.seed)
        )
        return [*super().tables(), [costs.to_arrow()], differences]


class BestSetting(Decide):
    """Writes two rows for each model and dataset: the best setting for any engine, and for our runtime."""

    rule = "best_setting"
    version = 5

    @classmethod
    def plan(cls, study: Study) -> dict[str, Any]:
        STAGE.check_runs(study)
        deciding = job_of_schedule(study).deciding
        return cls.on(study, **{name: _of_each_pair(path, study) for name, path in deciding.items()})

    def run(self) -> None:
        """Gathers the answers that jobs have reached already, and decides on the stored scores and costs."""
        rows, scores = self.read("answers", "best_setting").to_dicts(), self.weighted("scores", "methods")
        for costs in self.read("costs", "method_costs").sort(PAIR, maintain_order=True).partition_by(PAIR):
            verdict = evaluate(self.stored_evidence(scores, costs.to_dicts()), Grid(self.goal))
            rows += [costs.select(PAIR).row(0, named=True) | row for row in answer_rows(verdict)]
        self.write(self.output(), "best_setting", [rows])


def _has_no_settings(study: Study, pair: Pair) -> str | None:
    if not study.config.methods:
        return "the config names no methods; add `methods: auto`"
    return None if study.methods(pair).settings else "none of the config's `methods` suits it"


STAGE = Stage(
    GridShard,
    Figure(
        "methods", tradeoff.sheet, ("methods", "method_costs", "controls/methods", "best_setting"), tradeoff.CAPTION
    ),
    MethodsTables,
    _has_no_settings,
    (
        Rule("measure_settings", MethodCosts, layout.METHOD_COSTS),
        Rule.of(BestSetting, layout.tables("best_setting")),
        Rule.of(SearchJob, layout.SEARCH),
        Rule("table_of_search", Gather, layout.tables("search"), (_rounds,)),
    ),
    (Figure("search", race.sheet, ("search",), race.CAPTION, is_of_a_schedule=True),),
)
