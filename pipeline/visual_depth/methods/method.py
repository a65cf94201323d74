"""What a method is: steps over a prompt's tokens, and over its images before the vision tower."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from PIL.Image import Image

    from visual_depth.engine.seen import Seen


@dataclass(frozen=True)
class Step:
    """One edit of the tokens. Methods whose first steps are equal share the work up to where they differ."""

    after: int
    """How many layers run before it."""

    # The engine hands a step a copy of the tokens and checks what comes back, unless it is trusted.
    trusted: ClassVar[bool] = False

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        raise NotImplementedError

    @property
    def reads(self) -> frozenset[int]:
        """The earlier states that it will ask `seen` for."""
        return frozenset()

    @property
    def share_left(self) -> float:
        """At most this share of the image tokens that reach it go on. It serves to plan memory."""
        return 1.0


class Pictures(NamedTuple):
    """What the processor is about to be given."""

    images: Sequence[Image]
    options: Mapping[str, Any]


class ImageStep(Protocol):
    """An edit before the vision tower. Like a step, it is a frozen dataclass."""

    def __call__(self, pictures: Pictures, family: Family, processor: Any) -> Pictures: ...


@dataclass(frozen=True)
class Method:
    """Subclass it as a frozen dataclass whose fields are its parameters."""

    def steps(self, layers: int) -> Sequence[Step]:
        """What it does to the tokens, in a decoder of this many layers."""
        return ()

    def image_steps(self) -> Sequence[ImageStep]:
        """What it does to the images."""
        return ()


def steps_of(method: Method, layers: int) -> tuple[Step, ...]:
    """Its steps in the order in which they act, checked."""
    if not isinstance(method, Method):
        raise InputError(f"{method!r} is not a method such as Cut(12)")
    steps = tuple(method.steps(layers))
    for step in steps:
        if not isinstance(step, Step):
            raise InputError(f"{method}: {step!r} is not a step such as KeepTop")
        if step.after not in range(layers + 1):
            raise InputError(f"{method} is outside this model's depth of 0..{layers} layers")
    try:
        hash((method, steps, *method.image_steps()))
    except TypeError as error:
        raise InputError(f"{method}: methods and steps are frozen dataclasses without lists ({error})") from None
    return tuple(sorted(steps, key=lambda step: step.after))
