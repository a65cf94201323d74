"""The boundary between the engine and a family of models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class Family:
    """The defaults fit a model that puts image features in place of placeholder tokens, and counts positions."""

    model_types: tuple[str, ...] = ()
    decoder_attribute = "language_model"
    # The processor's outputs that `get_image_features` takes.
    vision_inputs: tuple[str, ...] = ("pixel_values",)

    def decoder(self, model: Any) -> Any:
        return getattr(model.model, self.decoder_attribute)

    def image_features(self, model: Any, pixels: Mapping[str, Tensor]) -> list[Tensor]:
        """[tokens, width] for each image or tile, in the prompt's order."""
        return list(model.model.get_image_features(**pixels, return_dict=True).pooler_output)

    def positions(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """Each prompt token's position: [tokens, axes]."""
        token_ids = inputs["input_ids"][0]
        return token_ids.new_tensor(range(len(token_ids)))[:, None]

    def position_ids(self, positions: Tensor) -> Tensor:
        """[rows, tokens, axes] in the form that the decoder's rotary embedding takes."""
        return positions[..., 0]
