"""What a figure is made of: a sheet of blocks, each with rows of panels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from matplotlib.axes import Axes

from visual_depth.figures.looks import Look

# In inches.
PANEL_HEIGHT, TITLE, NO_TITLE, X_TICKS, X_LABEL = 1.45, 0.2, 0.03, 0.24, 0.22


class Panel(Protocol):
    @property
    def title(self) -> str: ...
    @property
    def xlabel(self) -> str: ...
    def looks(self) -> list[Look]: ...
    def draw(self, axes: Axes) -> None: ...


@dataclass(frozen=True)
class Row:
    panels: Sequence[Panel]
    height: float = PANEL_HEIGHT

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
    rows: list[Row]


@dataclass(frozen=True)
class Sheet:
    blocks: list[Block]
    across: int | None = None
    """Blocks side by side. By default they are stacked, until there are many."""


def wrapped_rows(panels: Sequence[Panel], columns: int) -> list[Row]:
    return [Row(panels[start : start + columns]) for start in range(0, len(panels), columns)]
