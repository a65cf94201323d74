"""What is asked of a backend, and what it answers."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from visual_depth.errors import InputError
from visual_depth.families.flops import Trace
from visual_depth.files import digest_of
from visual_depth.methods.method import Method
from visual_depth.methods.registry import as_entry, sources_of

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

# A server cannot be made to start its reply, so it gets room to write a sentence around the letter.
LETTER_TOKENS = 256


@dataclass(frozen=True)
class Greedy:
    max_new_tokens: int

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise InputError("max_new_tokens is at least 1")


@dataclass(frozen=True)
class Sampling(Greedy):
    """Sampling draws its random numbers from `seed` alone, so the rest of the batch cannot change a reply."""

    seed: str = ""
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


@dataclass(frozen=True)
class Beams(Greedy):
    width: int


@dataclass(frozen=True)
class Letter:
    """The likeliest of `letters`, as the first token."""

    letters: str
    max_new_tokens: int = field(default=LETTER_TOKENS, repr=False)
    """The limit on a server's reply, from which the letter is read."""


@dataclass(frozen=True)
class Chain:
    """A greedy reply in sections, each with an opening tag, a closing tag and a token budget."""

    sections: tuple[tuple[str, str, int], ...]
    tag: str
    """A pattern for any tag. Writing one ends a section."""
    staged: bool
    """Whether the tags are forced. If not, the model writes one part, as long as all sections together."""


Strategy = Greedy | Letter | Chain


# A reply's token ids without the end token, by section. Only staged chains have more than one.
Parts = list[list[int]]
# A chat: each message's role and its parts, which are texts, and None where the next image stands.
Messages = tuple[tuple[str, tuple[str | None, ...]], ...]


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
    messages: Messages = ()
    """The whole chat after the system prompt, where it is more than the images and then `text`."""
    request: str | None = None
    """A logged request, as `data/chat_body.py` keeps it. A server is sent this, with the `images`."""

    @cached_property
    def content(self) -> tuple[object, ...]:
        """The turn's content, which is equal for turns that are the same to a model."""
        images, donor = (tuple(map(_image_identity, each)) for each in (self.images, self.donor))
        return images, self.text, self.reply_start, self.system, donor, *self.messages, *filter(None, [self.request])

    @property
    def chat(self) -> Messages:
        """The turn as a list of chat messages, with the system prompt."""
        system: Messages = (("system", (self.system,)),) if self.system else ()
        return system + (self.messages or (("user", (*(None for _ in self.images), self.text)),))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and self.content == other.content

    def __hash__(self) -> int:
        return hash(self.content)


def _image_identity(image: bytes | Image) -> str | int:
    return hashlib.sha256(image).hexdigest() if isinstance(image, bytes) else id(image)


@dataclass(frozen=True)
class Adapter:
    folder: Path = field(compare=False)
    digest: str
    """A digest of the adapter's weights and config."""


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
    needs_log_probabilities: bool = field(default=False, compare=False)
    """Whether it is a cascade's first pass. No other adds a field for them to a logged request."""
    copy: int = 0
    """Tells apart the requests of a burst that ask the same. Unlike replicas, they may share a batch."""


class Failure(StrEnum):
    """Why a server gave no reply to one request, though it answers others."""

    FILTERED = "filtered"
    REFUSED = "refused by the model"
    OUT_OF_TOKENS = "out of tokens before its answer"
    REJECTED = "rejected by the server"
    BROKE_OFF = "server error"
    TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Reply:
    parts: Parts
    texts: list[str]
    """Each part, decoded and stripped."""
    image_tokens: int | None
    """The prompt's image tokens. It and `text_tokens` are None if the backend cannot tell them apart."""
    text_tokens: int | None
    trace: Trace | None = None
    first_token_kl: float | None = None
    letter_mass: float | None = None
    log_probabilities: list[float] | None = field(default=None, compare=False)
    """The log-probability of each token of a greedy reply, its end too. A letter's sums all its spellings.

    It is empty if a server gave none.
    """
    reads: str | None = None
    """As JSON, the files that a user's method had read, each with its hash."""
    served_by: str | None = None
    """The fingerprint of the server that gave it."""
    failure: str | None = None
    """The `Failure` that stands in place of a reply, whose text is then empty."""
    first_logits: Tensor | None = field(default=None, repr=False, compare=False)

    @property
    def text(self) -> str:
        return " ".join(self.texts)

    @property
    def log_probability(self) -> float | None:
        return sum(self.log_probabilities) if self.log_probabilities else None

    @property
    def token_ids(self) -> list[int]:
        return [token for part in self.parts for token in part]


def key_of(request: Request) -> str:
    reference, adapter = request.reference and request.reference.content, request.adapter and request.adapter.digest
    method, strategy = _method_identity(request.method), repr(request.strategy)
    if isinstance(request.strategy, Letter) and request.strategy.max_new_tokens != LETTER_TOKENS:
        strategy += str(request.strategy.max_new_tokens)
    return digest_of([request.turn.content, method, strategy, reference, adapter, request.replica])


def _method_identity(method: Method) -> object:
    """Identifies a setting. A user's class may print itself as it likes, and may be edited under one name."""
    sources = sources_of(method)
    return [as_entry(method), sources] if sources else repr(method)


Array = TypeVar("Array")


@dataclass(frozen=True)
class States(Generic[Array]):
    """The prompt's residual stream, each [layers + 1, tokens, width]. The last state is before the final norm."""

    image: Array
    text: Array
