"""The figure of a search: each setting's bounds, closing in on the bar."""

from dataclasses import dataclass

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from visual_depth.figures.curves import say_no_values
from visual_depth.figures.looks import BLUE, GREEN, GREY, INK, ORANGE, Look
from visual_depth.figures.sheet import EVERYTHING, PanelRow, Sheet, Shown, block, groups

CAPTION = (
    "The race, with a panel for each setting that could save time, or for the twelve that went furthest. The greatest "
    "saving comes first. The line is the share of base's quality that a setting kept on so many images, and the band "
    "its bounds, which hold at every look. It is confirmed when the band's lower edge passes the bar."
)
STATES = {
    "confirmed": Look("Confirmed", GREEN),
    "racing": Look("Still open", BLUE),
    "dropped": Look("Dropped", ORANGE),
    "no effect": Look("Saves nothing", GREY),
}
BAR = Look("The bar", INK, ":", minor=True)
ACROSS, MOST_PANELS, HEIGHT, TOP = 3, 12, 1.1, 1.3


@dataclass(frozen=True)
class Bounds:
    rounds: pl.DataFrame
    """One setting's."""
    images: int
    xlabel: str = "Images answered"

    @property
    def title(self) -> str:
        return str(self.rounds["setting"][0])

    def looks(self) -> list[Look]:
        return [STATES[self.rounds["state"][-1]], BAR]

    def draw(self, axes: Axes) -> None:
        rows, look = self.rounds.drop_nulls("retained"), self.looks()[0]
        axes.set(title=self.title, xlabel=self.xlabel, ylabel="Quality kept")
        if rows.is_empty():
            say_no_values(axes)
            return
        n, kept, low, high = rows.select("n", "retained", "low", pl.col("high").fill_null(TOP)).to_numpy().T
        axes.fill_between(n, low, high.clip(max=TOP), color=look.colour, alpha=0.2, lw=0)
        axes.vlines(n[-1:], low[-1:], high[-1:], color=look.colour, lw=0.8)
        axes.plot(n, kept.clip(max=TOP), color=look.colour, lw=look.width, marker="o", ms=2.2, clip_on=False)
        axes.axhline(self.rounds["retain"][0], color=BAR.colour, ls=BAR.line, lw=BAR.width)
        axes.set(xlim=(0, 1.03 * self.images), ylim=(0, TOP))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def sheet(rounds: pl.DataFrame, shown: Shown = EVERYTHING) -> Sheet:
    blocks = []
    for rows in groups(rounds, "dataset", "model"):
        settings = list(groups(rows, "setting"))
        raced = [own for own in settings if own["staked"].max() or own["state"][0] != "no effect"] or settings
        drawn = sorted(raced, key=lambda own: (own["state"][-1] != "confirmed", -own["n"][-1]))[:MOST_PANELS]
        images = max(rows["n"])
        panels = [Bounds(own, images) for own in sorted(drawn, key=lambda own: -own["expected_saving"][-1])]
        lines = [PanelRow(panels[start : start + ACROSS], HEIGHT) for start in range(0, len(panels), ACROSS)]
        blocks.append(block(rows, lines))
    return Sheet(blocks)
