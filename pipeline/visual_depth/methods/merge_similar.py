"""The step that merges the tokens which `KeepTop` would drop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.methods.keep_top import KeepTop, highest
from visual_depth.methods.similarity import cosines
from visual_depth.methods.tokens import Tokens

if TYPE_CHECKING:
    from visual_depth.engine.seen import Seen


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
