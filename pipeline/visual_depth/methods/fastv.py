"""FastV (arXiv 2403.06764). The tokens are chosen once, in prefill, as its authors do when they use a cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.errors import InputError
from visual_depth.methods.keep_top import KeepTop, check_share
from visual_depth.methods.method import Method, Step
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
        if self.layer < 1:
            raise InputError(f"{self}: needs a layer's attention, so `layer` starts at 1")

    def steps(self, layers: int) -> list[Step]:
        return [KeepTop(self.layer, self.share, last_token_attention)]


def last_token_attention(tokens: Tokens, seen: Seen) -> Tensor:
    return seen.attention()
