"""Quality against cost for each way of saving, and where the cost lies."""

from dataclasses import dataclass, replace

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from visual_depth.figures.blocks import X_LABELS, block, groups, main_metric, of_pair
from visual_depth.figures.curves import Curve, Curves
from visual_depth.figures.looks import AGAINST, BLUE, GREEN, METRICS, ORANGE, PURPLE, RED, SKY, Look
from visual_depth.figures.sheet import Panel, Row, Sheet

METHODS = {
    "cut": Look("Cut", BLUE),
    "adapted": Look("Cut + adapter", RED),
    "fastv": Look("FastV", GREEN, "--"),
    "random": Look("Random keep", PURPLE, ":"),
}
PARTS = {
    "vision_gflops": Look("Vision", "#cccccc", filled=True),
    "prefill_gflops": Look("Prefill", SKY, filled=True),
    "decode_gflops": Look("Decode", ORANGE, filled=True),
}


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


def sheet(cost: pl.DataFrame, frontier: pl.DataFrame, recovery: pl.DataFrame) -> Sheet:
    adapted = recovery.filter(adapted=True).with_columns(method=pl.lit("adapted")).select(frontier.columns)
    quality = pl.concat([frontier, adapted])
    decoder_gflops = pl.col("prefill_gflops") + pl.col("decode_gflops")
    blocks = []
    for costs in groups(cost, "dataset", "model"):
        metric = main_metric(costs)
        # Every method's `cut` names the cut whose cost it matches.
        priced = of_pair(quality, costs).filter(metric=metric).join(costs.drop("n"), on="cut")
        looks, untrained = dict(METHODS), priced.filter(pl.col("method") != "adapted")
        # `stage_limits` can give recovery other samples than the rest, which the heading counts.
        if (count := priced.filter(method="adapted").select(pl.max("n")).item()) not in (None, untrained["n"].max()):
            looks["adapted"] = replace(looks["adapted"], label=f"Cut + adapter (n = {count:,})")
        panels: list[Panel] = []
        for against, title in AGAINST.items():
            rows = priced.filter(against=against)
            curves = [Curve.of(look, rows.filter(method=name), decoder_gflops) for name, look in looks.items()]
            if not rows.is_empty():
                xlabel = "Decoder GFLOPs per sample"
                panels.append(Curves(curves, title, xlabel, METRICS[metric].label, whole_x=False))
        blocks.append(block(costs if untrained.is_empty() else untrained, [Row([*panels, CostSplit(costs)])]))
    return Sheet(blocks)
