"""The paper's two interventions: the cut, and substitution."""

from dataclasses import dataclass
from typing import Literal

from visual_depth.errors import InputError
from visual_depth.methods.method import Method, Step
from visual_depth.methods.tokens import Seen, Tokens


# Also known as visual token withdrawal (arXiv 2405.05803).
@dataclass(frozen=True)
class Cut(Method):
    """Layers 1..`layer` see the image tokens; later layers do not. At the model's depth it is base."""

    layer: int

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(layer) for layer in dict.fromkeys(layers * eighths // 8 for eighths in (6, 4, 2, 1, 0))]

    def steps(self, layers: int) -> list[Step]:
        return [] if self.layer == layers else [DropImages(self.layer)]


@dataclass(frozen=True)
class DropImages(Step):
    trusted = True
    share_left = 0.0

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        return tokens.keep(~tokens.is_image)


Modality = Literal["image", "text"]
Control = Literal["keep_last", "keep_sink", "wrong_donor"]
CONTROLS: dict[Modality, tuple[Control, ...]] = {"image": ("wrong_donor",), "text": ("keep_last", "keep_sink")}


# It saves nothing, but shows how much a modality's states still change with depth.
@dataclass(frozen=True)
class Substitute(Method):
    """One modality's rows of state `target` are replaced by the same rows of state `source`."""

    modality: Modality
    source: int
    target: int
    control: Control | None = None

    def __post_init__(self) -> None:
        if self.modality not in CONTROLS:
            raise InputError(f"{self}: the modality is 'image' or 'text'")
        if not 0 <= self.source < self.target:
            raise InputError(f"{self}: needs 0 <= source < target")
        if self.control not in (None, *CONTROLS[self.modality]):
            raise InputError(f"{self}: the controls are {', '.join(CONTROLS[self.modality])}")

    def steps(self, layers: int) -> list[Step]:
        return [Rewind(self.target, self.modality, self.source, self.control)]


@dataclass(frozen=True)
class Rewind(Step):
    modality: Modality
    source: int
    control: Control | None

    trusted = True

    @property
    def reads(self) -> frozenset[int]:
        return frozenset([self.source])

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        replaced = tokens.is_image if self.modality == "image" else ~tokens.is_image
        if self.control in ("keep_sink", "keep_last"):
            replaced[0 if self.control == "keep_sink" else -1] = False
        earlier = seen.donor_state(self.source) if self.control == "wrong_donor" else seen.state(self.source)
        return tokens.replace(states=earlier.where(replaced[:, None].to(earlier.device), tokens.states))
