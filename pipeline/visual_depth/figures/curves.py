"""Defines the panel that most figures are made of: means with their intervals, and controls in a margin."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter

from visual_depth.figures.looks import CHANCE, GREY, INK, LEVELS, PALE, SETTLED, Look
from visual_depth.stats.bounds import ENOUGH_IMAGES

# A score spans 0 to 1, a gain is read against zero, and a divergence spans decades.
Scale = Literal["score", "gain", "divergence", "free"]
MOST_MARKED_POINTS = 12
LINEAR_BELOW = 1e-3


@dataclass(frozen=True)
class Curve:
    look: Look
    points: pl.DataFrame
    """The curve's points, with the columns x, mean, low and high, in the order of x."""
    controls: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    """The mean, low and high of each control, by its name."""
    settled: float | None = None

    @classmethod
    def of(cls, look: Look, rows: pl.DataFrame, x: pl.Expr) -> "Curve":
        """Builds a curve from summary rows, which may have a `control` column and a boolean `settled` one.

        Few samples get no intervals, which would fill the panel and flatten the curves.
        """
        controls = {}
        rows = rows.with_columns(pl.when(pl.col("n") >= ENOUGH_IMAGES).then(pl.col("low", "high").cast(pl.Float64)))
        if "control" in rows.columns:
            for row in rows.drop_nulls(["control", "mean"]).iter_rows(named=True):
                controls[row["control"]] = (row["mean"], row["low"], row["high"])
            rows = rows.filter(pl.col("control").is_null())
        rows = rows.with_columns(x=x).sort("x")
        settled = next(iter(rows.filter("settled")["x"]), None) if "settled" in rows.columns else None
        points = rows.select(pl.col("x", "mean", "low", "high").cast(pl.Float64))
        return cls(look, points, {} if look.minor else controls, settled)

    @property
    def has_values(self) -> bool:
        return bool(self.points["mean"].is_finite().any())


@dataclass(frozen=True)
class Curves:
    curves: list[Curve]
    title: str
    xlabel: str
    ylabel: str
    scale: Scale = "score"
    whole_x: bool = True
    """Whether x counts layers, so that only whole numbers make ticks."""
    levels_across: bool = True
    """Whether each control's level also runs across the panel as a hairline."""

    @property
    def drawn(self) -> list[Curve]:
        return [curve for curve in self.curves if curve.has_values]

    def looks(self) -> list[Look]:
        controls = {name for curve in self.drawn for name in curve.controls}
        return [
            *(curve.look for curve in self.drawn),
            *(look for name, look in (LEVELS | {"chance": CHANCE}).items() if name in controls),
            *(SETTLED for curve in self.drawn if curve.settled is not None),
        ]

    def draw(self, axes: Axes) -> None:
        axes.set(title=self.title, xlabel=self.xlabel, ylabel=self.ylabel)
        if not self.drawn:
            say_no_values(axes)
            return
        for curve in self.drawn:
            _draw_curve(axes, curve, 0.12 if len(self.drawn) <= 5 else 0.07)
        first, last = self._set_x(axes)
        self._draw_controls(axes, last, last - first)
        self._set_y(axes)

    def _set_x(self, axes: Axes) -> tuple[float, float]:
        xs = np.unique(np.concatenate([curve.points["x"].to_numpy() for curve in self.drawn]))
        pad = 0.03 * (xs[-1] - xs[0]) or 1.0
        first, last = xs[0] - pad, xs[-1] + pad
        locator = MaxNLocator(6 if self.whole_x else 5, integer=self.whole_x, steps=[1, 2, 2.5, 5, 10])
        few_layers = self.whole_x and len(xs) <= 5 and bool(np.all(np.diff(xs) > 4 * pad))
        ticks = xs if few_layers or len(xs) == 1 else np.asarray(locator.tick_values(first, last))
        axes.set_xticks([tick for tick in ticks if first <= tick <= last])
        axes.set_xlim(first, last)
        return first, last

    def _draw_controls(self, axes: Axes, edge: float, span: float) -> None:
        """Draws chance as a line, and each other control in its own slot of a margin to the right of `edge`."""
        for chance in {curve.controls["chance"][0] for curve in self.drawn if "chance" in curve.controls}:
            axes.axhline(chance, color=CHANCE.colour, ls=CHANCE.line, lw=CHANCE.width, label=CHANCE.label)
        slots = {name: [curve for curve in self.drawn if name in curve.controls] for name in LEVELS}
        slots = {name: owners for name, owners in slots.items() if owners}
        if not slots:
            return
        # The same share in every panel, so that the cuts of stacked panels line up.
        margin = span * (0.3 if self.levels_across else 0.5)
        axes.axvspan(edge, edge + margin, color=PALE, lw=0, zorder=0)
        axes.set_xlim(right=edge + margin)
        for slot, (name, owners) in enumerate(slots.items()):
            look = LEVELS[name]
            for place, curve in enumerate(owners, start=1):
                mean, low, high = curve.controls[name]
                x = edge + margin * (0.04 + 0.92 * (slot + place / (len(owners) + 1)) / len(slots))
                colour = curve.look.colour
                axes.plot([x, x], [low, high], color=colour, lw=0.7, alpha=0.6)
                axes.plot(x, mean, look.marker, color=colour, mfc="white", ms=3.8, label=look.label, zorder=3)
                if self.levels_across and place == 1:
                    axes.plot([edge - span, x], [mean, mean], color="#c8c8c8", lw=0.5, zorder=1)

    def _set_y(self, axes: Axes) -> None:
        lowest, highest = axes.dataLim.intervaly
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        if self.scale == "score":
            # Cosines can be negative, and an added metric has any range.
            axes.set_ylim(min(lowest, 0) - 0.05 * max(highest, 1), 1.05 * max(highest, 1))
            axes.yaxis.set_major_locator(MaxNLocator(3, steps=[5, 10]))
        elif self.scale == "gain":
            axes.axhline(0, color=INK, lw=0.6)
            # Rounding error around zero must not fill the panel.
            axes.set_ylim(1.1 * min(lowest, 0) - 0.01, 1.1 * max(highest, 0.05))
        elif self.scale == "divergence":
            top = 3 * max(highest, 1)
            axes.set_yscale("symlog", linthresh=LINEAR_BELOW, linscale=0.5)
            axes.set_yticks([tick for tick in (0, 0.01, 1, 100) if tick <= top])
            axes.set_ylim(-0.6 * LINEAR_BELOW, top)
            axes.yaxis.set_minor_locator(NullLocator())
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))


def say_no_values(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, "no values", color=GREY, ha="center", va="center", transform=axes.transAxes)


def _draw_curve(axes: Axes, curve: Curve, band_alpha: float) -> None:
    x, mean, low, high = curve.points.to_numpy().T
    look, count = curve.look, np.isfinite(mean).sum()
    if count == 1:
        axes.vlines(x, low, high, color=look.colour, lw=look.width, alpha=0.5)
    else:
        axes.fill_between(x, low, high, color=look.colour, alpha=0.04 if look.minor else band_alpha, lw=0)
    axes.plot(
        x,
        mean,
        color=look.colour,
        ls=look.line,
        lw=look.width,
        marker="o" if count <= MOST_MARKED_POINTS else "",
        ms=2 * look.width,
        label=look.label,
        zorder=2 if look.minor else 2.5,
    )
    if curve.settled is not None:
        at = x == curve.settled
        axes.plot(x[at], mean[at], "o", color=look.colour, mfc="white", ms=5, label=SETTLED.label, zorder=3)
