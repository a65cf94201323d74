"""What is asked of a model, and what it answers."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from visual_depth.spec.strategies import Strategy

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from visual_depth.methods.method import Method

# A reply's token ids without the end token, by section. Only staged chains have more than one.
Parts = list[list[int]]


@dataclass(frozen=True, eq=False)
class Turn:
    """One user turn: the images, as encoded files or opened, and then the text."""

    images: tuple[bytes | Image, ...]
    text: str
    reply_start: str = ""
    system: str | None = None
    donor: tuple[bytes | Image, ...] = ()
    """Other images, for a method that borrows their states."""
    name: str = ""
    """What to call it in a message."""

    @cached_property
    def content(self) -> tuple[object, ...]:
        """Equal for turns that are the same to a model."""
        images, donor = (tuple(map(_identity, each)) for each in (self.images, self.donor))
        return images, self.text, self.reply_start, self.system, donor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and self.content == other.content

    def __hash__(self) -> int:
        return hash(self.content)


def _identity(image: bytes | Image) -> str | int:
    return hashlib.sha256(image).hexdigest() if isinstance(image, bytes) else id(image)


@dataclass(frozen=True)
class Adapter:
    folder: Path = field(compare=False)
    digest: str
    """Of its weights and its config."""


@dataclass(frozen=True)
class Request:
    turn: Turn
    method: Method
    strategy: Strategy
    reference: Turn | None = None
    """The first token's distribution is compared with the one that the unchanged model gives to this turn."""
    adapter: Adapter | None = None
    replica: int = 0
    """Requests that differ only in this are computed apart, which shows the noise of the arithmetic."""


@dataclass(frozen=True)
class Trace:
    """What the prefill ran, layer by layer."""

    keys: list[int]
    """The tokens that were present."""
    queries: list[int]
    """Those of them that were not frozen."""
    images: list[int] = field(default_factory=list)
    """Those of them that were image tokens."""
    vision_flops: int = 0
    """Of the tower and the projector, whether or not their output was at hand."""
    scoring_flops: int = 0
    """Of the method's own products."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Trace:
        return cls(**json.loads(text))


@dataclass(frozen=True)
class Reply:
    parts: Parts
    texts: list[str]
    """Each part, decoded and stripped."""
    image_tokens: int
    text_tokens: int
    trace: Trace | None = None
    first_token_kl: float | None = None
    letter_mass: float | None = None
    first_logits: Tensor | None = field(default=None, repr=False, compare=False)

    @property
    def text(self) -> str:
        return " ".join(self.texts)

    @property
    def token_ids(self) -> list[int]:
        return [token for part in self.parts for token in part]
