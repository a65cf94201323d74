"""SmolVLM and Idefics3."""

from __future__ import annotations

from collections.abc import Mapping
from math import isqrt
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family, Features, Pictures, one_matrix

if TYPE_CHECKING:
    from torch import Tensor


class SmolVLM(Family):
    model_types = ("idefics3", "smolvlm")
    decoder_attribute = "text_model"
    vision_inputs = ("pixel_values", "pixel_attention_mask")
    why_fixed_resolution = why_no_tower_attention = None

    def see(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        if model.device.type != "cpu":
            return super().see(model, pixels)
        # One tile keeps a CPU busy; several at once only cost memory and page faults.
        tiles = []
        for tile in range(pixels["pixel_values"].shape[1]):
            tiles.append(super().see(model, {name: part[:, [tile]] for name, part in pixels.items()}).main)
        return Features(one_matrix(tiles))

    def shrunk(self, pictures: Pictures, processor: Any, scale: float) -> Pictures:
        """By fewer tiles, and below one tile by a smaller one. The tower spreads its positions over any size."""
        edge = tile = pictures.option("max_image_size", processor)["longest_edge"]
        if pictures.option("do_image_splitting", processor):
            edge = max(tile, pictures.option("size", processor)["longest_edge"])
            if not pictures.option("do_resize", processor):
                edge = max(tile, *(max(image.size) for image in pictures.images))
        if (tiles := int(scale * edge / tile + 0.5)) > 1:
            return pictures.with_options(do_resize=True, size={"longest_edge": tiles * tile})
        side = isqrt(pictures.attributes.get("image_seq_len", processor.image_seq_len))
        fewer = min(side, max(1, int(side * scale * edge / tile + 0.5)))
        smaller = pictures.with_options(do_image_splitting=False, max_image_size={"longest_edge": tile // side * fewer})
        return smaller._replace(attributes={**pictures.attributes, "image_seq_len": fewer**2})

    def tower_attention(self, model: Any) -> Any:
        return model.model.vision_model.encoder.layers[-1].self_attn
