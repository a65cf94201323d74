"""Methods that keep the image tokens which duplicate each other least."""

from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any

from visual_depth.methods.method import ShareMethod, ShareStep, Step, check_count
from visual_depth.methods.steps import cosines
from visual_depth.methods.tokens import Seen, Tokens

# Cosines that differ by less than this are equal, up to rounding.
ROUNDING = 5e-7


def _first_largest(values: Any) -> int:
    """Returns the first index of the largest value, so that no CPU's rounding chooses among identical tokens."""
    return int((values >= values.max() - ROUNDING).argmax())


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
    """Chooses the token whose nearest neighbour is farthest, and then each time the one farthest from all chosen."""
    import numpy as np

    np.fill_diagonal(distances, np.inf)
    chosen = [_first_largest(distances.min(1))]
    np.fill_diagonal(distances, -np.inf)  # No token is chosen twice, even among identical ones.
    to_chosen = distances[chosen[0]]
    while len(chosen) < count:
        chosen.append(_first_largest(to_chosen))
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


# CDPruner (arXiv 2506.10967).
#
# Its authors take relevance from CLIP's text tower, which no checkpoint here includes. As they do for models without
# one, we compare each token with the mean embedding of the prompt's text.
@dataclass(frozen=True)
class CDPruner(ShareMethod):
    """A `share` of the image tokens enters the decoder, chosen to be unlike each other and like the text."""

    def steps(self, layers: int) -> list[Step]:
        return [KeepLargestVolume(0, self.share)]


# A token that adds less than this lies in the span of those chosen, up to rounding.
LEAST_GAIN = 1e-6


@dataclass(frozen=True)
class KeepLargestVolume(ShareStep):
    """A step that keeps the greedy mode of a determinantal point process, by an incremental Cholesky factor."""

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        kept, rows = ~tokens.is_image, tokens.is_image.nonzero()[:, 0]
        if (count := round(self.share * len(rows))) in (0, len(rows)):
            return tokens if count else tokens.keep(kept)
        states = tokens.states[rows]
        relevance = cosines(states, tokens.states[kept].float().mean(0, keepdim=True))
        relevance = (relevance - relevance.min() + LEAST_GAIN) / (relevance.max() - relevance.min() + LEAST_GAIN)
        kernel = relevance * cosines(states, states) * relevance.T
        gains, factor = kernel.diagonal().clone(), kernel.new_zeros(count, len(rows))
        for step in range(count):
            best = _first_largest(gains.numpy())
            if gains[best] < LEAST_GAIN:  # The rest are taken by their relevance.
                unchosen = relevance[:, 0].masked_fill(kept[rows], -1).argsort(descending=True, stable=True)
                kept[rows[unchosen[: count - step]]] = True
                break
            factor[step] = (kernel[best] - factor[None, :step, best] @ factor[:step]) / gains[best].sqrt()
            gains -= factor[step].square()
            kept[rows[best]], gains[best] = True, -1
        return tokens.keep(kept)


# SCOPE (arXiv 2510.24214). As in VisionZip, we choose after the projector, and the tokens keep their positions.
@dataclass(frozen=True)
class SCOPE(ShareMethod):
    """A `share` of each tile enters the decoder: the tokens that are salient and cover the most of what is left out."""

    def steps(self, layers: int) -> list[Step]:
        return [KeepCovering(0, self.share)]


@dataclass(frozen=True)
class KeepCovering(ShareStep):
    reads_tower = True

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        import torch

        salience, features = seen.tower_attention().cpu(), seen.tower_features()
        kept = torch.ones(len(tokens), dtype=torch.bool)
        for rows in tokens.rows_by_tile().values():
            likeness, kept[rows] = cosines(features[rows], features[rows]).numpy(), False
            kept[rows[_covering(likeness, salience[rows].numpy(), round(self.share * len(rows)))]] = True
        return tokens.keep(kept)


def _covering(likeness: Any, salience: Any, count: int) -> list[int]:
    """Chooses tokens by lazy greedy coverage.

    A gain only falls as others are chosen, so just the top one is updated.
    """
    import numpy as np

    covered, chosen = np.zeros_like(salience), list[int]()
    waiting = [(-np.inf, row) for row in range(len(salience))]
    while len(chosen) < count:
        _, row = heappop(waiting)
        entry = -float(salience[row] * np.maximum(likeness[row] - covered, 0).sum()), row
        if waiting and entry > waiting[0]:
            heappush(waiting, entry)
        else:
            chosen.append(row)
            covered = np.maximum(covered, likeness[row])
    return chosen
