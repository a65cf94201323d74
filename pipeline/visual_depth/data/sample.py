"""What every dataset format is read into."""

from dataclasses import dataclass, field
from hashlib import sha256
from string import ascii_uppercase


@dataclass(frozen=True)
class Sample:
    id: str
    images: tuple[bytes, ...] = field(repr=False)
    """The encoded files, as given."""
    question: str
    """With its context, without options or an instruction on how to answer. Empty for a caption."""
    choices: tuple[str, ...]
    """An empty one is a gap: it is not shown, and the others keep their letters."""
    truth: tuple[str, ...]
    """The right option's letter, or the accepted answers or captions. Empty when hidden or absent."""
    subset: str
    group: str | None = None
    """Equal for a benchmark's samples that are scored together."""
    doc: str | None = field(default=None, repr=False)
    """A benchmark's row without its image, as JSON."""

    @property
    def letters(self) -> str:
        return "".join(letter for letter, option in zip(ascii_uppercase, self.choices, strict=False) if option)

    @property
    def image_key(self) -> str:
        """Equal for samples that show the same images. A sample with no image has a key of its own."""
        content = b"".join(sha256(image).digest() for image in self.images) or f"id:{self.id}".encode()
        return sha256(content).hexdigest()[:16]
