"""What a method is: steps over a prompt's images, over their patches in the vision tower, and over its tokens."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Protocol, cast

from visual_depth.errors import InputError
from visual_depth.families.family import Family, Pictures
from visual_depth.methods.patches import Patches, SeenInTower
from visual_depth.methods.tokens import Seen, Tokens

# What a method's own range keeps of the image tokens.
SHARES = (0.75, 0.5, 0.25, 0.1)


@dataclass(frozen=True)
class Step:
    """One edit of the tokens. Subclass it as a frozen dataclass whose `__call__(tokens, seen)` returns new `Tokens`.

    It acts once `after` layers have run. Methods whose first steps are equal share the work up to where they differ.
    """

    after: int
    """The number of layers that run before the step."""

    # The engine hands a step a copy of the tokens, counts its FLOPs and checks what comes back, unless it is trusted.
    trusted: ClassVar[bool] = False
    # Whether it will ask `seen` for the vision tower's attention, which has to be noted while the tower runs.
    reads_tower: ClassVar[bool] = False
    # Whether the layers that follow must know of it, which those of a stock decoder cannot.
    lasts: ClassVar[bool] = False

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        raise NotImplementedError("a step defines __call__(self, tokens, seen)")

    @property
    def reads(self) -> frozenset[int]:
        """The depths of the earlier states that the step will ask `seen` for."""
        return frozenset()

    @property
    def share_left(self) -> float:
        """An upper estimate of the share of the image tokens that the step keeps. It serves to plan memory."""
        return 1.0


@dataclass(frozen=True)
class ShareStep(Step):
    share: float

    def __post_init__(self) -> None:
        check_share(self, self.share)

    @property
    def share_left(self) -> float:
        return self.share


@dataclass(frozen=True)
class TowerStep:
    """One edit of a tile. Subclass it as a frozen dataclass whose `__call__(patches, seen)` returns new `Patches`.

    With `after=0` it acts before the tower's first layer. Otherwise it acts in that layer, between the attention and
    the MLP. If the class sets `repeats = True`, it acts in every later layer too.
    """

    after: int

    repeats: ClassVar[bool] = False
    # As for a step. Only what trusted steps lead to is cached, since other code may be edited under the same name.
    trusted: ClassVar[bool] = False
    # Whether it may drop patches, so that image tokens leave too.
    drops: ClassVar[bool] = True

    def __call__(self, patches: Patches, seen: SeenInTower) -> Patches:
        raise NotImplementedError("a tower step defines __call__(self, patches, seen)")

    def acts_at(self, after: int) -> bool:
        """Returns whether the step acts once `after` layers of the tower have attended."""
        return after == self.after or (self.repeats and after > self.after)


@dataclass(frozen=True)
class DropUnseen(Step):
    """A step that drops the image tokens whose patches were all dropped in the tower."""

    trusted = True

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        return tokens.keep(~seen.unseen())


class ImageStep(Protocol):
    """An edit before the vision tower. Like a step, it is a frozen dataclass."""

    def __call__(self, pictures: Pictures, family: Family, processor: Any) -> Pictures: ...


class Call(NamedTuple):
    """Where a server's request goes, and the fields that it has beside its messages."""

    endpoint: str
    source: str
    api_key_env: str | None = None
    prices: Mapping[str, float] | None = None
    body: Mapping[str, Any] = {}

    @property
    def server(self) -> str:
        return f"'{self.source}' at {self.endpoint}"


class OtherModel(NamedTuple):
    """A checkpoint that answers in place of base's."""

    source: str
    pinned: Mapping[str, str]
    """The version of its weights, as `version_of` gave it when the setting was made."""
    processor: Mapping[str, Any] | None
    """The options of its processor, or None for base's."""


@dataclass(frozen=True)
class Variant:
    """The weights and the precision that a setting runs on. What is None is as in base, and base's own is false."""

    model: OtherModel | None = None
    dtype: str | None = None
    tower: str | None = None
    decoder: str | None = None

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def to_load(self) -> Variant:
        """The part of the variant that takes weights of its own. An int8 tower is made from those that are loaded."""
        return replace(self, tower=None)


@dataclass(frozen=True)
class View:
    """How an image reaches the decoder. Methods with equal views share its processing and its pass through the tower.

    The default is the stock model's.
    """

    image_steps: tuple[ImageStep, ...] = ()
    records_attention: bool = False
    """Whether the tower's attention is recorded while it runs. That takes time, and leaves the features as they are."""
    tower_steps: tuple[TowerStep, ...] = ()
    int8: bool = False
    """Whether the tower's layers multiply in int8."""

    @property
    def plain(self) -> View:
        return replace(self, records_attention=False)

    def key(self, pixels: str) -> str:
        """Returns the cache key of the tower's output and cost for a digest of pixels, which shows the image steps."""
        return pixels + "".join(map(repr, self.tower_steps)) + "-int8" * self.int8 + "-watched" * self.records_attention

    @property
    def drops(self) -> bool:
        return any(step.drops for step in self.tower_steps)

    def among(self, views: Collection[View]) -> View:
        """Returns the view to compute for this one when all of `views` are wanted.

        One that records the attention also serves its twin that does not.
        """
        records_attention = replace(self, records_attention=True)
        return records_attention if records_attention in views else self


STOCK_VIEW = View()


class Passes(NamedTuple):
    """The two settings of a cascade, and the test that chooses between them."""

    first: Method
    second: Method | None
    """The setting that answers if the first is unsure, or None for base."""
    is_sure: Callable[[Sequence[float]], bool]
    """A function that says whether a first reply stands, from its tokens' log-probabilities."""


@dataclass(frozen=True)
class Method:
    """A way to spend less on an image. Subclass it as a frozen dataclass whose fields are its parameters."""

    def steps(self, layers: int) -> Sequence[Step]:
        """Returns the steps that it takes in a decoder of this many layers."""
        return ()

    def image_steps(self) -> Sequence[ImageStep]:
        """Returns the steps that it takes on the images, before the processor."""
        return ()

    def tower_steps(self) -> Sequence[TowerStep]:
        """Returns the steps that it takes in the vision tower."""
        return ()

    def call_steps(self) -> Sequence[Callable[[Call], Call]]:
        """Returns the changes that it makes to a server's request."""
        return ()

    def model_variant(self) -> Variant:
        """Returns the weights and the precision that it runs on, as far as they differ from base's."""
        return Variant()

    @property
    def passes(self) -> Passes | None:
        """The passes of a setting that may answer twice and so has no steps of its own, or None for any other."""
        return None

    @classmethod
    def settings(cls, layers: int) -> Sequence[Method]:
        """Returns the settings that run when a config gives no parameters, from the costliest to the cheapest."""
        return [cls()]

    def unsuited(self, family: Family) -> str | None:
        """Returns the reason why it cannot run on this family of models, or None if it can."""
        return None

    @property
    def label(self) -> str:
        """The setting's name in tables, such as `FastV(0.5, layer=3)`.

        Defaults after the first parameter are left out.
        """
        values = [(field, getattr(self, field.name)) for field in fields(self)]
        shown = [repr(value) for _, value in values[:1]]
        shown += [f"{field.name}={value!r}" for field, value in values[1:] if value != field.default]
        return f"{type(self).__name__}({', '.join(shown)})"

    def halfway_to(self, other: Method) -> Method | None:
        """Returns a setting between the two, for a search to try. There is one if they differ in a single number."""
        if type(other) is not type(self):
            return None
        pairs = {field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)}
        if len(differing := [name for name, (mine, theirs) in pairs.items() if mine != theirs]) != 1:
            return None
        mine, theirs = ends = pairs[differing[0]]
        middle: Any = None
        if isinstance(mine, Method):
            middle = mine.halfway_to(theirs)
        elif all(map(_is_number, ends)):
            is_whole = all(isinstance(end, Integral) for end in ends)
            middle = (mine + theirs) // 2 if is_whole else float(f"{(mine + theirs) / 2:.3g}")
        return None if middle in (None, *ends) else replace(self, **{differing[0]: middle})

    @property
    def needs_layer_order(self) -> bool:
        """Whether the setting cannot run until `with_layer_order` has calibrated it."""
        return False

    def with_layer_order(self, order: Sequence[int]) -> Method:
        """Returns the setting calibrated with what `VLM.layer_order` found on training samples. Its label stays."""
        return self


@dataclass(frozen=True)
class ShareMethod(Method):
    """A method that keeps a `share` of the image tokens."""

    share: float

    def __post_init__(self) -> None:
        check_share(self, self.share)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(share) for share in SHARES]


def check_share(owner: object, share: object, name: str = "share") -> None:
    if not _is_number(share) or not 0 <= cast(float, share) <= 1:
        raise InputError(f"{owner}: the {name} runs from 0 to 1")


def check_scale(owner: object, scale: float) -> None:
    if not _is_number(scale) or not 0 < scale <= 1:
        raise InputError(f"{owner}: the scale of each side is above 0 and at most 1")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_count(owner: object, name: str, count: int, least: int) -> None:
    if not _is_number(count) or not isinstance(count, Integral) or count < least:
        raise InputError(f"{owner}: `{name}` is a whole number that starts at {least}")
