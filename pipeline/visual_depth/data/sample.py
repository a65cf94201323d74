"""Defines `Sample`, which every dataset format is read into."""

import dataclasses
from collections.abc import Iterable
from hashlib import sha256
from io import BytesIO
from os import PathLike
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from PIL.Image import Image

from visual_depth.data.images import upright_rgb
from visual_depth.data.pages import ONE_PAGE, pages_of
from visual_depth.errors import InputError
from visual_depth.names import DPI
from visual_depth.requests import Messages


@dataclasses.dataclass(frozen=True)
class Sample:
    """One question about some images. Lists may stand for the tuples, and only `id` and `images` are needed."""

    id: str
    images: tuple[bytes, ...] = dataclasses.field(repr=False)
    """The images, as encoded files. A PIL image or a path is turned into one, and a PDF into one for each page."""
    question: str = ""
    """The question with its context, without options or an instruction on how to answer. It is empty for a caption."""
    choices: tuple[str, ...] = ()
    """The options. An empty one is a gap: it is not shown, and the others keep their letters."""
    truth: tuple[str, ...] = ()
    """The right option's letter, or the accepted answers or captions. It is empty when hidden or absent."""
    subset: str = ""
    group: str | None = None
    """A key shared by a benchmark's samples that are scored together, or by the fields of one document."""
    doc: str | None = dataclasses.field(default=None, repr=False)
    """A benchmark's row without its image, as JSON."""
    system: str | None = None
    """The sample's own system prompt."""
    messages: Messages = dataclasses.field(default=(), repr=False)
    """A logged chat, which is sent as it stands: (role, parts) pairs, with None where the next image goes."""
    max_new_tokens: int | None = None
    """The sample's own limit on a reply's length."""
    request: str | None = dataclasses.field(default=None, repr=False)
    """The logged request that `system`, `messages` and `max_new_tokens` were read from, as JSON without its images."""
    field: str | None = None
    """The field of a document that it asks for."""

    def __post_init__(self) -> None:
        try:
            images = tuple(file for image in _several(self.images) for file in files_of(image, bool(self.messages)))
        except (InputError, OSError) as error:
            raise InputError(f"sample '{self.id}': {error}") from None
        texts: dict[str, Any] = {name: tuple(map(str, _several(getattr(self, name)))) for name in ("choices", "truth")}
        texts["messages"] = tuple((role, tuple(parts)) for role, parts in self.messages)
        vars(self).update(id=str(self.id), images=images, question=self.question or "", **texts)

    def longest_reply(self, most: int) -> int:
        return min(most, self.max_new_tokens or most)

    @property
    def letters(self) -> str:
        return "".join(letter for letter, option in zip(ascii_uppercase, self.choices, strict=False) if option)

    @property
    def image_key(self) -> str:
        """Returns a hash that is equal for samples that show the same images.

        A sample with no image has a key of its own.
        """
        content = b"".join(sha256(image).digest() for image in self.images) or f"id:{self.id}".encode()
        return sha256(content).hexdigest()[:16]


def _several(given: Any) -> Iterable[Any]:
    """Returns the values as an iterable. A lone value is a list of one, so a text is never split into letters."""
    if given is None:
        return ()
    return given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else (given,)


def files_of(image: object, as_it_is: bool = False, dpi: int = DPI) -> list[bytes]:
    """Returns an image as encoded files: one for each page of a document, unless it is to stay as it is."""
    number = None
    if isinstance(image, str | PathLike):
        if not Path(image).expanduser().exists() and (page := ONE_PAGE.fullmatch(str(image))):
            image, number = page[1], int(page[2])
        image = Path(image).expanduser().read_bytes()
    if isinstance(image, bytes):
        return [image] if as_it_is and number is None else pages_of(image, number, dpi)
    if not isinstance(image, Image):
        raise InputError(f"an image is a PIL image or a path, not {type(image).__name__}")
    file = BytesIO()
    upright_rgb(image).save(file, "PNG", compress_level=1)
    return [file.getvalue()]
