"""Places labels beside a panel's points, so that none covers another label or a point."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

SIZE, MOST_LABELS, LONGEST = 7.5, 24, 48
# A label's offsets to try in turn, in typographic points. A label that is further off gets a leader line.
PLACES = [(x, y) for y in (4, -4, 15, -15, 26, -26) for x in (4, 0, -4)]
NEAR = 4


class Label(NamedTuple):
    text: str
    x: float
    y: float
    colour: str
    is_bold: bool = False


def place_labels(axes: Axes, labels: Sequence[Label]) -> None:
    """Draws the labels in order, each at a free position beside its point. One that finds no room is left out."""
    axes.autoscale_view()
    dot, frame = 2.5 * axes.figure.dpi / 72, axes.get_window_extent()
    taken = [Bbox([at - dot, at + dot]) for at in (axes.transData.transform((each.x, each.y)) for each in labels)]
    lines = [line.get_transform().transform_path(line.get_path()) for line in axes.lines if len(line.get_path()) > 1]
    for label in labels[:MOST_LABELS]:
        # Hinting widens drawn text a little.
        boxes = {place: _extent(axes, label, place).expanded(1.06, 1) for place in PLACES}
        free = [
            place
            for place, box in boxes.items()
            if frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken)
        ]
        if free:
            x, y = min(free, key=lambda at: any(line.intersects_bbox(boxes[at], filled=False) for line in lines))
            corner = (0 if x > 0 else 1 if x else 0.5, y < 0)
            leader = {"arrowstyle": "-", "lw": 0.4, "color": label.colour, "shrinkA": 0, "relpos": corner}
            # An outline around the letters would turn them into shapes in a PDF.
            ground = {"facecolor": "white", "alpha": 0.75, "lw": 0, "pad": 0}
            _write(axes, label, (x, y), arrowprops=leader if abs(y) > NEAR else None, bbox=ground)
            taken.append(boxes[x, y])


def _extent(axes: Axes, label: Label, place: tuple[int, int]) -> Bbox:
    box = (trial := _write(axes, label, place)).get_window_extent()
    trial.remove()
    return box


def _write(axes: Axes, label: Label, place: tuple[int, int], **style: Any) -> Annotation:
    text = label.text if len(label.text) <= LONGEST else label.text[: LONGEST - 1] + "\N{HORIZONTAL ELLIPSIS}"
    x, y = place
    style |= {"ha": "left" if x > 0 else "right" if x else "center", "va": "bottom" if y > 0 else "top"}
    style |= {"size": SIZE, "color": label.colour, "weight": "bold" if label.is_bold else "normal", "zorder": 5}
    return axes.annotate(text, (label.x, label.y), place, textcoords="offset points", **style)
