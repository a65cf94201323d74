"""The cut, also known as visual token withdrawal (arXiv 2405.05803)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.methods.method import Method, Step
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from visual_depth.engine.seen import Seen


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
