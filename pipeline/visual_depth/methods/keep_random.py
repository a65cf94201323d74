"""Random pruning, the baseline that any choice of tokens must beat."""

from __future__ import annotations

import random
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
class KeepRandom(Method):
    """A seeded random share of the image tokens enters the decoder."""

    share: float
    seed: int = 0

    def __post_init__(self) -> None:
        check_share(self, self.share)

    @classmethod
    def settings(cls, layers: int) -> list[Method]:
        return [cls(share) for share in SHARES]

    def steps(self, layers: int) -> list[Step]:
        return [KeepTop(0, self.share, RandomRank(self.seed))]


@dataclass(frozen=True)
class RandomRank:
    seed: int

    def __call__(self, tokens: Tokens, seen: Seen) -> Tensor:
        rows = tokens.is_image.nonzero()[:, 0].tolist()
        scores = tokens.order.new_zeros(len(tokens))
        scores[random.Random(self.seed).sample(rows, len(rows))] = scores.new_tensor(range(len(rows), 0, -1))
        return scores
