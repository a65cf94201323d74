"""What a step may look at besides the tokens themselves. The engine answers these questions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from visual_depth.families.flops import DecoderShape

if TYPE_CHECKING:
    from torch import Tensor


class Seen(Protocol):
    """What a score or a step may look at besides the tokens.

    Each answer has a row for each token that is present. It comes from the method's own pass, and not from base's.
    """

    @property
    def after(self) -> int:
        """How many layers have run."""

    @property
    def shape(self) -> DecoderShape:
        """The decoder's sizes, from which its FLOPs follow."""

    @property
    def image_tokens(self) -> int:
        """How many image tokens the prompt started with."""

    def attention(self) -> Tensor:
        """The weight that the prompt's last token gave each token in the layer just run, averaged over heads."""

    def next_attention(self) -> Tensor:
        """The last token's attention in the layer to come. It costs that layer's keys and values once more."""

    def keys(self) -> Tensor:
        """The keys of the layer just run, after rotation: [tokens, key heads, head width]."""

    def final_norm(self, states: Tensor) -> Tensor:
        """Passes `states` through the norm that follows the decoder's last layer."""

    def grid(self, tile: int) -> tuple[int, int]:
        """The rows and columns that an image or tile started with."""

    def tower_attention(self) -> Tensor:
        """The attention that each image token's patches got in the vision tower. The step must set `reads_tower`."""

    def tower_keys(self) -> Tensor:
        """The keys of each image token's patches in the vision tower, averaged over heads: [tokens, head width]."""

    def state(self, after: int) -> Tensor:
        """An earlier state, which the step must list in `reads`."""

    def donor_state(self, after: int) -> Tensor:
        """Base's state for the same prompt with the donor's images. The step must list it in `reads`."""
