"""The boundary between the engine and a family of models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from visual_depth.families.cells import square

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
    # The `model_type` of each decoder that it may have. Others could differ in ways that the engine does not know.
    decoders: tuple[str, ...] = ("llama", "mistral", "qwen2", "qwen3")
    decoder_attribute = "language_model"
    # The processor's outputs that `get_image_features` takes.
    vision_inputs: tuple[str, ...] = ("pixel_values",)
    # Whether an image token also sees the later tokens of its own image.
    images_attend_both_ways = False

    def decoder(self, model: Any) -> Any:
        return getattr(model.model, self.decoder_attribute)

    def see(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        return Features(one_matrix(model.model.get_image_features(**pixels, return_dict=True).pooler_output))

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """For each image or tile, in the prompt's order, where its tokens lie. By default all are equal squares."""
        tokens = int((inputs["input_ids"] == model.config.image_token_id).sum())
        tiles = inputs["pixel_values"].shape[:-3].numel()
        return [square(tokens // tiles)] * tiles

    def positions(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """Each prompt token's position: [tokens, axes]."""
        token_ids = inputs["input_ids"][0]
        return token_ids.new_tensor(range(len(token_ids)))[:, None]

    def rotary(self, decoder: Any, layer: int, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For `positions` of [rows, tokens, axes]. It may depend on `layer` only through the layer's type."""
        return decoder.rotary_emb(hidden, positions[..., 0])


def one_matrix(features: Sequence[Tensor]) -> Tensor:
    """The features of each image or tile, in the prompt's order, as [image tokens, width]."""
    import torch

    return torch.cat([part.flatten(end_dim=-2) for part in features])
