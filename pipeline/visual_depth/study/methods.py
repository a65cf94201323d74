"""The stage `methods`: every setting of every method beside base and its controls, their costs, and the best one."""

import json
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from visual_depth.core.decide import series_of
from visual_depth.core.verdict import decide_on_grid
from visual_depth.errors import InputError
from visual_depth.figures import race
from visual_depth.figures.curves import say_no_values
from visual_depth.figures.looks import AGAINST, BLUE, GREEN, GREY, INK, METRIC_LABELS, ORANGE, PURPLE, RED, SKY, Look
from visual_depth.figures.sheet import Row, Sheet, block, groups, of_pair
from visual_depth.names import BASE
from visual_depth.stats import comparisons
from visual_depth.stats.comparisons import CURVE, deciding_metric, on_frontier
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

CAPTION = (
    "Quality against cost for every setting of every method, with 95% intervals: up and to the left is better. A ring "
    "marks a setting that no other beats in both. A method is worth having only where it rises above the two "
    "baselines, random pruning and lower resolution. The last panel leaves out the vision tower."
)
KNOWN = {
    "KeepRandom": Look("KeepRandom (baseline)", GREY, "--"),
    "Resolution": Look("Resolution (baseline)", INK, "--"),
    "Cut": Look("Cut", BLUE, minor=True),
    "FastV": Look("FastV", GREEN, minor=True),
    "Pool": Look("Pool", SKY, minor=True),
    "DivPrune": Look("DivPrune", ORANGE, minor=True),
    "Dart": Look("Dart", PURPLE, minor=True),
    "PyramidDrop": Look("PyramidDrop", "#a96b59", minor=True),
    "ShortV": Look("ShortV", "#b9ac70", minor=True),
    "VisionZip": Look("VisionZip", "#832db6", minor=True),
    "SparseVLM": Look("SparseVLM", "#92dadd", minor=True),
    "CDPruner": Look("CDPruner", "#f4a6a6", minor=True),
    "SCOPE": Look("SCOPE", "#6b8e23", minor=True),
    "PixelPrune": Look("PixelPrune", "#00876c"),
    "ToMe": Look("ToMe", "#c78500"),
    "Cascade": Look("Cascade", "#5b3fd1"),
    "Then": Look("Then", "#00456b", minor=True),
}
# For the user's own methods.
OTHER_COLOURS = (RED, "#e7298a", "#1b7837", "#7f0000", "#01665e")
UNCHANGED = Look("Base (unmodified)", INK, "", "*")
FRONTIER = Look("On the frontier", INK, "", "o")
NO_IMAGE = Look("No image", GREY, ":", minor=True)
COSTS = {
    "GFLOPs per sample, all": pl.col("gflops"),
    "Seconds per sample": pl.col("latency_ms") / 1000,
    "GFLOPs per sample, without the tower": pl.col("gflops") - pl.col("vision_gflops"),
}
HEIGHT = 2.1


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
            verdict = decide_on_grid(quality, prices, doubts, self.promise, self.minimise, self.seed)
            rows += [pair | row | {"task": task} for row in verdict.answers]
        self.write(self.output(), "best_setting", [rows])


def _has_no_settings(study: Study, pair: Pair) -> str | None:
    if not study.config.methods:
        return "the config names no methods; add `methods: auto`"
    return None if study.methods(pair).settings else "none of the config's `methods` suits it"


@dataclass(frozen=True)
class Tradeoff:
    points: pl.DataFrame
    """Columns curve, series, x, mean, low and high, with a row for base."""
    curves: dict[str, Look]
    no_image: float | None
    title: str
    xlabel: str
    ylabel: str

    def looks(self) -> list[Look]:
        drawn = [look for name, look in self.curves.items() if name in self.points["curve"]]
        return [*drawn, UNCHANGED, FRONTIER, *[NO_IMAGE] * (self.no_image is not None)]

    def draw(self, axes: Axes) -> None:
        axes.set(title=self.title, xlabel=self.xlabel, ylabel=self.ylabel)
        if self.points.is_empty():
            say_no_values(axes)
            return
        for name, look in (self.curves | {BASE: UNCHANGED}).items():
            for series in self.points.filter(curve=name).sort("x").partition_by("series"):
                x, mean, low, high = series["x", "mean", "low", "high"].to_numpy().T
                axes.vlines(x, low, high, color=look.colour, lw=0.6, alpha=0.25)
                (line,) = axes.plot(x, mean, color=look.colour, ls=look.line, lw=look.width, label=look.label)
                dot = {"marker": "o", "ms": 2.2 if len(x) > 1 else 4}  # A lone setting has no line to be seen by.
                line.set(**({"marker": look.marker, "mfc": "white", "ms": 8} if look.marker else dot))
        best = self.points.filter(on_frontier("x"), pl.col("curve") != BASE)
        axes.plot(best["x"], best["mean"], "o", color=INK, mfc="none", mew=0.7, ms=5.5, label=FRONTIER.label)
        if self.no_image is not None:
            axes.axhline(self.no_image, color=NO_IMAGE.colour, ls=NO_IMAGE.line, lw=NO_IMAGE.width)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))


def sheet(methods: pl.DataFrame, costs: pl.DataFrame, controls: pl.DataFrame, best_setting: pl.DataFrame) -> Sheet:
    curves, blocks = _looks(methods), []
    for rows in groups(methods, "dataset", "model"):
        metric = deciding_metric(rows, best_setting)
        levels = of_pair(controls, rows).filter(metric=metric)
        # Base against itself is perfect by definition, and needs no interval.
        ends = {end: pl.when(against="base").then("mean").otherwise(end) for end in ("low", "high")}
        base = levels.filter(control=BASE).with_columns(setting=pl.lit(BASE), **ends)
        scores = pl.concat(
            each.select("setting", "against", "mean", "low", "high") for each in (rows.filter(metric=metric), base)
        )
        priced = scores.join(of_pair(costs, rows), on="setting")
        tried = [
            (json.loads(entry or '{"use": ""}'), bool(adapted)) for entry, adapted in priced["entry", "adapted"].rows()
        ]
        priced = priced.with_columns(curve=CURVE, series=pl.Series(series_of(tried), dtype=pl.String))
        lines = []
        for against, title in AGAINST.items():
            if not (points := priced.filter(against=against)).is_empty():
                no_image = next(iter(levels.filter(control="no_image", against=against)["mean"]), None)
                panels = [
                    Tradeoff(
                        points.with_columns(x=cost).drop_nulls(["mean", "x"]),
                        curves,
                        no_image,
                        title,
                        xlabel,
                        METRIC_LABELS[metric],
                    )
                    for xlabel, cost in COSTS.items()
                ]
                lines.append(Row(panels, HEIGHT))
        blocks.append(block(rows.filter(metric=metric), lines))
    return Sheet(blocks)


def _looks(methods: pl.DataFrame) -> dict[str, Look]:
    """A method's distilled settings take its colour, and a line of their own."""
    named = methods.select("method", "adapted", curve=CURVE).unique(maintain_order=True)
    others = (name for name in named["method"].unique(maintain_order=True) if name not in KNOWN)
    plain = KNOWN | {name: Look(name, colour) for name, colour in zip(others, cycle(OTHER_COLOURS))}
    return {
        curve: Look(curve, plain[method].colour, "-.") if adapted else plain[method]
        for method, adapted, curve in named.iter_rows()
    }


STAGE = Stage(
    Methods,
    Figure("methods", sheet, ("methods", "method_costs", "controls/methods", "best_setting"), CAPTION),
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
