"""Turns a PDF, or a TIFF of several pages, into one image file for each page."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any

from PIL import Image

from visual_depth.data.images import MAX_PIXELS, TIFF, open_image, read_image, tiff_pages, upright_rgb
from visual_depth.errors import InputError
from visual_depth.names import DPI

MAX_IMAGES, MAX_DOCUMENT_PIXELS = 64, 1_000_000_000
POINTS_AN_INCH = 72
SUFFIXES = (".pdf", ".tif", ".tiff")
ONE_PAGE = re.compile(r"(.+\.(?:pdf|tiff?))#(?:page=)?(\d{1,9})", re.IGNORECASE | re.DOTALL)
VIDEO_NAME = re.compile(r"\.(?:mp4|m4v|mov|avi|mkv|webm|wmv|flv|mpe?g|3gp)\Z", re.IGNORECASE)
NO_VIDEO = "a model is given still images only, so give it the frames that it should see, as images"


def is_pdf(data: bytes) -> bool:
    return data[:1024].lstrip(b"\xef\xbb\xbf \r\n").startswith(b"%PDF-")


def page_count(data: bytes) -> int:
    if is_pdf(data):
        with _opened_pdf(data) as pdf:
            return len(pdf)
    return read_image(data, lambda tiff: sum(1 for _ in tiff_pages(tiff))) if data.startswith(TIFF) else 1


def pages_of(data: bytes, page: int | None = None, dpi: int = DPI) -> list[bytes]:
    """Returns a file's pages, or the one with this number, counted from 1. A plain image is returned as it is."""
    if is_pdf(data):
        with _opened_pdf(data) as pdf:
            return [_png(rendered(pdf, index, dpi)) for index in _pdf_indices(pdf, page, dpi)]
    if (count := page_count(data)) <= 1:
        return [data for _ in _indices(1, page)]

    def wanted(tiff: Image.Image) -> Iterator[Image.Image]:
        indices = _indices(count, page)
        return (frame for index, frame in enumerate(tiff_pages(tiff)) if index in indices)

    _check_pixels(read_image(data, lambda tiff: [frame.size for frame in wanted(tiff)]))
    return read_image(data, lambda tiff: [_png(upright_rgb(frame)) for frame in wanted(tiff)])


def checked_pages(data: bytes, page: int | None, dpi: int) -> int:
    """Returns how many images a file gives, or raises InputError if it cannot be read or is beyond a limit."""
    if is_pdf(data):
        with _opened_pdf(data) as pdf:
            return len(_pdf_indices(pdf, page, dpi))
    return sum(1 for _ in map(open_image, pages_of(data, page)))


def rendered(pdf: Any, index: int, dpi: int) -> Image.Image:
    """Returns a page of a pypdfium2 document as an image that states its resolution."""
    image = pdf[index].render(scale=dpi / 72).to_pil().convert("RGB")
    image.info["dpi"] = (dpi, dpi)
    return image


@contextmanager
def _opened_pdf(data: bytes) -> Iterator[Any]:
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(data) as pdf:
            pdf.init_forms()  # Without this, what was typed into a form is not drawn.
            yield pdf
    except pypdfium2.PdfiumError as error:
        raise InputError(f"not a readable PDF: {error}") from None


def _pdf_indices(pdf: Any, page: int | None, dpi: int) -> range:
    indices = _indices(len(pdf), page)
    sizes = [[side * dpi / POINTS_AN_INCH for side in pdf.get_page_size(index)] for index in indices]
    _check_pixels(sizes, f" at {dpi} dpi; give the dataset a lower `dpi`")
    return indices


def _indices(count: int, page: int | None) -> range:
    if page is not None and not 1 <= page <= count:
        raise InputError(f"it has no page {page}: its pages run from 1 to {count:,}")
    if page is None and count > MAX_IMAGES:
        raise InputError(f"it has {count:,} pages, and the limit is {MAX_IMAGES}; name single ones, as in scan.pdf#2")
    return range(count) if page is None else range(page - 1, page)


def _check_pixels(sizes: Sequence[Sequence[float]], advice: str = "") -> None:
    pixels = [width * height for width, height in sizes]
    if max(pixels, default=0) > MAX_PIXELS:
        raise InputError(f"a page has more than the limit of {MAX_PIXELS:,} pixels{advice}")
    if sum(pixels) > MAX_DOCUMENT_PIXELS:
        raise InputError(f"its pages have more than the limit of {MAX_DOCUMENT_PIXELS:,} pixels in all{advice}")


def _png(image: Image.Image) -> bytes:
    image.save(file := BytesIO(), "PNG", compress_level=1, dpi=image.info.get("dpi"))
    return file.getvalue()
