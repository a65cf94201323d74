"""FastV (arXiv 2403.06764). The tokens are chosen once, in prefill, as its authors do when they use a cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.methods.keep_top import KeepTop
from visual_depth.methods.method import SHARES, Method, Step
from visual_depth.methods.parameters import check_count, check_share
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from visual_depth.engine.seen import Seen


@dataclass(frozen=True)
class FastV(Method):
    """After `layer`, the `share` of image tokens that the last prompt token attended to most stay."""

    share: float
    layer: int = 2

    def __post_init__(self) -> None:
        check_share(self, self.share)
        check_count(self, "layer", self.layer, 1)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(share) for share in SHARES]

    def steps(self, layers: int) -> list[Step]:
        return [KeepTop(self.layer, self.share, last_token_attention)]


def last_token_attention(tokens: Tokens, seen: Seen) -> Tensor:
    return seen.attention()
