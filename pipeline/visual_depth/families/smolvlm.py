"""SmolVLM and Idefics3."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family

if TYPE_CHECKING:
    from torch import Tensor


class SmolVLM(Family):
    model_types = ("idefics3", "smolvlm")
    decoder_attribute = "text_model"
    vision_inputs = ("pixel_values", "pixel_attention_mask")

    def image_features(self, model: Any, pixels: Mapping[str, Tensor]) -> list[Tensor]:
        if model.device.type != "cpu":
            return super().image_features(model, pixels)
        # One tile keeps a CPU busy; several at once only cost memory and page faults.
        features = []
        for tile in range(pixels["pixel_values"].shape[1]):
            features += super().image_features(model, {name: part[:, [tile]] for name, part in pixels.items()})
        return features
