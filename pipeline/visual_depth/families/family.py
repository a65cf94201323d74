"""The boundary between the engine and a family of models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Features(NamedTuple):
    """What the vision tower gives for a prompt's image tokens, each [image tokens, width]."""

    main: Tensor
    late: Sequence[Tensor] = ()
    """Added to those tokens after the first decoder layer, the second, and so on."""


class Family:
    """The defaults fit a model that puts image features in place of placeholder tokens, and counts positions."""

    model_types: tuple[str, ...] = ()
    decoder_attribute = "language_model"
    # The processor's outputs that `get_image_features` takes.
    vision_inputs: tuple[str, ...] = ("pixel_values",)
    # Whether an image token also sees the later tokens of its own image.
    images_attend_both_ways = False

    def decoder(self, model: Any) -> Any:
        return getattr(model.model, self.decoder_attribute)

    def see(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        return Features(one_matrix(model.model.get_image_features(**pixels, return_dict=True).pooler_output))

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """For each image token, the number of its image or tile, and its row and column there from 0 to 1.

        By default each unbroken run of image tokens is an image, and places are unknown, which is NaN.
        """
        is_image = inputs["input_ids"][0] == model.config.image_token_id
        runs = (~is_image).cumsum(0)[is_image].unique(return_inverse=True)[1]
        return runs, runs.float().new_full((len(runs), 2), float("nan"))

    def positions(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """Each prompt token's position: [tokens, axes]."""
        token_ids = inputs["input_ids"][0]
        return token_ids.new_tensor(range(len(token_ids)))[:, None]

    def rotary(self, decoder: Any, layer: int, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For `positions` of [rows, tokens, axes]. It may depend on `layer` only through the layer's type."""
        return decoder.rotary_emb(hidden, positions[..., 0])

    def window(self, config: Any, layer: int) -> int | None:
        """How many tokens back a query sees in that layer of the decoder, its own included. None is all."""
        return None

    def logits(self, model: Any, normed: Tensor) -> Tensor:
        """From the last state, after the final norm."""
        return model.get_output_embeddings()(normed)


def one_matrix(features: Sequence[Tensor]) -> Tensor:
    """The features of each image or tile, in the prompt's order, as [image tokens, width]."""
    import torch

    return torch.cat([part.flatten(end_dim=-2) for part in features])
