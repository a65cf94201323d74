"""Methods that keep the image tokens which duplicate each other least."""

from dataclasses import dataclass
from typing import Any

from visual_depth.methods.method import ShareMethod, ShareStep, Step, check_count
from visual_depth.methods.steps import cosines
from visual_depth.methods.tokens import Seen, Tokens


# DivPrune (arXiv 2503.02175). The tokens that stay keep their positions, where its authors renumber them.
@dataclass(frozen=True)
class DivPrune(ShareMethod):
    """A `share` of the image tokens enters the decoder, chosen to lie far from each other."""

    def steps(self, layers: int) -> list[Step]:
        return [KeepDiverse(0, self.share)]


@dataclass(frozen=True)
class KeepDiverse(ShareStep):
    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        kept, rows = ~tokens.is_image, tokens.is_image.nonzero()[:, 0]
        if count := round(self.share * len(rows)):
            states = tokens.states[rows]
            kept[rows[_farthest_first(1 - cosines(states, states).numpy(), count)]] = True
        return tokens.keep(kept)


def _farthest_first(distances: Any, count: int) -> list[int]:
    """The token whose nearest neighbour is farthest, and then each time the one farthest from all chosen."""
    import numpy as np

    np.fill_diagonal(distances, np.inf)
    chosen = [int(distances.min(1).argmax())]
    np.fill_diagonal(distances, -np.inf)  # No token is chosen twice, even among identical ones.
    to_chosen = distances[chosen[0]]
    while len(chosen) < count:
        chosen.append(int(to_chosen.argmax()))
        to_chosen = np.minimum(to_chosen, distances[chosen[-1]])
    return chosen


# DART (arXiv 2502.11494).
#
# Its authors keep the image pivots on top of the budget, and visit pivots in no set order. Here they count towards
# the share, and go first, by falling norm, so that any share and any length of text will do.
@dataclass(frozen=True)
class Dart(ShareMethod):
    """After `layer`, a `share` of the image tokens stay: a few pivots, and those that duplicate a pivot least."""

    layer: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self, "layer", self.layer, 1)

    def steps(self, layers: int) -> list[Step]:
        return [KeepUnlikePivots(self.layer, self.share)]


# At most so many among the image tokens, and as many in the text that follows them.
PIVOTS = 4


@dataclass(frozen=True)
class KeepUnlikePivots(ShareStep):
    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        import torch

        kept, images = ~tokens.is_image, tokens.is_image.nonzero()[:, 0]
        if not (budget := round(self.share * len(images))):
            return tokens.keep(kept)
        norms = seen.keys().float().abs().sum((1, 2)).cpu()
        image_pivots, text_pivots = (
            rows[norms[rows].argsort(descending=True, stable=True)[:most]]
            for rows, most in ((images, min(PIVOTS, budget)), (torch.arange(int(images[-1]) + 1, len(tokens)), PIVOTS))
        )
        kept[image_pivots] = True
        pivots, states = torch.cat([image_pivots, text_pivots]), seen.final_norm(tokens.states)
        each, spare = divmod(budget - len(image_pivots), len(pivots))
        for turn, likeness in enumerate(cosines(states[pivots], states[images])):
            unclaimed_first = likeness.masked_fill(kept[images], torch.inf).argsort(stable=True)
            kept[images[unclaimed_first[: each + (turn < spare)]]] = True
        return tokens.keep(kept)
