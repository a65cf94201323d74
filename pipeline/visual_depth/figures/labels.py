"""Names beside a panel's points, none of which covers another name or a point."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox

SIZE, MOST_LABELS, LONGEST = 7.5, 16, 48
# To try in turn, in points from the point. A name that stands further off gets a line.
PLACES = [(x, y) for y in (6, -6, 17, -17, 28, -28) for x in (5, 0, -5)]
NEAR = 6


class Label(NamedTuple):
    text: str
    x: float
    y: float
    colour: str
    is_bold: bool = False


def place_labels(axes: Axes, labels: Sequence[Label]) -> None:
    """The earlier ones choose first, and one that finds no room is left out."""
    axes.autoscale_view()
    dot, frame = 2.5 * axes.figure.dpi / 72, axes.get_window_extent()
    taken = [Bbox([at - dot, at + dot]) for at in (axes.transData.transform((each.x, each.y)) for each in labels)]
    for label in labels[:MOST_LABELS]:
        text = label.text if len(label.text) <= LONGEST else label.text[: LONGEST - 1] + "\N{HORIZONTAL ELLIPSIS}"
        style: dict[str, Any] = {"size": SIZE, "color": label.colour, "weight": "bold" if label.is_bold else "normal"}
        style |= {"xy": (label.x, label.y), "textcoords": "offset points", "zorder": 5}
        for x, y in PLACES:
            style |= {
                "xytext": (x, y),
                "ha": "left" if x > 0 else "right" if x else "center",
                "va": "bottom" if y > 0 else "top",
            }
            box = (trial := axes.annotate(text, **style)).get_window_extent()
            trial.remove()
            if frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken):
                line = {"arrowstyle": "-", "lw": 0.4, "color": label.colour, "shrinkA": 0} if abs(y) > NEAR else None
                axes.annotate(
                    text, **style, arrowprops=line, path_effects=[withStroke(linewidth=2.5, foreground="white")]
                )
                taken.append(box)
                break
