"""The step that most pruning methods are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.methods.method import Step
from visual_depth.methods.parameters import check_share
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from visual_depth.engine.seen import Seen

# A score for each token that is present. The text's are ignored.
Score = Callable[[Tokens, "Seen"], "Tensor"]


@dataclass(frozen=True)
class KeepTop(Step):
    """Of the image tokens that reach it, the `share` with the highest `score` go on, in their order."""

    share: float
    score: Score

    def __post_init__(self) -> None:
        check_share(self, self.share)

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        return keep_highest(tokens, self.score(tokens, seen), round(self.share * int(tokens.is_image.sum())))

    @property
    def share_left(self) -> float:
        return self.share


def keep_highest(tokens: Tokens, scores: Tensor, count: int) -> Tokens:
    """The text, and `count` image tokens. Of equal scores, the earlier token stays."""
    return tokens.keep(highest(tokens, scores, count))


def highest(tokens: Tokens, scores: Tensor, count: int) -> Tensor:
    """The mask of what `keep_highest` keeps."""
    if getattr(scores, "shape", None) != tokens.order.shape or not hasattr(scores, "cpu"):
        raise ValueError(f"a score is a tensor with one number for each of the {len(tokens)} tokens")
    rows = tokens.is_image.nonzero()[:, 0]
    scores = scores.cpu()[rows]
    if scores.isnan().any():
        raise ValueError("some scores are NaN")
    kept = ~tokens.is_image
    kept[rows[scores.argsort(descending=True, stable=True)[:count]]] = True
    return kept
