"""LLaVA-OneVision. A lone image is tiled as in LLaVA-NeXT; each of several is one tile and one separator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from visual_depth.families.cells import square
from visual_depth.families.llava import LlavaNext

if TYPE_CHECKING:
    from torch import Tensor


class LlavaOnevision(LlavaNext):
    model_types = ("llava_onevision",)
    vision_inputs = ("pixel_values", "image_sizes", "batch_num_images")
    tiles_several = False

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        if (images := len(inputs["image_sizes"])) == 1:
            return super().cells(model, inputs)
        tokens = int((inputs["input_ids"] == model.config.image_token_id).sum())
        return [square(tokens // images - 1, after=1)] * images

    def _tile_counts(self, config: Any, sizes: Tensor) -> list[int]:
        return super()._tile_counts(config, sizes) if len(sizes) == 1 else [1] * len(sizes)

    def _packing(self, config: Any) -> dict[str, Any]:
        return {"vision_aspect_ratio": config.vision_aspect_ratio}
