"""Methods that keep the image tokens which get the most attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from visual_depth.families.family import Family
from visual_depth.methods.method import ShareMethod, ShareStep, Step, check_count
from visual_depth.methods.steps import KeepTop, cosines, highest
from visual_depth.methods.tokens import Seen, Tokens

if TYPE_CHECKING:
    from torch import Tensor


# FastV (arXiv 2403.06764). The tokens are chosen once, in prefill, as its authors do when they use a cache.
@dataclass(frozen=True)
class FastV(ShareMethod):
    """After `layer`, the `share` of image tokens that the last prompt token attended to most stay."""

    layer: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self, "layer", self.layer, 1)

    def steps(self, layers: int) -> list[Step]:
        return [KeepTop(self.layer, self.share, last_token_attention)]


def last_token_attention(tokens: Tokens, seen: Seen) -> Tensor:
    return seen.attention()


# PyramidDrop (arXiv 2410.17247).
#
# The tokens that stay keep their positions, where its authors renumber them at each stage, and counts are rounded
# to the nearest, not down.
@dataclass(frozen=True)
class PyramidDrop(ShareMethod):
    """After each of the first three quarters of the layers, a `share` of the image tokens that are left go on."""

    def steps(self, layers: int) -> list[Step]:
        return [KeepTop(layers * quarter // 4, self.share, next_layer_attention) for quarter in (1, 2, 3)]


def next_layer_attention(tokens: Tokens, seen: Seen) -> Tensor:
    return seen.next_attention()


# VisionZip (arXiv 2412.04467).
#
# Its authors choose and merge before the projector, keep the class token and renumber. We do it after the projector,
# which may need the whole grid, add no class token, and keep positions. In a tower with no class token, a patch is
# scored by the mean attention that it gets from all patches.
@dataclass(frozen=True)
class VisionZip(ShareMethod):
    """A `share` of each tile enters the decoder: what the tower attended to most, and the rest merged into a few."""

    def unsuited(self, family: Family) -> str | None:
        return family.why_no_tower_attention

    def steps(self, layers: int) -> list[Step]:
        return [Zip(0, self.share)]


# Of the tokens that stay. The authors keep 54 dominant tokens and 10 contextual ones.
CONTEXTUAL = 10 / 64


@dataclass(frozen=True)
class Zip(ShareStep):
    reads_tower = True

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        import torch

        attention, keys = seen.tower_attention().cpu(), seen.tower_keys()
        into, kept = torch.arange(len(tokens)), torch.ones(len(tokens), dtype=torch.bool)
        for rows in tokens.rows_by_tile().values():
            budget = round(self.share * len(rows))
            contextual = round(CONTEXTUAL * budget)
            rest = rows[attention[rows].argsort(descending=True, stable=True)[budget - contextual :]].sort().values
            if contextual:
                targets = rest[:: len(rest) // contextual][:contextual]
                into[rest] = targets[cosines(keys[rest], keys[targets]).argmax(1)]
                into[targets] = targets
            else:
                kept[rest] = False
        # A contextual token is its target plus the mean of the others that joined it.
        stays = into == torch.arange(len(tokens))
        weights = torch.where(stays, 1, 1 / (into.bincount()[into] - 1))
        return tokens.merge(into, weights).keep(kept[stays])


# SparseVLM (arXiv 2410.04417).
#
# Its authors tabulate three budgets for 576 tokens and 32 layers. We scale the counts and the depths, and interpolate
# between the budgets. A cluster takes its centre's place, where theirs follow the tokens that stay.
@dataclass(frozen=True)
class SparseVLM(ShareMethod):
    """In three stages, the image tokens that the telling words attend to most stay, and some others are recycled.

    The authors' budgets of 192, 128 and 64 tokens are the shares 1/3, 2/9 and 1/9.
    """

    def steps(self, layers: int) -> list[Step]:
        import numpy as np

        return [
            Sparsify(
                min(max(stage, round(layers * layer / 32)), layers),
                float(np.interp(576 * self.share, BUDGETS, kept)) / 576,
            )
            for stage, (layer, kept) in enumerate(KEPT_AFTER.items(), 1)
        ]


BUDGETS = (0, 64, 128, 192, 576)
KEPT_AFTER = {3: (0, 66, 303, 300, 576), 7: (0, 30, 110, 200, 576), 16: (0, 17, 36, 110, 576)}


@dataclass(frozen=True)
class Sparsify(Step):
    of_all: float
    """The share that stays of the image tokens which the prompt started with."""

    def __call__(self, tokens: Tokens, seen: Seen) -> Tokens:
        import torch

        count = round(self.of_all * seen.image_tokens)
        if count >= tokens.is_image.sum():
            return tokens
        scores = seen.attention(_raters(seen.embeddings())).cpu()
        kept, into = highest(tokens, scores, count), torch.arange(len(tokens))
        recycled = (highest(tokens, scores, count + 3 * int((~kept).sum()) // 10 + 1) & ~kept).nonzero()[:, 0]
        into[recycled] = recycled[_density_peaks(tokens.states[recycled], len(recycled) // 10 + 1)]
        kept[recycled] = True
        return tokens.merge(into).keep(kept[into == torch.arange(len(tokens))])


def _raters(prompt: Tokens) -> Tensor:
    """Returns the `order` of the text tokens after the images that resemble the images more than their average."""
    text = prompt.order > prompt.order[prompt.is_image][-1]
    likeness = (prompt.states[prompt.is_image].float() @ prompt.states[text].float().T).softmax(1).mean(0).cpu()
    return prompt.order[text][likeness > likeness.mean() if likeness.max() > likeness.mean() else ...]


def _density_peaks(states: Tensor, clusters: int) -> Tensor:
    """Clusters the states, and returns the centre that each joins. Centres are dense, and far from any denser state."""
    import torch

    distances = torch.cdist(states.detach().float(), states.detach().float()).cpu().double() / states.shape[1] ** 0.5
    # As a logarithm, since the density of a real model's states rounds to 0.
    density = -distances.fill_diagonal_(0).topk(clusters, largest=False).values.square().mean(1)
    rank = density.argsort(descending=True, stable=True).argsort()
    to_denser = distances.where(rank < rank[:, None], distances.max()).amin(1)
    centres = (density + to_denser.log()).argsort(descending=True, stable=True)[:clusters]
    return centres[distances[:, centres].argmin(1)].index_put_((centres,), centres)
