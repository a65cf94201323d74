"""The figure of the methods: each setting's quality against its cost, with the bar and the winner."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from visual_depth.core.savings import series_of
from visual_depth.figures.curves import say_no_values
from visual_depth.figures.labels import Label, place_labels
from visual_depth.figures.looks import (
    AGAINST,
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PURPLE,
    RED,
    SKY,
    Look,
    label_of,
)
from visual_depth.figures.sheet import EVERYTHING, PanelRow, Sheet, Shown, block, groups, of_pair
from visual_depth.names import BASE, MAIN_METRIC
from visual_depth.stats.comparisons import deciding_metric, on_frontier

CAPTION = (
    "Quality against cost for each setting, with 95% intervals: up and to the left is better. A setting must be shown "
    "to lie above the green bar, and a star marks the one to use. A combination's points give the number that the "
    "legend leaves out. A setting that answered fewer samples than base says how many, and is left out if it "
    "answered only a handful. A new method must also rise above the baselines, which are random pruning and lower "
    "resolution."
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
    "Downscale": Look("Downscale", BLUE),
    "Dpi": Look("Dpi", "#00456b", "--"),
}
# For combinations, servers and the user's own methods.
OTHER_COLOURS = (RED, "#5b3fd1", "#e7298a", "#1b7837", "#00456b", "#7f0000", "#01665e", "#8c6d1f")
UNCHANGED = Look("Base (unmodified)", INK, "", "s")
WINNER = Look("Confirmed, and the one to use", GREEN, "", "*")
NO_IMAGE = Look("No image", GREY, ":", minor=True)
TIME = "Seconds per sample", pl.col("latency_ms") / 1000
FLOPS = "GFLOPs per sample", pl.col("gflops")
TOKENS = "Prompt tokens per sample", pl.col("prompt_tokens")
DECODER = "GFLOPs per sample, without the tower", pl.col("gflops") - pl.col("vision_gflops")
NUMBER = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)")
DOTS = "\N{HORIZONTAL ELLIPSIS}"
HEIGHT, SPAN = 2.5, 1.5
# A search gives most settings only enough samples to learn their cost, and so many points would hide the others.
FEWEST_SAMPLES, LEAST_SHARE_OF_BASE = 10, 0.1


@dataclass(frozen=True)
class Tradeoff:
    points: pl.DataFrame
    """Columns setting, count, ignored, curve, x, mean, low and high, with a row for base."""
    curves: dict[str, Look]
    no_image: float | None
    bar: tuple[float, float] | None
    """The share to keep, and the score that it comes to."""
    winner: str | None
    title: str
    xlabel: str
    ylabel: str

    @property
    def bar_look(self) -> Look:
        return Look(f"The bar: {100 * self.bar[0]:g}% of base" if self.bar else "", GREEN, "-.", minor=True)

    def looks(self) -> list[Look]:
        drawn = [look for name, look in self.curves.items() if name in self.points["curve"]]
        marks = {WINNER: self.winner, self.bar_look: self.bar, NO_IMAGE: self.no_image}
        return [*drawn, UNCHANGED, *(look for look, value in marks.items() if value is not None)]

    def draw(self, axes: Axes) -> None:
        axes.set(title=self.title, xlabel=self.xlabel, ylabel=self.ylabel)
        if self.points.is_empty():
            say_no_values(axes)
            return
        # A combination often passes through one of its parts, whose point must not be hidden.
        for name, look in sorted((self.curves | {BASE: UNCHANGED}).items(), key=lambda each: DOTS not in each[0]):
            if len(own := self.points.filter(curve=name).sort("x")):
                x, mean, low, high = own["x", "mean", "low", "high"].to_numpy().T
                axes.vlines(x, low, high, color=look.colour, lw=0.7, alpha=0.3)
                mark: dict[str, Any] = {"ms": 4.5, "mfc": "white"} if look.marker else {"ms": 3.5}
                mark["marker"] = look.marker or "o"
                axes.plot(x, mean, color=look.colour, ls=look.line, lw=look.width, label=look.label, **mark)
        for look, level in ((NO_IMAGE, self.no_image), (self.bar_look, self.bar and self.bar[1])):
            if level is not None:
                axes.axhline(level, color=look.colour, ls=look.line, lw=look.width, label=look.label)
        best = self.points.filter(pl.col("setting").eq_missing(self.winner))
        axes.plot(best["x"], best["mean"], "*", color=GREEN, mec="white", mew=0.6, ms=15, zorder=4, label=WINNER.label)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.update_datalim([(0, 0)], updatey=False)  # Or points that lie close together would get no margin.
        axes.margins(0.08, 0.1)
        axes.set_xlim(left=0)
        place_labels(axes, list(self._labels()))

    def _labels(self) -> Iterator[Label]:
        first = [pl.col("setting").ne_missing(self.winner), pl.col("curve") != BASE]
        first += [pl.col("curve").str.contains(DOTS), ~on_frontier(pl.col("x"))]
        points = self.points.with_columns(is_alone=pl.col("curve").is_unique())
        for row in points.sort(first, maintain_order=True).iter_rows(named=True):
            is_winner = row["setting"] == self.winner
            colour = "#00664a" if is_winner else self.curves.get(row["curve"], UNCHANGED).colour
            name = row["setting"] if is_winner or row["is_alone"] else _on_its_curve(row["setting"], row["curve"])
            yield Label(
                name + (", no effect" if row["ignored"] else row["count"]), row["x"], row["mean"], colour, is_winner
            )


def sheet(
    methods: pl.DataFrame,
    costs: pl.DataFrame,
    controls: pl.DataFrame,
    best_setting: pl.DataFrame,
    shown: Shown = EVERYTHING,
) -> Sheet:
    costs = _with_curves(costs)
    curves, blocks = _looks(costs), []
    for rows, metric in (
        (own, name)
        for own in groups(methods, "dataset", "model")
        for name in shown.chosen_in(own) or [deciding_metric(own, best_setting)]
    ):
        answers = of_pair(best_setting, rows)
        with_costs = of_pair(costs, rows)
        deciding = "truth" if "truth" in rows.filter(metric=metric)["against"] else BASE
        work = FLOPS if with_costs["gflops"].count() else TOKENS
        axes = [*[(deciding, TIME)] * bool(with_costs["latency_ms"].count()), (deciding, work)]
        if work is FLOPS:
            axes += [(deciding, DECODER), *[(BASE, work)] * (deciding != BASE)]
        panels = []
        for against, (xlabel, cost) in axes:
            # Some metrics need a truth.
            drawn = metric if metric in rows.filter(against=against)["metric"] else MAIN_METRIC[rows["task"][0]]
            measure = {"metric": drawn, "against": against}
            levels = of_pair(controls, rows).filter(**measure)
            level = dict(levels["control", "mean"].iter_rows())
            points = _points(rows.filter(**measure), levels.filter(control=BASE))
            points = points.join(with_costs.drop("n"), on="setting").with_columns(x=cost).drop_nulls(["mean", "x"])
            # Agreement is judged against base's with itself. A function of the user's is not what is drawn.
            whole = level.get("noise_floor" if against == BASE else BASE, level.get(BASE))
            retain = next(iter(answers.filter(**measure)["retain"].drop_nulls()), None)
            bar = (retain, retain * whole) if retain and whole else None
            winner = next(iter(answers.filter("recommended")["setting"]), None)
            panels.append(
                Tradeoff(points, curves, level.get("no_image"), bar, winner, AGAINST[against], xlabel, label_of(drawn))
            )
        lines = [PanelRow(panels[start : start + 2], HEIGHT, SPAN) for start in range(0, len(panels), 2)]
        blocks.append(block(rows.filter(metric=metric), lines))
    return Sheet(blocks)


def _points(settings: pl.DataFrame, base: pl.DataFrame) -> pl.DataFrame:
    """Returns the settings' points. In a search a setting sees fewer samples, so its score is scaled to base's."""
    level, most = base.select(pl.first("mean"), pl.first("n")).row(0)
    scale = (pl.col("retained") * level / pl.col("mean")).fill_nan(None).fill_null(1) if level else 1
    count = pl.when(pl.col("n") < (most or 0)).then(pl.format(", n = {}", "n")).otherwise(pl.lit(""))
    settings = settings.filter(pl.col("n") >= min(FEWEST_SAMPLES, LEAST_SHARE_OF_BASE * (most or 0)))
    settings = settings.select("setting", pl.col("mean", "low", "high") * scale, count=count)
    # Base against itself is perfect by definition, and needs no interval.
    ends = {end: pl.when(against=BASE).then("mean").otherwise(end) for end in ("low", "high")}
    return pl.concat(
        [settings, base.with_columns(setting=pl.lit(BASE), count=pl.lit(""), **ends).select(settings.columns)]
    )


def _with_curves(costs: pl.DataFrame) -> pl.DataFrame:
    """Names each setting's curve, which is its series, after its method unless two would then share a name."""
    tried = [(json.loads(entry or '{"use": ""}'), bool(adapted)) for entry, adapted in costs["entry", "adapted"].rows()]
    costs, names = costs.with_columns(series=pl.Series(series_of(tried), dtype=pl.String)), dict[str, str]()
    for own in groups(costs, "series"):
        method, adapted = own["method", "adapted"].row(0)
        is_alone = costs.filter(method=method, adapted=adapted)["series"].n_unique() == 1
        plain = is_alone and method not in ("Then", "Cascade", "Served", "Options")
        names[own["series"][0]] = (
            method + "+adapter" * bool(adapted) if plain else _in_common(own["setting"].unique().sort().to_list())
        )
    return costs.with_columns(curve=pl.col("series").replace_strict(names, return_dtype=pl.String))


def _in_common(labels: Sequence[str]) -> str:
    """Returns what the labels share, with dots for the numbers that differ."""
    parts = zip(*map(NUMBER.split, labels), strict=False)
    return "".join(own[0] if len(set(own)) == 1 else DOTS for own in parts)


def _on_its_curve(label: str, curve: str) -> str:
    """Returns a point's label. The legend names a combination, so only the numbers for its dots are needed."""
    found = DOTS in curve and re.fullmatch(NUMBER.pattern.join(map(re.escape, curve.split(DOTS))), label)
    return ", ".join(found.groups()) if found else label


def _looks(costs: pl.DataFrame) -> dict[str, Look]:
    """Chooses each curve's look. A method's distilled settings take its colour, and a line of their own."""
    names = [name for name in costs["curve"].unique(maintain_order=True) if name != BASE]
    others = [name for name in dict.fromkeys(name.removesuffix("+adapter") for name in names) if name not in KNOWN]
    styles = cycle((colour, line) for line in ("-", "--", ":") for colour in OTHER_COLOURS)
    plain = KNOWN | {name: Look(name, *style) for name, style in zip(others, styles, strict=False)}
    return {name: plain.get(name) or Look(name, plain[name.removesuffix("+adapter")].colour, "-.") for name in names}
