"""Finds installed fonts for the letters that matplotlib's own lacks, since names may be in any script."""

import unicodedata
from contextlib import suppress
from dataclasses import dataclass

from matplotlib import font_manager

OWN_FAMILY = "DejaVu Sans"
CJK = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "BOPOMOFO", "IDEOGRAPHIC", "FULLWIDTH", "HALFWIDTH")


@dataclass(frozen=True)
class Fonts:
    families: list[str]
    """In the order in which to try them."""
    missing: str
    """The letters that none of them has."""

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
    """Those like the figures' own come first."""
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
