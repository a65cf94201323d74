"""Refers to images by their location, so that a dataset can be listed and sampled without holding any of them."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

from visual_depth.data import cells
from visual_depth.data.label_layouts import label_studio_paths
from visual_depth.data.pages import NO_VIDEO, ONE_PAGE, VIDEO_NAME
from visual_depth.data.rows import Table
from visual_depth.errors import InputError, quoted


@dataclass(frozen=True, slots=True)
class Embedded:
    """A reference to an image that is stored inside a table. Two with the same content are equal."""

    digest: bytes
    size: int
    table: Table = field(compare=False)
    row: int = field(compare=False)
    column: str = field(compare=False)


@dataclass(frozen=True, slots=True)
class Page:
    """A reference to one page of a PDF or a TIFF."""

    path: Path
    number: int

    def __str__(self) -> str:
        return f"{self.path}#{self.number}"


StoredImage = Path | Embedded
# The demo draws its pictures when they are asked for.
ImageRef = StoredImage | Page | Callable[[], bytes]


def embedded(data: bytes, table: Table, row: int, column: str) -> Embedded:
    return Embedded(sha256(data).digest(), len(data), table, row, column)


def file_of(image: ImageRef) -> Path | None:
    """Returns the file that an image is, or is a page of."""
    return image.path if isinstance(image, Page) else image if isinstance(image, Path) else None


def page_of(image: ImageRef) -> int | None:
    return image.number if isinstance(image, Page) else None


def find_file(folder: Path, name: str) -> Path | None:
    """Returns the named file, or None. It also tries Windows's separators, and macOS's and Linux's forms of accents."""
    portable = name.replace("\\", "/")
    spellings = (name, unicodedata.normalize("NFC", portable), unicodedata.normalize("NFD", portable))
    for spelling in chain(spellings, label_studio_paths(name)):
        # Unlike Path's methods, these do not raise on an overlong name or an unknown user.
        if os.path.isfile(path := folder / os.path.expanduser(spelling)):  # noqa: PTH111, PTH113
            return path
    return None


def find_image(folder: Path, name: str) -> Path | Page | None:
    """Returns the named file, or the page that a name such as scan.pdf#2 stands for, or None."""
    if VIDEO_NAME.search(name):
        raise InputError(f"{quoted(name)} is a video: {NO_VIDEO}")
    if (path := find_file(folder, name)) or not (page := ONE_PAGE.fullmatch(name)):
        return path
    return (path := find_file(folder, page[1])) and Page(path, int(page[2]))


def image_file(folder: Path, name: str) -> Path | Page:
    if image := find_image(folder, name):
        return image
    if "://" in name:
        raise InputError(f"the image {quoted(name)} is an address; download it and give its path")
    raise InputError(f"the image {quoted(name)} is missing (looked for from {folder})")


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def image_reader(images: Iterable[ImageRef]) -> Iterator[Callable[[ImageRef], bytes]]:
    """Yields a function that reads these images' files in any order. For a page, that is its whole document.

    Embedded ones go to a scratch file first, in one pass per table.
    """
    wanted: dict[Table, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for image in images:
        if isinstance(image, Embedded):
            wanted[image.table][image.row].add(image.column)

    with TemporaryFile() as scratch:
        offsets: dict[bytes, int] = {}
        for table, columns in wanted.items():
            for data in _embedded_in(table, columns):
                if (digest := sha256(data).digest()) not in offsets:
                    offsets[digest] = scratch.tell()
                    scratch.write(data)

        def read(image: ImageRef) -> bytes:
            if isinstance(image, Path | Page):
                return read_file(image.path if isinstance(image, Page) else image)
            if not isinstance(image, Embedded):
                return image()
            scratch.seek(offsets[image.digest])
            return scratch.read(image.size)

        yield read


def _embedded_in(table: Table, columns: dict[int, set[str]]) -> Iterator[bytes]:
    last = max(columns)
    for number, row in table.rows():
        if number > last:  # Several rows may have one number.
            return
        if isinstance(row, dict):
            for column in columns.get(number, ()):
                yield from (image for image in cells.images(row.get(column)) if isinstance(image, bytes))


class ImageSet:
    """A set of images that compares by content, yet reads a file only when another of the same size is looked up.

    A page counts as its whole document.
    """

    def __init__(self, images: Iterable[ImageRef]) -> None:
        self._images = {file_of(image) or image for image in images}
        self._unread: dict[int, list[StoredImage]] = defaultdict(list)
        self._digests: set[bytes] = set()
        for image in self._images:
            if isinstance(image, StoredImage):
                self._unread[_size(image)].append(image)

    def __contains__(self, image: ImageRef) -> bool:
        if (image := file_of(image) or image) in self._images:
            return True
        if not isinstance(image, StoredImage) or (unread := self._unread.get(_size(image))) is None:
            return False
        while unread:
            self._digests.add(_digest(unread.pop()))
        return _digest(image) in self._digests


def content_keys(images: Iterable[ImageRef]) -> dict[ImageRef, Hashable]:
    """Returns a key for each image that is equal for equal content. Only files that share their size are read."""
    keys: dict[ImageRef, Hashable] = {image: image for image in images}
    sizes = {image: _size(image) for image in keys if isinstance(image, StoredImage)}
    counts = Counter(sizes.values())
    for image, size in sizes.items():
        if counts[size] > 1:
            with suppress(InputError):  # `check_samples` reports all the unreadable files together.
                keys[image] = _digest(image)
    return keys


def _size(image: StoredImage) -> int:
    return image.size if isinstance(image, Embedded) else image.stat().st_size


def _digest(image: StoredImage) -> bytes:
    return image.digest if isinstance(image, Embedded) else sha256(read_file(image)).digest()
