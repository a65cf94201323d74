import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageDraw, PngImagePlugin

from data.sample_files import encoded, png
from visual_depth import Sample
from visual_depth.config.entries import Model
from visual_depth.core.ask import PromptFormat
from visual_depth.data.images import open_image, size_of, upright_rgb
from visual_depth.data.prompts import Wording
from visual_depth.errors import InputError
from visual_depth.workflow.preflight import _check_prompts

NOISE = np.random.default_rng(0).integers(0, 256, (12, 20, 3), dtype=np.uint8)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF"])
def test_an_ordinary_image_keeps_its_pixels(format):
    data = encoded(Image.fromarray(NOISE), format)
    assert np.array_equal(open_image(data), Image.open(BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(format, orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(NOISE), format, exif=exif)
    assert np.array_equal(open_image(data), np.rot90(NOISE, quarter_turns))


def _palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 200, 10, 20])
    return image


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (2, 2), (200, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 128)), {}, (127, 127, 127)),
        (Image.new("LA", (2, 2), (0, 0)), {}, (255, 255, 255)),
        (Image.new("RGB", (2, 2), (1, 2, 3)), {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (_palette(), {"transparency": 1}, (255, 255, 255)),
        (_palette(), {}, (200, 10, 20)),
        (Image.new("L", (2, 2), 90), {}, (90, 90, 90)),
        (Image.new("1", (2, 2), 1), {}, (255, 255, 255)),
        (Image.new("I;16", (2, 2), 100 * 257), {}, (100, 100, 100)),
        (Image.new("I;16B", (2, 2), 100 * 257), {"format": "TIFF"}, (100, 100, 100)),
        (Image.new("I;16", (2, 2), 100 * 257), {"format": "PPM"}, (100, 100, 100)),
        (Image.new("F", (2, 2), 0.2), {"format": "TIFF"}, (51, 51, 51)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), {"format": "JPEG", "quality": 100}, (255, 0, 0)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(image, options, colour):
    opened = open_image(encoded(image, **options))
    assert (opened.mode, opened.getpixel((0, 0))) == ("RGB", colour)


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    header = b"IHDR" + struct.pack(">II", side, side) + png(0)[24:29]
    with pytest.raises(InputError, match="limit of 160,000,000 pixels"):
        open_image(png(0)[:12] + header + struct.pack(">I", zlib.crc32(header)) + png(0)[33:])


def test_what_is_no_whole_image_is_named():
    with pytest.raises(InputError, match="not a readable image"):
        open_image(b"<html>Not found</html>")
    with pytest.raises(InputError, match="damaged"):
        open_image(encoded(Image.fromarray(NOISE), "JPEG", quality=100)[:-200])


def exif_of(*tags):
    """Each tag is its number, its type, its count and four bytes of value."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


TURNED = (0x0112, 3, 1, b"\6")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "quarter_turns"),
    [
        (exif_of(TURNED, (0x011A, 2, 3, b"72")), -1),
        (exif_of(TURNED, (0x011A, 1, 1, b"H"), (0x0128, 3, 1, b"\2")), -1),
        (exif_of((0x010F, 11, 1, b"\0\0\x80?"), TURNED), -1),
        (exif_of(TURNED, (0x8769, 2, 2, b"x")), -1),
        (exif_of((0x0112, 2, 2, b"6")), -1),
        (exif_of((0x0112, 1, 1, b"\6")), -1),
        (exif_of((0x0112, 2, 3, b"up")), 0),
        (b"Exif\0\0not a header", 0),
        (b"Exif\0\0II*\0\x08", 0),
    ],
)
def test_odd_exif_data_cost_no_picture(format, exif, quarter_turns):
    plain = open_image(encoded(Image.fromarray(NOISE), format))
    opened = open_image(encoded(Image.fromarray(NOISE), format, exif=exif))
    assert np.array_equal(opened, np.rot90(plain, quarter_turns))
    assert np.array_equal(upright_rgb(opened), opened)


def test_an_avif_under_an_unreadable_exif_header_is_read():
    data = encoded(Image.fromarray(NOISE), "AVIF", exif=exif_of((0x010F, 2, 2, b"x")))
    assert np.array_equal(open_image(data.replace(b"II*\0", b"????")), open_image(data))


def _long_comment():
    info = PngImagePlugin.PngInfo()
    info.add_text("Comment", "x" * 1_500_000, zip=True)
    return info


@pytest.mark.parametrize("metadata", [{"icc_profile": bytes(1_500_000)}, {"pnginfo": _long_comment()}])
def test_a_png_with_large_metadata_keeps_its_turn_and_its_transparency(metadata):
    options = {"exif": exif_of(TURNED), "transparency": tuple(NOISE[0, 0].tolist())}
    expected = NOISE.copy()
    expected[0, 0] = 255
    data = encoded(Image.fromarray(NOISE), **options, **metadata)
    assert np.array_equal(open_image(data), np.rot90(expected, -1))
    with pytest.raises(InputError, match="damaged"):
        open_image(data[:-200])


@pytest.mark.parametrize(("ink", "ground"), [("white", (128, 128, 128)), ("black", (255, 255, 255))])
def test_text_on_a_transparent_ground_stays_visible(ink, ground):
    clear = Image.new("RGBA", (200, 60))
    ImageDraw.Draw(clear).text((10, 10), "LOT 42", fill=ink, font_size=36)
    opened = open_image(encoded(clear))
    darkest, lightest = opened.convert("L").getextrema()
    assert opened.getpixel((0, 0)) == ground and lightest - darkest > 120


def test_a_page_with_clear_corners_stays_on_white():
    page = Image.new("RGBA", (200, 200))
    ImageDraw.Draw(page).rounded_rectangle((0, 0, 199, 199), 30, "white")
    assert open_image(encoded(page)).getpixel((0, 0)) == (255, 255, 255)


def test_a_png_with_a_large_text_chunk_passes_every_check(tiny_folder):
    data = encoded(Image.fromarray(NOISE), pnginfo=_long_comment())
    model = Model(name="m", source=str(tiny_folder("llava")))
    _check_prompts(model, [(lambda: [Sample("a", data, "Why?")], PromptFormat("d", "short", Wording()))])
    assert size_of(data) == (20, 12)


def test_a_tiff_of_several_pages_is_not_opened_as_one_image_and_one_with_a_thumbnail_is():
    page, small = Image.new("RGB", (4, 4)), Image.new("RGB", (2, 2))
    page.save(file := BytesIO(), "TIFF", save_all=True, append_images=[page.copy(), page.copy()])
    with pytest.raises(InputError, match=r"^this TIFF has 3 pages"):
        open_image(file.getvalue())
    small.encoderinfo = {"tiffinfo": {254: 1}}
    page.save(file := BytesIO(), "TIFF", save_all=True, append_images=[small])
    assert open_image(file.getvalue()).size == (4, 4)
