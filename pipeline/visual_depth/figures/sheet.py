"""Defines a figure as a sheet of blocks, each with rows of panels, and builds these from long tables."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import polars as pl
from matplotlib.axes import Axes

from visual_depth.figures.curves import Curve, Curves, Scale
from visual_depth.figures.looks import Look, model_looks
from visual_depth.names import MAIN_METRIC
from visual_depth.stats.bounds import ENOUGH_IMAGES

# These sizes are in inches.
PANEL_HEIGHT, TITLE, NO_TITLE, X_TICKS, X_LABEL = 1.45, 0.2, 0.03, 0.24, 0.22
TASKS = {
    "caption": "captions",
    "short": "short answers",
    "open": "long answers",
    "choice": "multiple choice",
    "benchmark": "benchmark",
}
X_LABELS = {
    "cut": ("Cut (layers that see the image)", "Cut (% of depth)"),
    "layer": ("State (layers applied)", "State (% of depth)"),
}


class Panel(Protocol):
    @property
    def title(self) -> str: ...
    @property
    def xlabel(self) -> str: ...
    def looks(self) -> list[Look]: ...
    def draw(self, axes: Axes) -> None: ...


@dataclass(frozen=True)
class PanelRow:
    panels: Sequence[Panel]
    height: float = PANEL_HEIGHT
    span: float = 1
    """The number of the sheet's columns that each panel takes."""

    @property
    def above(self) -> float:
        return TITLE if any(panel.title for panel in self.panels) else NO_TITLE

    @property
    def full_height(self) -> float:
        return self.above + self.height + X_TICKS + X_LABEL * any(panel.xlabel for panel in self.panels)


@dataclass(frozen=True)
class Block:
    """The panels of one dataset, or of one model on one dataset."""

    heading: str
    note: str
    rows: list[PanelRow]


@dataclass(frozen=True)
class Sheet:
    blocks: list[Block]
    across: int | None = None
    """The number of blocks side by side. By default they are stacked, until there are many."""
    width: float | None = None
    """The width in inches, to which the panels are wrapped. By default it follows from them."""


@dataclass(frozen=True)
class Shown:
    """Says which of a figure's panels to draw. The main ones are those of the chosen `metrics`, or else the paper's."""

    metrics: Sequence[str] = ()
    main: bool = True
    further: bool = True

    def among(self, offered: Sequence[str], in_paper: Collection[str]) -> list[str]:
        """Returns those of the `offered` metrics that are drawn."""
        main = [name for name in self.metrics if name in offered] or [name for name in offered if name in in_paper]
        return main * self.main + [name for name in offered if name not in main] * self.further

    def each(self, tables: Iterable[pl.DataFrame]) -> Iterator[tuple[pl.DataFrame, str]]:
        """Yields each table with each chosen metric that it has, or else with its task's main one."""
        for rows in tables:
            yield from ((rows, name) for name in self.chosen_in(rows) or [main_metric(rows)])

    def chosen_in(self, rows: pl.DataFrame) -> list[str]:
        return [name for name in self.metrics if name in rows["metric"]]


EVERYTHING = Shown()


def wrapped_rows(panels: Sequence[Panel], columns: int) -> list[PanelRow]:
    return [PanelRow(panels[start : start + columns]) for start in range(0, len(panels), columns)]


def groups(table: pl.DataFrame, *keys: str) -> Iterator[pl.DataFrame]:
    return iter(table.partition_by(*keys, maintain_order=True))


def of_pair(table: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the part of `table` with the model and dataset of `rows`."""
    return table.filter(model=rows["model"][0], dataset=rows["dataset"][0])


def main_metric(rows: pl.DataFrame) -> str:
    return MAIN_METRIC[rows["task"][0]]


def with_controls(table: pl.DataFrame, controls: pl.DataFrame) -> pl.DataFrame:
    """Joins a table and its controls in one frame, without base against itself, which is perfect by definition."""
    trivial = (pl.col("control") == "base") & (pl.col("against") == "base")
    return pl.concat([table, controls.filter(~trivial)], how="diagonal")


def block(summaries: pl.DataFrame, rows: list[PanelRow]) -> Block:
    """Returns a block of `rows`, headed with the dataset of `summaries`, its model or models, and its sample size."""
    models = summaries["model"].unique()
    sizes = summaries.group_by("model").agg(pl.col("n").max().fill_null(0))["n"].to_list()
    low, high = min(sizes), max(sizes)
    count = f"n = {low:,}" if low == high else f"n = {low:,} to {high:,}"
    subject = models[0] if len(models) == 1 else f"{len(models)} models"
    note = f"{subject}, {count}" + (" (n is small)" if low < ENOUGH_IMAGES else "")
    return Block(f"{summaries['dataset'][0]}: {TASKS[summaries['task'][0]]}", note, rows)


@dataclass(frozen=True)
class Lineup:
    """The models of a figure that runs along the decoder's depth.

    With one model, colours tell a panel's series apart. With several, colours tell the models apart, each
    series has a panel to itself, and depth becomes a share, since the models differ in it.
    """

    depths: dict[str, int]
    x: str

    @classmethod
    def of(cls, x: str, *tables: pl.DataFrame) -> "Lineup":
        """Builds a lineup from tables, which must have a row at each model's last layer, as base's rows are."""
        rows = pl.concat([table.select("model", x) for table in tables])
        return cls(dict(rows.group_by("model", maintain_order=True).max().iter_rows()), x)

    @property
    def is_single(self) -> bool:
        return len(self.depths) == 1

    def panels(
        self, series: Mapping[Look, pl.DataFrame], title: str, ylabel: str, scale: Scale = "score"
    ) -> list[Curves]:
        layers, share = X_LABELS[self.x]
        if self.is_single:
            curves = [Curve.of(look, rows, pl.col(self.x)) for look, rows in series.items()]
            return [Curves(curves, title, layers, ylabel, scale)]
        blank = Curves([], title, share, ylabel, scale, whole_x=False, levels_across=False)
        return [
            replace(blank, curves=self._by_model(rows), title=": ".join(filter(None, (title, look.label))))
            for look, rows in series.items()
        ]

    def _by_model(self, rows: pl.DataFrame) -> list[Curve]:
        return [
            Curve.of(look, rows.filter(model=model), 100 * pl.col(self.x) / self.depths[model])
            for model, look in model_looks([*self.depths]).items()
        ]
