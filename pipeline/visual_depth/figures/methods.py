"""Every setting of every method: quality against FLOPs and against latency."""

from dataclasses import dataclass
from itertools import cycle

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from visual_depth.figures.curves import say_no_values
from visual_depth.figures.looks import AGAINST, BLUE, GREEN, GREY, INK, METRIC_LABELS, ORANGE, PURPLE, RED, SKY, Look
from visual_depth.figures.sheet import Row, Sheet, block, groups, of_pair
from visual_depth.names import BASE
from visual_depth.stats.comparisons import CURVE, deciding_metric, on_frontier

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


@dataclass(frozen=True)
class Tradeoff:
    points: pl.DataFrame
    """Columns curve, x, mean, low and high, with a row for base."""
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
            x, mean, low, high = self.points.filter(curve=name).sort("x")["x", "mean", "low", "high"].to_numpy().T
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
        priced = scores.join(of_pair(costs, rows), on="setting").with_columns(curve=CURVE)
        lines = []
        for against, title in AGAINST.items():
            if not (points := priced.filter(against=against)).is_empty():
                no_image = next(iter(levels.filter(control="no_image", against=against)["mean"]), None)
                panels = [
                    Tradeoff(
                        points.drop_nulls("mean").with_columns(x=cost),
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
