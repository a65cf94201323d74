"""PyramidDrop (arXiv 2410.17247).

The tokens that stay keep their positions, where its authors renumber them at each stage, and counts are rounded
to the nearest, not down.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.methods.keep_top import KeepTop
from visual_depth.methods.method import SHARES, Method, Step
from visual_depth.methods.parameters import check_share
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from visual_depth.engine.seen import Seen


@dataclass(frozen=True)
class PyramidDrop(Method):
    """After each of the first three quarters of the layers, a `share` of the image tokens that are left go on."""

    share: float

    def __post_init__(self) -> None:
        check_share(self, self.share)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(share) for share in SHARES]

    def steps(self, layers: int) -> list[Step]:
        return [KeepTop(layers * quarter // 4, self.share, next_layer_attention) for quarter in (1, 2, 3)]


def next_layer_attention(tokens: Tokens, seen: Seen) -> Tensor:
    return seen.next_attention()
