"""The steps that methods are made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.methods.method import ShareStep, Step
from visual_depth.methods.tokens import Seen, Tokens

if TYPE_CHECKING:
    from torch import Tensor


# A score for each token that is present. The text's are ignored.
Score = Callable[[Tokens, Seen], "Tensor"]


@dataclass(frozen=True)
class KeepTop(ShareStep):
    """Of the image tokens that reach it, the `share` with the highest `score` go on, in their order."""

    score: Score

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        return keep_highest(tokens, self.score(tokens, seen), round(self.share * int(tokens.is_image.sum())))


def keep_highest(tokens: Tokens, scores: Tensor, count: int) -> Tokens:
    """Returns the text and the `count` image tokens that score highest. Of equal scores, the earlier token stays."""
    return tokens.keep(highest(tokens, scores, count))


def highest(tokens: Tokens, scores: Tensor, count: int) -> Tensor:
    """Returns the mask of the tokens that `keep_highest` keeps."""
    if getattr(scores, "shape", None) != tokens.order.shape or not hasattr(scores, "cpu"):
        raise ValueError(f"a score is a tensor with one number for each of the {len(tokens)} tokens")
    rows = tokens.is_image.nonzero()[:, 0]
    scores = scores.cpu()[rows]
    if scores.isnan().any():
        raise ValueError("some scores are NaN")
    kept = ~tokens.is_image
    kept[rows[scores.argsort(descending=True, stable=True)[:count]]] = True
    return kept


@dataclass(frozen=True)
class MergeSimilar(KeepTop):
    """The `share` of image tokens with the highest `score` stay. Each other is averaged into the most similar."""

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        import torch

        kept = highest(tokens, self.score(tokens, seen), round(self.share * int(tokens.is_image.sum())))
        targets, into = (kept & tokens.is_image).nonzero()[:, 0], torch.arange(len(tokens))
        if not len(targets):
            return tokens.keep(kept)
        into[~kept] = targets[cosines(tokens.states[~kept], tokens.states[targets]).argmax(1)]
        return tokens.merge(into)


@dataclass(frozen=True)
class Freeze(Step):
    """From here on the image tokens give their keys and values, and pass unchanged. `frozen=False` ends that."""

    frozen: bool = True

    lasts = True
    trusted = True

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        images = tokens.is_image
        images[-1] = False  # The reply is written from the last token.
        return tokens.replace(frozen=tokens.frozen.masked_fill(images, self.frozen))


def cosines(rows: Tensor, columns: Tensor) -> Tensor:
    """Returns the cosine of each of `rows` with each of `columns`, on the CPU.

    They are in float32, since most would tie in bfloat16.
    """
    from torch.nn.functional import normalize

    return (normalize(rows.detach().float()) @ normalize(columns.detach().float()).T).cpu()
