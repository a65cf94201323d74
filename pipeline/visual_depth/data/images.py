"""From an encoded file to the picture that a person sees in it."""

import warnings
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from visual_depth.errors import InputError

# Above a 108-megapixel photo, and below the size at which Pillow itself refuses.
MAX_PIXELS = 160_000_000
# Named, because some of Pillow's other decoders start external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM")


def open_image(data: bytes) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(BytesIO(data), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return upright_rgb(image)
    except Image.DecompressionBombError:
        raise InputError(f"the image has more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"not a readable image; the formats are {', '.join(FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"the image is damaged: {error}") from None


def open_image_file(path: Path) -> Image.Image:
    try:
        return open_image(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB, turned as its EXIF tag says, with any transparency laid on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = image.convert("I").convert("F") if image.mode.startswith("I") else image
    white = 65535.0
    if not image.mode.startswith("I;16"):
        # 32-bit and floating-point pixels do not say which value is white.
        brightest = max(values.getextrema())
        assert not isinstance(brightest, tuple)
        white = next((level for level in (1, 255, 65535) if brightest <= level), brightest)
    return values.point(lambda value: value * (255 / white) + 0.5).convert("L")
