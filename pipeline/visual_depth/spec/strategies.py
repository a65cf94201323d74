"""How a reply's tokens are chosen. Nothing is read from a checkpoint's generation defaults but its end tokens."""

from dataclasses import dataclass

from visual_depth.errors import InputError


@dataclass(frozen=True)
class Greedy:
    max_new_tokens: int

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise InputError("max_new_tokens is at least 1")


@dataclass(frozen=True)
class Sampling(Greedy):
    """Its random numbers come from `seed` alone, so the rest of the batch cannot change a reply."""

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


@dataclass(frozen=True)
class Chain:
    """A greedy reply in sections, each with an opening tag, a closing tag and a token budget."""

    sections: tuple[tuple[str, str, int], ...]
    tag: str
    """A pattern for any tag. Writing one ends a section."""
    staged: bool
    """Whether the tags are forced. If not, the model writes one part, as long as all sections together."""


Strategy = Greedy | Letter | Chain
