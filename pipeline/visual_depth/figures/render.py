"""Draws a sheet. Panels are laid out in inches, so that they keep their size and the sheet grows with the study."""

import textwrap
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.transforms import Affine2D

from visual_depth.figures.looks import CHANCE, LEVELS, MUTED, SETTLED, Look
from visual_depth.figures.sheet import Block, PanelRow, Sheet, wrapped_rows
from visual_depth.figures.styles import FONT, recolour, styled, text_scale
from visual_depth.files import atomic

OWN_FAMILY = "DejaVu Sans"
CJK = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "BOPOMOFO", "IDEOGRAPHIC", "FULLWIDTH", "HALFWIDTH")
HEADING_FONT = 9.5

# These sizes are in inches, and grow with a style's text. A cell is a panel with its axis labels.
CELL, NARROWEST_CELL, Y_LABELS, MARGIN, TEXT_LINE = 3.0, 2.5, 0.68, 0.12, 0.17
LEGEND_HANDLE = 4 * FONT / 72


MOST_COLUMNS, MOST_STACKED_BLOCKS = 4, 4


DPI, MOST_PIXELS = 200, 24e6


@dataclass(frozen=True)
class Fonts:
    families: list[str]
    """The font families, in the order in which to try them."""
    missing: str
    """The letters that none of the families has."""

    @property
    def warning(self) -> str | None:
        if not self.missing:
            return None
        wanted = ", ".join(dict.fromkeys(map(_font_for, self.missing)))
        return (
            f"No installed font has the letters {self.missing}, so they are drawn as boxes. "
            f"Install {wanted}, delete the figure and run again."
        )


def fonts_for(text: str) -> Fonts:
    """Finds installed fonts for the letters that matplotlib's own lacks, since names may be in any script."""
    families = [OWN_FAMILY]
    # Line breaks, spaces and joiners need no glyph.
    lacking = {letter for letter in text if unicodedata.category(letter)[0] not in "CZ"}
    if lacking := lacking - _drawn_by(OWN_FAMILY, lacking):
        letters_of = {family: _drawn_by(family, lacking) for family in _installed_families()}
        while letters_of:
            best = max(letters_of, key=lambda family: len(letters_of[family] & lacking))
            if not letters_of[best] & lacking:
                break
            families.append(best)
            lacking -= letters_of.pop(best)
    return Fonts(families, "".join(sorted(lacking)))


def _installed_families() -> list[str]:
    """Returns the installed font families, with those most like the figures' own first."""
    manager = font_manager.fontManager
    # matplotlib keeps the list that it made at its first import, which lacks the fonts installed since.
    for path in sorted(set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}):
        with suppress(OSError, RuntimeError):  # not a font that it can draw with
            manager.addfont(path)
    # The last resort has a box for every letter.
    names = {font.name for font in manager.ttflist if not font.name.replace(" ", "").startswith("LastResort")}
    return sorted(names, key=lambda name: ("Sans" not in name, "Mono" in name, name))


def _drawn_by(family: str, letters: set[str]) -> set[str]:
    try:
        path = font_manager.findfont(font_manager.FontProperties(family=[family]), fallback_to_default=False)
        font = font_manager.get_font(path)
    except (OSError, RuntimeError, ValueError):
        return set()
    return {letter for letter in letters if font.get_char_index(ord(letter))}


def _font_for(letter: str) -> str:
    name = unicodedata.name(letter, "")
    if name.startswith(CJK):
        return "Noto Sans CJK (fonts-noto-cjk on Debian)"
    return f"Noto's font for {name.partition(' ')[0].title()} (fonts-noto-core on Debian)"


def save(sheet: Sheet, paths: Sequence[Path], style: Sequence[str] = ()) -> Fonts:
    """Draws the sheet into each path, in the format that its suffix names."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `Fonts` names them once, with the fix.
        figure = render(sheet, style)
        fonts = fonts_for("".join(text.get_text() for text in figure.findobj(Text)))
        with styled(style, fonts.families):
            _write(figure if fonts.families == [OWN_FAMILY] else render(sheet, style, fonts.families), paths)
    return fonts


def _write(figure: Figure, paths: Sequence[Path]) -> None:
    dpi = min(DPI, (MOST_PIXELS / figure.get_size_inches().prod()) ** 0.5)
    for path in paths:
        with atomic(path) as draft:
            # Without a date, the same tables give the same bytes.
            figure.savefig(draft, format=path.suffix[1:], dpi=dpi, metadata={"CreationDate": None})


def render(sheet: Sheet, style: Sequence[str] = (), families: Sequence[str] = (OWN_FAMILY,)) -> Figure:
    with styled(style, families):
        figure = _lay_out(sheet, text_scale())
        if style:
            recolour(figure, _looks(sheet.blocks))
        return figure


def _lay_out(sheet: Sheet, scale: float) -> Figure:
    blocks = sheet.blocks or [Block("Nothing to draw", "The tables have no rows for this figure.", [])]
    columns = max((ceil(len(row.panels) * row.span) for block in blocks for row in block.rows), default=1)
    crowded = len(blocks) > MOST_STACKED_BLOCKS
    across, cell = min(len(blocks), sheet.across or (max(1, MOST_COLUMNS // columns) if crowded else 1)), CELL
    if sheet.width:
        fitting = max(1, int((sheet.width / scale - MARGIN) / NARROWEST_CELL))
        columns = min(columns, fitting)
        across = min(len(blocks), fitting // columns)
        cell = (sheet.width / scale - MARGIN) / (across * columns)
        blocks = [
            replace(block, rows=[part for row in block.rows for part in _wrapped(row, columns)]) for block in blocks
        ]
    block_width = columns * cell
    figure = Figure(figsize=(scale * (across * block_width + MARGIN), 1))
    FigureCanvasAgg(figure)

    lines = [blocks[start : start + across] for start in range(0, len(blocks), across)]
    room = block_width - 2 * MARGIN
    header_heights = [max(_header_height(block, room) for block in line) for line in lines]
    body_heights = [max(sum(row.full_height for row in block.rows) for block in line) for line in lines]
    height = MARGIN * len(lines) + sum(header_heights) + sum(body_heights) + _add_legend(figure, _looks(blocks), scale)
    figure.set_figheight(scale * height)

    top = height - MARGIN
    for line, header_height, body_height in zip(lines, header_heights, body_heights, strict=True):
        for place, block in enumerate(line):
            _draw_header(figure, block, (place * block_width + MARGIN, top), room, scale)
            _draw_rows(figure, block.rows, (place * block_width, top - header_height), cell, scale)
        top -= header_height + body_height + MARGIN
    return figure


def _wrapped(row: PanelRow, columns: int) -> list[PanelRow]:
    """Returns the rows that a row's panels take in so many columns."""
    count = max(1, int(columns / row.span))
    span = row.span if count > 1 or row.span == 1 else columns
    return [replace(row, panels=each.panels, span=span) for each in wrapped_rows(row.panels, count)]


def _header(block: Block, room: float) -> tuple[list[str], list[str]]:
    return _wrap(block.heading, room, HEADING_FONT, "bold"), _wrap(block.note, room, FONT)


def _header_height(block: Block, room: float) -> float:
    return TEXT_LINE * sum(map(len, _header(block, room))) + 0.05


def _draw_header(figure: Figure, block: Block, corner: tuple[float, float], room: float, scale: float) -> None:
    (heading, note), (left, top) = _header(block, room), corner
    place: dict[str, Any] = {"va": "top", "transform": Affine2D().scale(scale) + figure.dpi_scale_trans}
    figure.text(left, top, "\n".join(heading), size=scale * HEADING_FONT, weight="bold", **place)
    figure.text(left, top - TEXT_LINE * len(heading), "\n".join(note), color=MUTED, **place)


def _draw_rows(figure: Figure, rows: list[PanelRow], corner: tuple[float, float], cell: float, scale: float) -> None:
    (width, height), (left, top) = figure.get_size_inches() / scale, corner
    for row in rows:
        bottom = top - row.above - row.height
        for column, panel in enumerate(row.panels):
            start, length = left + column * row.span * cell + Y_LABELS, row.span * cell - Y_LABELS - MARGIN
            panel.draw(figure.add_axes((start / width, bottom / height, length / width, row.height / height)))
        top -= row.full_height


def _looks(blocks: list[Block]) -> list[Look]:
    panels = [panel for block in blocks for row in block.rows for panel in row.panels]
    looks = dict.fromkeys(look for panel in panels for look in panel.looks() if look.label)
    return sorted(looks, key=lambda look: look in (*LEVELS.values(), CHANCE, SETTLED))


def _add_legend(figure: Figure, looks: list[Look], scale: float) -> float:
    """Adds one legend at the foot of the sheet, in as few lines as fit. Returns the height that it takes."""
    if not looks:
        return 0
    room = figure.get_figwidth() / scale - 2 * MARGIN
    labels = [_wrap(look.label, room - LEGEND_HANDLE, FONT) for look in looks]
    widths = np.array([max(_width(line, FONT) for line in label) + LEGEND_HANDLE for label in labels])
    counts = (ceil(len(looks) / lines) for lines in range(1, len(looks) + 1))
    columns = next((n for n in counts if sum(part.max() for part in np.array_split(widths, n)) <= room), 1)
    legend = figure.legend([look.handle() for look in looks], ["-"] * len(looks), loc="lower center", ncols=columns)
    # Set afterwards, as `legend` may drop a label that begins with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text("\n".join(label))
    return legend.get_window_extent().height / figure.dpi / scale + MARGIN


def _width(text: str, size: float, weight: str = "normal") -> float:
    font = FontProperties(size=size, weight=weight)
    # Hinting widens drawn text a little.
    return 1.04 * text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def _wrap(text: str, room: float, size: float, weight: str = "normal") -> list[str]:
    characters = len(text)
    while True:
        lines = textwrap.wrap(text, characters)
        if all(_width(line, size, weight) <= room for line in lines):
            return lines
        characters = int(0.9 * characters)
