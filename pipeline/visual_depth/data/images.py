"""Decodes an image file into the picture that a person would see in a viewer."""

import re
import struct
import warnings
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

from visual_depth.errors import InputError

# Above a 108-megapixel photo, and below the size at which Pillow itself refuses.
MAX_PIXELS = 160_000_000
# Named, because some of Pillow's other decoders start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM")
# What Pillow's parsers raise on bytes that they did not expect.
MALFORMED = (OSError, SyntaxError, ValueError, EOFError, TypeError, LookupError, RuntimeError, struct.error)
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PNG = b"\x89PNG\r\n\x1a\n"
# The chunks that hold pixels, transparency or an orientation.
NEEDED_CHUNK = re.compile(rb"\A.{4}(?:[A-Z]|tRNS|eXIf|.{4}Raw profile type exif)|tiff:Orientation", re.DOTALL)


def open_image(data: bytes) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                image = _decoded(data)
            except MALFORMED:
                image = _decoded_past_metadata(data)
            return upright_rgb(image)
    except Image.DecompressionBombError:
        raise InputError(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"not a readable image; the formats are {', '.join(FORMATS)}") from None
    except MALFORMED as error:
        raise InputError(f"the image is damaged: {error}") from None


def open_image_file(path: Path) -> Image.Image:
    try:
        return open_image(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """Returns the image as 8-bit RGB, rotated as its EXIF tag says, with any transparency laid on white."""
    image.load()  # A TIFF rotates itself as it loads.
    if (turn := TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # With the tag gone, nothing rotates it again.
    return image


def _decoded(data: bytes) -> Image.Image:
    image = Image.open(BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.load()
    return image


def _decoded_past_metadata(data: bytes) -> Image.Image:
    """Decodes an image with its metadata hidden, since a large colour profile or an odd tag makes Pillow give up."""
    if data.startswith(PNG):
        return _decoded(PNG + b"".join(filter(NEEDED_CHUNK.search, _png_chunks(data))))
    image = _decoded(data.replace(b"Exif", b"Skip", 1))
    for _, segment in getattr(image, "applist", ()):
        if segment.startswith(b"Skip"):
            image.info["exif"] = b"Exif" + segment.removeprefix(b"Skip")
    return image.copy()


def _png_chunks(data: bytes) -> Iterator[bytes]:
    start = len(PNG)
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4])
        yield data[start:end]
        start = end


def _orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation, whatever type it was written as.

    Only this tag is read, whereas `exif_transpose` would write all the others back.
    """
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(value[0] if isinstance(value, bytes | tuple) else value)
    except MALFORMED:
        return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales an image to 8 bits. Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = image.convert("I").convert("F") if image.mode.startswith("I") else image
    white = 65535.0
    if not image.mode.startswith("I;16"):
        # 32-bit and floating-point pixels do not say which value is white.
        brightest = max(values.getextrema())
        assert not isinstance(brightest, tuple)
        white = next((level for level in (1, 255, 65535) if brightest <= level), brightest)
    return values.point(lambda value: value * (255 / white) + 0.5).convert("L")


def pattern(width: int, height: int) -> Image.Image:
    """Returns a test image in which no two patches are alike, so that a misplaced patch is noticed."""
    fractal = Image.effect_mandelbrot((width, height), (-2, -1, 1, 1), 30)
    shades = (gradient("L").resize(fractal.size) for gradient in (Image.linear_gradient, Image.radial_gradient))
    return Image.merge("RGB", [fractal, *shades])
