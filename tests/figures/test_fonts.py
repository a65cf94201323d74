"""Names in a script that matplotlib's own font lacks."""

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from figures.made_up_tables import drawing, made_up
from visual_depth.figures.render import OWN_FAMILY, fonts_for
from visual_depth.store import parquet

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """On a machine with no fonts but matplotlib's, installs one that draws some letters as triangles."""
    installed, manager = [], font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", [font for font in manager.ttflist if "mpl-data" in font.fname])
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)

    def font(family, letters):
        pen, builder = TTGlyphPen(None), FontBuilder(1000, isTTF=True)
        pen.moveTo((0, 0))
        pen.lineTo((400, 700))
        pen.lineTo((800, 0))
        pen.closePath()
        glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
        builder.setupGlyphOrder(list(glyphs))
        builder.setupCharacterMap(dict.fromkeys(map(ord, letters), "triangle"))
        builder.setupGlyf(glyphs)
        builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (900, 0)))
        builder.setupHorizontalHeader(ascent=800, descent=-200)
        builder.setupNameTable({"familyName": family, "styleName": "Regular", "psName": family.replace(" ", "")})
        builder.setupOS2()
        builder.setupPost()
        installed.append(str(tmp_path / f"{family}.ttf"))
        builder.save(installed[-1])

    return font


def test_the_fewest_fonts_are_taken_and_the_missing_ones_named(install):
    install("Cat Sans", "猫")
    install("Pets Serif", "猫犬")
    assert fonts_for("Größe, размер,\nحجم").families == [OWN_FAMILY]
    fonts = fonts_for("猫 犬 鳥 क")
    assert (fonts.families, fonts.missing) == ([OWN_FAMILY, "Pets Serif"], "क鳥")
    assert "Devanagari" in fonts.warning and "fonts-noto-cjk" in fonts.warning


def test_a_figure_warns_of_a_missing_font_and_draws_with_it_once_it_is_there(tmp_path, install):
    job = drawing("truncation", tmp_path, made_up({"猫": 4}, {"shapes": "choice"}))

    def draw():
        job.run()
        return parquet.read_footer(job.output("receipt")).provenance["warnings"], job.output("pdf").read_bytes()

    (warning,), pdf = draw()
    assert "letters 猫" in warning and b"Triangles" not in pdf
    install("Triangles", "猫")
    warnings, pdf = draw()
    assert not warnings and b"Triangles" in pdf
