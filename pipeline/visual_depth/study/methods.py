"""The stage `methods`: every setting of every method beside base and its controls, their costs, and the best one."""

from functools import partial
from typing import Any

import polars as pl

from visual_depth.core.verdict import decide_on_grid
from visual_depth.errors import InputError
from visual_depth.figures import race, tradeoff
from visual_depth.stats import comparisons
from visual_depth.stats.summaries import PAIR
from visual_depth.study import layout
from visual_depth.study.decision import Decide, Price
from visual_depth.study.job import Rule
from visual_depth.study.layout import Outputs
from visual_depth.study.search import OnSettings, Search
from visual_depth.study.settings import StoredSetting, layer_order
from visual_depth.study.stage import Batches, Figure, Gather, Stage, Tables
from visual_depth.study.study import Pair, Study
from visual_depth.study.training import Calibration


class Methods(OnSettings):
    rule = "methods"
    minutes = 120

    @classmethod
    def files(cls, study: Study, pair: Pair, outputs: Outputs | None = None) -> list[str]:
        """With a search, its replies take the grid's place."""
        return Search.files(study, pair) if study.config.search else super().files(study, pair, outputs)


class MethodCosts(Price):
    rule = "method_costs"
    stage = "methods"
    version = 2

    methods: list[StoredSetting]

    @property
    def runs_own_code(self) -> bool:
        return any(each.runs_own_code for each in self.methods)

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
            row |= stored.cost_columns(setting, self.model, self.dataset)
        self.write(self.output(), "method_costs", [rows], **provenance)


def _searched(name: str, study: Study) -> list[str]:
    if not study.config.search:
        raise InputError("the config has no search; add `search: {}`")
    return [layout.SEARCH[name].format(**pair._asdict()) for pair in STAGE.pairs(study)]


def _costs(study: Study) -> list[str]:
    if study.config.search:
        return _searched("costs", study)
    return [layout.path(layout.METHOD_COSTS, **pair._asdict()) for pair in STAGE.pairs(study)]


class MethodsTables(Tables):
    @classmethod
    def names(cls, stage: str) -> list[str]:
        return [*super().names(stage), "method_costs", "method_differences"]

    @classmethod
    def plan(cls, study: Study, stage: Stage) -> dict[str, Any]:
        return super().plan(study, stage) | {"inputs": {"results": stage.scores(study), "costs": _costs(study)}}

    def variants(self) -> pl.DataFrame:
        return comparisons.priced(self.summary, self.read("costs", "method_costs"), pl.concat(self.by_pair))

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
    version = 4

    @classmethod
    def plan(cls, study: Study) -> dict[str, Any]:
        STAGE.check_runs(study)
        if study.config.search:  # It decides as it goes.
            return cls.on(study, results=_searched("answers", study))
        return cls.on(study, scores=STAGE.scores(study), costs=_costs(study))

    def run(self) -> None:
        if self.paths("results"):
            answers = self.read("results", "best_setting").with_columns(retain=pl.lit(self.retain))
            self.write(self.output(), "best_setting", [answers.to_arrow()])
            return
        scores, costs, rows = self.weighted("scores", "methods"), self.read("costs", "method_costs"), []
        for model, dataset, task in costs.select(PAIR).unique().sort(pl.all()).iter_rows():
            pair, (quality, doubts) = {"model": model, "dataset": dataset}, self.judged(scores, model, dataset, task)
            prices = costs.filter(**pair).to_dicts()
            verdict = decide_on_grid(quality, prices, doubts, self.target, self.minimise, self.seed)
            rows += [pair | row | {"task": task} for row in verdict.answers]
        self.write(self.output(), "best_setting", [rows])


def _has_no_settings(study: Study, pair: Pair) -> str | None:
    if not study.config.methods:
        return "the config names no methods; add `methods: auto`"
    return None if study.methods(pair).settings else "none of the config's `methods` suits it"


STAGE = Stage(
    Methods,
    Figure(
        "methods", tradeoff.sheet, ("methods", "method_costs", "controls/methods", "best_setting"), tradeoff.CAPTION
    ),
    MethodsTables,
    _has_no_settings,
    (
        Rule.of(MethodCosts, layout.METHOD_COSTS),
        Rule.of(BestSetting, layout.tables("best_setting")),
        Rule.of(Search, layout.SEARCH),
        Rule("table_of_search", Gather, layout.tables("search"), (partial(_searched, "rounds"),), local=True),
    ),
    (Figure("search", race.sheet, ("search",), race.CAPTION, is_of_a_search=True),),
)
