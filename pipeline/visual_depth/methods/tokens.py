"""One prompt between two layers: its tokens, and what a step may ask the engine about them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from visual_depth.families.flops import DecoderShape

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Tokens:
    """A prompt between two layers. Each field has a row for each token that is still present.

    `states` holds the hidden states, on the model's device. `order` is each token's index in the whole prompt, and
    `positions` is its rotary position. `image` says which image or tile it belongs to, and `cell` gives its row and
    column there, from 0 to 1.
    """

    states: Tensor
    """The hidden states, as [tokens, width]."""
    order: Tensor
    """Each token's index in the whole prompt, increasing. Masks and windows go by it."""
    positions: Tensor
    """The positions for the rotary embedding, as [tokens, axes]."""
    image: Tensor
    """Which image or tile a token belongs to, or -1 for text."""
    cell: Tensor
    """Each token's row and column on its tile, from 0 to 1, as [tokens, 2]. Text and separators have NaN."""
    late: Tensor
    """Features to add after each of the next layers, as [tokens, layers, width] on the device of `states`.

    Most models have none.
    """
    frozen: Tensor
    """Whether each token is frozen: it is attended to, but passes through the layers unchanged."""

    def __len__(self) -> int:
        return self.order.shape[0]

    @property
    def is_image(self) -> Tensor:
        """Whether each token is an image token."""
        return self.image >= 0

    def rows_by_tile(self) -> dict[int, Tensor]:
        """Returns the rows of each image or tile, without its separators."""
        placed = self.image.where(self.cell[:, 0].isfinite(), -1)
        return {tile: (placed == tile).nonzero()[:, 0] for tile in placed.unique().tolist() if tile >= 0}

    def replace(self, **fields: Any) -> Tokens:
        """Returns the tokens with other values in some fields, as in `replace(states=...)`."""
        return replace(self, **fields)

    def keep(self, mask: Tensor) -> Tokens:
        """Returns only the tokens where the boolean `mask` is true."""
        import torch

        if mask.dtype != torch.bool or mask.shape != self.order.shape:
            raise ValueError(
                f"keep takes a boolean for each of {len(self)} tokens, not {mask.dtype} {list(mask.shape)}"
            )
        rows = mask.cpu().nonzero()[:, 0]
        return self if len(rows) == len(self) else self.map(lambda field: field[rows])

    def merge(self, into: Tensor, weights: Tensor | None = None) -> Tokens:
        """Returns the tokens after row `i` has joined row `into[i]`, which must join itself.

        The group takes that row's order, position and cell. Its state is its members' mean, or with `weights` their
        weighted sum.
        """
        import torch

        if into.dtype != torch.long or into.shape != self.order.shape or into.min() < 0 or into.max() >= len(self):
            raise ValueError(f"merge takes a row from 0 to {len(self) - 1} for each of {len(self)} tokens")
        into = into.cpu()
        if not torch.equal(into[into], into):
            raise ValueError("merge was told to join a row that itself joins another")
        targets, group, sizes = into.unique(return_inverse=True, return_counts=True)
        if weights is None and len(targets) == len(self):
            return self
        each = (1 / sizes[group] if weights is None else weights).float()

        def summed(field: Tensor) -> Tensor:
            weighted = field.float() * each.to(field.device).view(-1, *[1] * (field.dim() - 1))
            sums = weighted.new_zeros(len(targets), *field.shape[1:])
            return sums.index_add(0, group.to(field.device), weighted).to(field.dtype)

        return self.map(lambda field: field[targets]).replace(states=summed(self.states), late=summed(self.late))

    def map(self, change: Callable[[Tensor], Tensor]) -> Tokens:
        return Tokens(**{name: change(field) for name, field in vars(self).items()})

    @staticmethod
    def joined(parts: Sequence[Tokens]) -> Tokens:
        import torch

        first = vars(parts[0])
        return Tokens(**{name: torch.cat([vars(part)[name].to(first[name]) for part in parts]) for name in first})


class Seen(Protocol):
    """What a score or a step may look at besides the tokens.

    Each answer has a row for each token that is present. It comes from the method's own pass, and not from base's.
    """

    @property
    def after(self) -> int:
        """The number of the decoder's layers that have run."""

    @property
    def shape(self) -> DecoderShape:
        """The decoder's sizes, from which its FLOPs follow."""

    @property
    def image_tokens(self) -> int:
        """The number of image tokens that the prompt started with."""

    @property
    def pixels(self) -> str:
        """A hash of the prompt's pixels. Seed a random choice with it, so that each image gets a draw of its own."""

    def attention(self, of: Tensor | None = None) -> Tensor:
        """Returns the attention from the prompt's last token to each token in the layer just run, averaged over heads.

        With `of`, which holds the `order` of some text tokens, it is the mean over those.
        """

    def next_attention(self) -> Tensor:
        """Returns the last token's attention in the layer to come. It costs that layer's keys and values once more."""

    def keys(self) -> Tensor:
        """Returns the keys of the layer just run, after rotation: [tokens, key heads, head width]."""

    def final_norm(self, states: Tensor) -> Tensor:
        """Passes `states` through the norm that follows the decoder's last layer."""

    def grid(self, tile: int) -> tuple[int, int]:
        """Returns the numbers of rows and columns that an image or tile started with."""

    def tower_attention(self) -> Tensor:
        """Returns the attention that each image token's patches got in the tower. The step must set `reads_tower`."""

    def tower_keys(self) -> Tensor:
        """Returns the keys of each image token's patches in the tower, averaged over heads: [tokens, head width]."""

    def tower_features(self) -> Tensor:
        """Returns the mean state of each image token's patches after the layer that `tower_attention` reads.

        The shape is [tokens, the tower's width].
        """

    def unseen(self) -> Tensor:
        """Returns whether all of each token's patches were dropped in the tower."""

    def embeddings(self) -> Tokens:
        """Returns all the tokens that reached the decoder, as they were before any step."""

    def state(self, after: int) -> Tensor:
        """Returns the state after an earlier layer, which the step must list in `reads`."""

    def donor_state(self, after: int) -> Tensor:
        """Returns base's state for the same prompt with the donor's images. The step must list it in `reads`."""
