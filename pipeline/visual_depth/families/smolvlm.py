"""SmolVLM and Idefics3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family, Features, one_matrix

if TYPE_CHECKING:
    from torch import Tensor


class SmolVLM(Family):
    model_types = ("idefics3", "smolvlm")
    decoder_attribute = "text_model"
    vision_inputs = ("pixel_values", "pixel_attention_mask")

    def see(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        if model.device.type != "cpu":
            return super().see(model, pixels)
        # One tile keeps a CPU busy; several at once only cost memory and page faults.
        tiles = []
        for tile in range(pixels["pixel_values"].shape[1]):
            tiles.append(super().see(model, {name: part[:, [tile]] for name, part in pixels.items()}).main)
        return Features(one_matrix(tiles))
