"""Interventions on the prompt's tokens.

A variant equals base up to state `depth`. There it may drop tokens (`kept`) or rewrite them (`state`), and
the remaining layers run on the result. The engine needs nothing else from it.
"""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from visual_depth.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

Modality = Literal["image", "text"]
SubstitutionControl = Literal["keep_last", "keep_sink", "wrong_donor"]
SUBSTITUTION_CONTROLS: dict[Modality, tuple[SubstitutionControl, ...]] = {
    "image": ("wrong_donor",),
    "text": ("keep_last", "keep_sink"),
}


class BasePass(Protocol):
    """What a variant may look at in the unmodified prefill."""

    @property
    def is_image(self) -> Tensor: ...

    @property
    def states(self) -> Mapping[int, Tensor]: ...

    @property
    def donor(self) -> BasePass | None: ...

    def last_token_attention(self, layer: int) -> Tensor: ...


class Variant:
    @property
    def depth(self) -> int:
        """How many layers run exactly as in base."""
        raise NotImplementedError

    @property
    def reads(self) -> set[int]:
        """The base states that it needs."""
        return {self.depth}

    def kept(self, base: BasePass) -> Tensor:
        """Which prompt tokens go on after `depth`, as a boolean mask."""
        return base.is_image.new_ones(base.is_image.shape)

    def state(self, base: BasePass) -> Tensor:
        """The state that the next layer reads: [tokens, width]."""
        return base.states[self.depth]


@dataclass(frozen=True)
class Cut(Variant):
    """Layers 1..`layer` see the image tokens; later layers do not."""

    layer: int

    @property
    def depth(self) -> int:
        return self.layer

    def kept(self, base: BasePass) -> Tensor:
        return ~base.is_image


@dataclass(frozen=True)
class Substitute(Variant):
    """One modality's rows of state `target` are replaced by the same rows of state `source`."""

    modality: Modality
    source: int
    target: int
    control: SubstitutionControl | None = None

    def __post_init__(self) -> None:
        if self.modality not in SUBSTITUTION_CONTROLS:
            raise InputError(f"{self}: the modality is 'image' or 'text'")
        if not 0 <= self.source < self.target:
            raise InputError(f"{self}: needs 0 <= source < target")
        if self.control not in (None, *SUBSTITUTION_CONTROLS[self.modality]):
            raise InputError(f"{self}: the controls are {', '.join(SUBSTITUTION_CONTROLS[self.modality])}")

    @property
    def depth(self) -> int:
        return self.target

    @property
    def reads(self) -> set[int]:
        return {self.source, self.target}

    def state(self, base: BasePass) -> Tensor:
        replaced = base.is_image.clone() if self.modality == "image" else ~base.is_image
        if self.control in ("keep_sink", "keep_last"):
            replaced[0 if self.control == "keep_sink" else -1] = False
        origin = base.donor if self.control == "wrong_donor" else base
        if origin is None:
            raise InputError(f"{self}: needs `donor` images")
        target = base.states[self.target]
        return origin.states[self.source].to(target.device).where(replaced[:, None].to(target.device), target)


@dataclass(frozen=True)
class Pruning(Variant):
    """Only the first `share` of the image tokens, in the order that `ranking` gives, go on."""

    share: float

    def __post_init__(self) -> None:
        if not 0 <= self.share <= 1:
            raise InputError(f"{self}: the share runs from 0 to 1")

    def ranking(self, base: BasePass, positions: list[int]) -> list[int]:
        raise NotImplementedError

    def kept(self, base: BasePass) -> Tensor:
        positions = base.is_image.nonzero()[:, 0].tolist()
        kept = ~base.is_image
        kept[self.ranking(base, positions)[: round(self.share * len(positions))]] = True
        return kept


@dataclass(frozen=True)
class KeepRandom(Pruning):
    """A seeded random share of the image tokens enters the decoder."""

    seed: int = 0

    @property
    def depth(self) -> int:
        return 0

    def ranking(self, base: BasePass, positions: list[int]) -> list[int]:
        return random.Random(self.seed).sample(positions, len(positions))


@dataclass(frozen=True)
class FastV(Pruning):
    """After `layer`, the image tokens that the last prompt token attended to most stay (arXiv 2403.06764)."""

    layer: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer < 1:
            raise InputError(f"{self}: needs a layer's attention, so `layer` starts at 1")

    @property
    def depth(self) -> int:
        return self.layer

    def ranking(self, base: BasePass, positions: list[int]) -> list[int]:
        attention = base.last_token_attention(self.layer).tolist()
        return sorted(positions, key=lambda position: -attention[position])
