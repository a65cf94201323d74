"""Cost: what each cut costs, and each cut beside other ways of spending the same FLOPs on image tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from visual_depth.core.ask import Candidate, LabeledRequest, SampleContext
from visual_depth.figures.curves import Curve, Curves
from visual_depth.figures.looks import (
    AGAINST,
    BLUE,
    GREEN,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    Look,
    label_of,
)
from visual_depth.figures.sheet import (
    EVERYTHING,
    X_LABELS,
    Panel,
    PanelRow,
    Sheet,
    Shown,
    block,
    groups,
    main_metric,
    of_pair,
)
from visual_depth.methods.baselines import RandomRank
from visual_depth.methods.by_attention import FastV, last_token_attention
from visual_depth.methods.cuts import Cut
from visual_depth.methods.method import Method, Step
from visual_depth.methods.steps import Score, keep_highest
from visual_depth.methods.tokens import Seen, Tokens
from visual_depth.paper import recovery, truncation
from visual_depth.paper.truncation import AtCuts
from visual_depth.study import layout
from visual_depth.study.decision import MeasureCosts
from visual_depth.study.job import Rule
from visual_depth.study.stage import Figure, Gather, Stage, Tables, pairs_in
from visual_depth.study.study import Pair, Study

CAPTION = (
    "Quality against the decoder's cost for a cut, a cut with its adapter, FastV and random image tokens: up and to "
    "the left is better. The top edge names the cuts, at whose costs the others are tried. Beside it is the whole "
    "cost by cut; no cut saves on vision."
)
METHODS = {
    "cut": Look("Cut", BLUE, marker="o"),
    "adapted": Look("Cut + adapter", RED, marker="s"),
    "fastv": Look("FastV", GREEN, "--", "^"),
    "random": Look("Random keep", PURPLE, ":", "D"),
}
# Curves are moved apart by this share of the range of costs. Equal scores at one cost would otherwise hide each other.
APART = 0.014
PARTS = {
    "vision_gflops": Look("Vision", "#cccccc", filled=True),
    "prefill_gflops": Look("Prefill", SKY, filled=True),
    "decode_gflops": Look("Decode", ORANGE, filled=True),
}


@dataclass(frozen=True)
class RandomAtCostOf(Method):
    cut: int
    seed: int

    def steps(self, layers: int) -> list[Step]:
        return [KeepAtCostOf(0, self.cut, RandomRank(self.seed, by_image=False))]


@dataclass(frozen=True)
class FastVAtCostOf(Method):
    cut: int

    def steps(self, layers: int) -> list[Step]:
        return [KeepAtCostOf(FastV.layer, self.cut, last_token_attention)]


@dataclass(frozen=True)
class KeepAtCostOf(Step):
    """Keeps as many tokens as a cut's prefill cost buys, which depends on the prompt."""

    cut: int
    score: Score

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        images = int(tokens.is_image.sum())
        share = seen.shape.share_at_equal_cost(images, len(tokens) - images, self.cut, self.after)
        return keep_highest(tokens, self.score(tokens, seen), round(share * images))


class Cost(AtCuts):
    rule = stage = "cost"
    section = "recovery"

    def requests(self, context: SampleContext) -> Iterator[LabeledRequest]:
        question = context.questions[0]
        yield question.base(method="cut")
        for cut in dict.fromkeys((context.model.layers, 0, *self.cuts)):
            yield question.ask(Cut(cut), {"cut": cut, "method": "cut"})
        for cut in self.cuts:
            yield question.ask(RandomAtCostOf(cut, hash((self.seed, context.index))), {"cut": cut, "method": "random"})
            if cut > FastV.layer:
                yield question.ask(FastVAtCostOf(cut), {"cut": cut, "method": "fastv"})


class CostTables(Tables):
    @classmethod
    def names(cls, stage: str) -> list[str]:
        return ["frontier", *super().names(stage)[1:]]


class CutCosts(MeasureCosts):
    """Measures the cost of every cut. Cut 0, the full depth and the `cuts` are timed, and the rest interpolated."""

    rule = "cut_costs"
    stage = "cost"
    version = 3

    cuts: list[int]

    @classmethod
    def plan(cls, study: Study, model: str, dataset: str) -> dict[str, Any]:
        pair = Pair(model, dataset)
        stage = next(stage for stage in COSTED_FROM if stage.takes_part(study, pair))
        own = study.config.cost.model_dump() | Cost.settings_for(study, pair)
        return cls.on(study, pair, generations=stage.job.files(study, pair)) | own

    def run(self) -> None:
        cuts = range(self.read("models", "model")["layers"].item())
        (base, *rows), provenance = self.measured([Candidate(Cut(cut)) for cut in cuts], set(cuts) - {0, *self.cuts})
        self.write(self.output(), "cost", [[*rows, base]], **provenance)


def cut_costs(study: Study, *stages: Stage) -> list[str]:
    """Returns the files of costs of the models and datasets that take part in any of the stages."""
    return [layout.path(layout.CUT_COSTS, **pair._asdict()) for pair in pairs_in(study, *stages)]


def _own_cut_costs(study: Study) -> list[str]:
    STAGE.check_runs(study)
    return cut_costs(study, STAGE)


@dataclass(frozen=True)
class CostSplit:
    cost: pl.DataFrame
    title: str = "Where the cost lies"
    xlabel: str = X_LABELS["cut"][0]

    def looks(self) -> list[Look]:
        return [*PARTS.values()]

    def draw(self, axes: Axes) -> None:
        cost = self.cost.sort("cut")
        colours = [look.colour for look in PARTS.values()]
        axes.stackplot(cost["cut"].to_numpy(), cost.select(*PARTS).to_numpy().T, colors=colours, lw=0)
        axes.set(title=self.title, xlabel=self.xlabel, ylabel="GFLOPs per sample", xmargin=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(4))


@dataclass(frozen=True)
class Frontier(Curves):
    cuts: Mapping[float, int] = field(default_factory=dict)
    """The cuts, by their cost."""

    def draw(self, axes: Axes) -> None:
        step, middle = APART * (max(self.cuts) - min(self.cuts)), (len(self.drawn) - 1) / 2
        moved = [
            replace(curve, points=curve.points.with_columns(pl.col("x") + step * (place - middle)))
            for place, curve in enumerate(self.drawn)
        ]
        Curves(moved, "", self.xlabel, f"{self.ylabel},\n{self.title.lower()}", whole_x=False).draw(axes)
        # Each line is thinner than those under it, so that they show on both its sides.
        labels = {curve.look.label: curve.look for curve in moved}
        for place, line in enumerate(line for line in axes.lines if line.get_label() in labels):
            line.set(lw=3.2 * 0.66**place, marker=labels[str(line.get_label())].marker, ms=4.5, mfc="white", mew=1)
        edge = axes.secondary_xaxis("top")
        edge.set_xticks(
            list(self.cuts), [f"cut {cut}" if not index else str(cut) for index, cut in enumerate(self.cuts.values())]
        )
        edge.spines["top"].set_visible(False)
        for cost in self.cuts:
            axes.axvline(cost, color="#dddddd", lw=0.5, zorder=0)


def sheet(cost: pl.DataFrame, frontier: pl.DataFrame, recovered: pl.DataFrame, shown: Shown = EVERYTHING) -> Sheet:
    adapted = recovered.filter(adapted=True).with_columns(method=pl.lit("adapted")).select(frontier.columns)
    quality = pl.concat([frontier, adapted])
    decoder_gflops = pl.col("prefill_gflops") + pl.col("decode_gflops")
    blocks = []
    for costs, metric in (
        (own, name)
        for own in groups(cost, "dataset", "model")
        for name in shown.chosen_in(of_pair(quality, own)) or [main_metric(own)]
    ):
        # Every method's `cut` names the cut whose cost it matches.
        costed = of_pair(quality, costs).filter(metric=metric).join(costs.select("cut", *PARTS), on="cut")
        looks, untrained = dict(METHODS), costed.filter(pl.col("method") != "adapted")
        # `stage_limits` can give recovery other samples than the rest, which the heading counts.
        if (count := costed.filter(method="adapted").select(pl.max("n")).item()) not in (None, untrained["n"].max()):
            looks["adapted"] = replace(looks["adapted"], label=f"Cut + adapter (n = {count:,})")
        panels: list[Panel] = []
        for against, title in AGAINST.items():
            rows = costed.filter(against=against)
            curves = [Curve.of(look, rows.filter(method=name), decoder_gflops) for name, look in looks.items()]
            if not rows.is_empty():
                xlabel = "Decoder GFLOPs per sample"
                cuts = dict(rows.select(decoder_gflops, "cut").unique().sort("cut").iter_rows())
                panels.append(Frontier(curves, title, xlabel, label_of(metric), cuts=cuts))
        blocks.append(block(costs if untrained.is_empty() else untrained, [PanelRow([*panels, CostSplit(costs)])]))
    return Sheet(blocks)


STAGE = Stage(
    Cost,
    Figure("frontier", sheet, ("cost", "frontier", "recovery"), CAPTION, optional={"recovery": recovery.STAGE}),
    CostTables,
    more_rules=(
        Rule("measure_cuts", CutCosts, layout.CUT_COSTS),
        Rule("table_of_costs", Gather, layout.tables("cost"), (_own_cut_costs,)),
    ),
    rule_of_replies="equal_flops_pruning",
)
# The stages whose replies of base can give a pair's costs, the preferred one first.
COSTED_FROM = (STAGE, truncation.STAGE, recovery.STAGE)
