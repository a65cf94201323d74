"""Decodes an image file into the picture that a person would see in a viewer."""

import re
import struct
import warnings
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

from PIL import ExifTags, Image, ImageFilter, ImageSequence, UnidentifiedImageError
from pillow_heif import register_heif_opener

from visual_depth.errors import InputError

register_heif_opener()
Result = TypeVar("Result")
# Above a 108-megapixel photo, and below the size at which Pillow itself refuses.
MAX_PIXELS = 160_000_000
# Named, because some of Pillow's other decoders start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM")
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
TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG = b"\x89PNG\r\n\x1a\n"
# The chunks that hold pixels, transparency or an orientation.
NEEDED_CHUNK = re.compile(rb"\A.{4}(?:[A-Z]|tRNS|eXIf|.{4}Raw profile type exif)|tiff:Orientation", re.DOTALL)


def open_image(data: bytes) -> Image.Image:
    return read_image(data, lambda image: upright_rgb(_of_one_page(image)))


def decoded(data: bytes) -> Image.Image:
    """Returns an image as its file holds it: in its own mode, and not turned."""
    return read_image(data, Image.Image.copy)


def header_of(data: bytes) -> Image.Image:
    """Returns an image for its format and its size, which takes no decoding."""
    return read_image(data, lambda image: image)


def size_of(data: bytes) -> tuple[int, int]:
    return header_of(data).size


def upright_size_of(data: bytes) -> tuple[int, int]:
    """Returns an image's size once it is turned as its EXIF tag says."""

    def size(image: Image.Image) -> tuple[int, int]:
        is_on_its_side = image.format != "TIFF" and _orientation(image) in (5, 6, 7, 8)  # A TIFF turns itself.
        return (image.height, image.width) if is_on_its_side else image.size

    return read_image(data, size)


def read_image(data: bytes, use: Callable[[Image.Image], Result]) -> Result:
    """Returns what `use` makes of an opened file, or raises InputError with the reason why it cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            try:
                return use(_opened(data))
            except MALFORMED as error:
                if isinstance(error, InputError) or data.startswith(TIFF):  # A second try would see only one page.
                    raise
                return use(_opened_past_metadata(data))
    except InputError:
        raise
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
    """Returns the image as 8-bit RGB, rotated as its EXIF tag says, with any transparency filled in."""
    image.load()  # A TIFF rotates itself as it loads.
    resolution = resolution_of(image)
    if (turn := TURNS.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    image = opaque(image) if image.has_transparency_data else image.convert("RGB")
    image.info = resolution  # With the EXIF tag gone, nothing rotates it again.
    return image


def resolution_of(image: Image.Image) -> dict[Any, Any]:
    """Returns the part of an image's `info` that states its resolution. A file without one may have 0 over 0 there."""
    return {"dpi": (dpi, dpi)} if (dpi := float(image.info.get("dpi", [0])[0])) > 1 else {}


def opaque(image: Image.Image) -> Image.Image:
    """Lays an image on white, or on grey if its outlines are so light that they would vanish on white."""
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    outlines = image.convert("L").histogram(alpha.filter(ImageFilter.FIND_EDGES))
    is_light = 4 * sum(outlines[200:]) > sum(outlines) and 4 * alpha.histogram()[0] > image.width * image.height
    return Image.alpha_composite(Image.new("RGBA", image.size, "gray" if is_light else "white"), image).convert("RGB")


def _opened(data: bytes) -> Image.Image:
    image = Image.open(BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _of_one_page(image: Image.Image) -> Image.Image:
    if image.format == "TIFF" and (count := sum(1 for _ in tiff_pages(image))) > 1:
        raise InputError(f"this TIFF has {count} pages, where one image is expected: save each as an image")
    return image


def tiff_pages(tiff: Image.Image) -> Iterator[Image.Image]:
    """Yields a TIFF's pages, but not the smaller copies and the masks that some keep beside a picture."""
    for frame in ImageSequence.Iterator(tiff):
        if not frame.getexif().get(ExifTags.Base.NewSubfileType, 0) & 0b101:
            yield frame
    tiff.seek(0)


def _opened_past_metadata(data: bytes) -> Image.Image:
    """Opens an image with its metadata hidden, since a large colour profile or an odd tag makes Pillow give up."""
    if data.startswith(PNG):
        return _opened(PNG + b"".join(filter(NEEDED_CHUNK.search, _png_chunks(data))))
    image = _opened(data.replace(b"Exif", b"Skip", 1))
    for _, segment in getattr(image, "applist", ()):
        if segment.startswith(b"Skip"):
            image.info["exif"] = b"Exif" + segment.removeprefix(b"Skip")
    copy = image.copy()  # It has not read the tag yet.
    copy.format = image.format
    return copy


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
