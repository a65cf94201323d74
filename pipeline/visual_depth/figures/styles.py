"""Applies a user's matplotlib style over the figures' own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib import rcParams, rcParamsDefault
from matplotlib.collections import Collection
from matplotlib.colors import to_hex, to_rgba
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text

from visual_depth.errors import InputError, nearest
from visual_depth.figures.looks import GREY, INK, MUTED, PALE, Look

FONT, TICK_FONT = 8, 7
OWN_STYLE = {
    "font.size": FONT,
    "font.family": "DejaVu Sans",
    "text.color": INK,
    "axes.formatter.useoffset": False,
    "axes.titlesize": "medium",
    "axes.titlelocation": "left",
    "axes.titlepad": 4,
    "axes.labelpad": 3,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **{f"{axis}tick.{key}": value for axis in "xy" for key, value in (("labelsize", TICK_FONT), ("major.size", 2.5))},
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.columnspacing": 1.4,
    "legend.handletextpad": 0.6,
}
# No style changes these. Names are no formulas, a PDF's text stays editable, and the width stays as asked.
FIXED: dict[str, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "pdf.use14corefonts": False,
}
FIXED |= {"savefig.bbox": "standard", "figure.autolayout": False, "figure.constrained_layout.use": False}
# The size of each kind of text that the layout leaves room for.
ROOM_FOR: dict[Any, int] = {
    "xtick.labelsize": TICK_FONT + 1,
    "ytick.labelsize": TICK_FONT + 1,
    "axes.titlesize": FONT + 1,
}
ROOM_FOR |= dict.fromkeys(("font.size", "axes.labelsize", "legend.fontsize"), FONT)


@contextmanager
def styled(style: Sequence[str], more_families: Sequence[str] = ()) -> Iterator[None]:
    """Draws in this style, with further fonts for the letters that its own lack."""
    with matplotlib.style.context(["default", OWN_STYLE, *map(_located, style), FIXED]):
        rcParams["font.family"] = list(dict.fromkeys([*rcParams["font.family"], *more_families]))
        yield


def style_files(style: Sequence[str]) -> list[Path]:
    """Returns the files among these styles. It raises InputError for one that matplotlib cannot find or read."""
    for name in style:
        try:
            with styled([name]):
                pass
        except (OSError, UnicodeError):
            meant = nearest(name, matplotlib.style.available)
            raise InputError(
                f"figures.style: '{name}' is no style file, and the nearest built-in style is '{meant}'"
            ) from None
    return [Path(name) for name in map(_located, style) if Path(name).is_file()]


def _located(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def text_scale() -> float:
    """Returns how much more room the current style's text takes than the figures' own."""
    return max(FontProperties(size=rcParams[key]).get_size_in_points() / size for key, size in ROOM_FOR.items())


def recolour(figure: Figure, looks: Sequence[Look]) -> None:
    """Gives the curves the current style's colours, in the legend's order, if it has colours of its own."""
    ground, text = rcParams["axes.facecolor"], to_hex(rcParams["text.color"])
    for line in figure.findobj(Line2D):
        if line.get_markerfacecolor() == "white" and line.get_color() != "white":  # A hollow marker.
            line.set_markerfacecolor(ground)
    for box in filter(None, (label.get_bbox_patch() for label in figure.findobj(Text))):
        box.set_facecolor(ground)
    swaps: dict[str, Any] = {}
    if text != INK:
        swaps |= {INK: text, MUTED: text, PALE: to_rgba(text, 0.08)}
    if rcParams["axes.prop_cycle"] != rcParamsDefault["axes.prop_cycle"]:
        own = dict.fromkeys(look.colour for look in looks if look.colour not in (INK, GREY) and not look.filled)
        swaps |= zip(own, rcParams["axes.prop_cycle"].by_key().get("color", ()), strict=False)
    properties = {Line2D: ("color", "markerfacecolor"), Text: ("color",)}
    properties |= dict.fromkeys((Collection, Patch), ("facecolor", "edgecolor"))
    grounds = {figure.patch, *(axes.patch for axes in figure.axes)}
    for kind, names in properties.items():
        for artist in set(figure.findobj(kind)) - grounds:
            for name, colour in [(name, getattr(artist, f"get_{name}")()) for name in names]:
                colour = next(iter(colour), "none") if kind is Collection else colour
                if (alpha := to_rgba(colour)[3]) and (new := swaps.get(to_hex(colour))):
                    artist.set(**{name: to_rgba(new, alpha * to_rgba(new)[3])})
