"""The image files that go to a server: the user's own bytes, unless a setting or a timing has to change them."""

import os
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace
from io import BytesIO
from typing import Any

from PIL import Image, ImageChops, JpegImagePlugin

from visual_depth.data.images import FORMATS, decoded, header_of, open_image, resolution_of, upright_rgb
from visual_depth.families.family import OnServer, Pictures
from visual_depth.requests import Request, Turn

JPEG_QUALITY = 95
MARK_BLOCKS, MARK_SIDE, MARK_LEVELS = 2, 32, 8
WEBP_QUALITIES = range(20, 100, 5)


def formats_read_by(software: str) -> tuple[str, ...]:
    """Returns the formats that a server can decode. A file in any other is sent as a PNG, unless a log holds it."""
    return ("JPEG", "PNG") if software.startswith("llama.cpp") else ("JPEG", "PNG", "WEBP")


def images_of(request: Request, formats: Collection[str]) -> list[bytes]:
    """Returns a request's images as files, after the setting's steps. One that they leave unchanged stays as it is."""
    given, steps = request.turn.images, request.method.image_steps()
    formats = FORMATS if request.turn.request else formats
    own = [each if isinstance(each, bytes) and _format(each) in formats else None for each in given]
    if not steps:
        return [file or _encoded(_opened(each), each) for file, each in zip(own, given, strict=True)]
    pictures = Pictures(before := list(map(_opened, given)), {})
    for step in steps:
        pictures = step(pictures._replace(images=[each.copy() for each in pictures.images]), OnServer(), None)
    return [
        file if file and new.size == old.size and new.tobytes() == old.tobytes() else _encoded(new, each)
        for file, new, old, each in zip(own, pictures.images, before, given, strict=False)
    ]


def media_type(file: bytes) -> str:
    return f"image/{_format(file).lower()}"


def _format(file: bytes) -> str:
    """Returns a file's format. A phone's JPEG may hold a second picture, for which Pillow has another name."""
    return str(header_of(file).format).replace("MPO", "JPEG")


def _opened(image: bytes | Image.Image) -> Image.Image:
    return open_image(image) if isinstance(image, bytes) else upright_rgb(image)


def _encoded(image: Image.Image, original: object) -> bytes:
    is_jpeg = isinstance(original, bytes) and _format(original) == "JPEG"
    return _saved(image, "JPEG" if is_jpeg else "PNG", quality=JPEG_QUALITY, compress_level=1)


def _saved(image: Image.Image, format: str, **options: Any) -> bytes:
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def marked(turn: Turn) -> Turn:
    """Returns the turn with a faint, random mark on each image, so that no cache of a server's knows it.

    Each file keeps its format and about its size, which its upload takes time for.
    """
    files = (each if isinstance(each, bytes) else _encoded(upright_rgb(each), each) for each in turn.images)
    return replace(turn, images=tuple(_saved_like(file, _with_mark(decoded(file))) for file in files))


def _with_mark(image: Image.Image) -> Image.Image:
    if palette := image.mode == "P" and image.getpalette():
        image.putpalette([abs(value - level) for value, level in zip(palette, _levels(len(palette)), strict=True)])
        return image
    if image.mode not in ("L", "LA", "RGB", "RGBA", "CMYK"):
        image = image.convert("L") if image.mode == "1" else upright_rgb(image)
    width, height = (min(side, max(MARK_SIDE, side // MARK_SIDE)) for side in image.size)
    corner = image.crop((0, 0, width, height))
    blocks = MARK_BLOCKS * (1 if len(image.getbands()) > 2 else 2)  # So that a grey mark has as many forms.
    mark = Image.frombytes(image.mode, (blocks, blocks), _levels(len(image.getbands()) * blocks**2))
    image.paste(ImageChops.difference(corner, mark.resize(corner.size, Image.Resampling.NEAREST)))
    return image


def _levels(count: int) -> bytes:
    return bytes(byte % MARK_LEVELS for byte in os.urandom(count))


def _saved_like(original: bytes, image: Image.Image) -> bytes:
    header, format = header_of(original), _format(original)
    kept = resolution_of(header) | ({"exif": header.info["exif"]} if "exif" in header.info else {})
    if isinstance(header, JpegImagePlugin.JpegImageFile):
        tables = {"qtables": header.quantization, "subsampling": JpegImagePlugin.get_sampling(header)}
        return _saved(image, format, **tables, progressive="progressive" in header.info, optimize=True, **kept)
    if format != "WEBP":
        return _saved(image, "PNG", **kept)
    if b"VP8L" in original[:64]:
        return _saved(image, format, lossless=True, **kept)

    def size_at(quality: int) -> int:
        return len(_saved(image, format, quality=quality))

    # A WebP file does not state its quality.
    nearest = bisect_left(WEBP_QUALITIES[:-1], 0.95 * len(original), key=size_at)
    return _saved(image, format, quality=WEBP_QUALITIES[nearest], **kept)
