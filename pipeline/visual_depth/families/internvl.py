"""InternVL's transformers-native checkpoints, whose names end in -hf."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family, Pictures, Shrunk, feature_layer

if TYPE_CHECKING:
    from PIL.Image import Image


class InternVL(Family):
    model_types = ("internvl",)
    why_fixed_resolution = why_no_tower_attention = None

    def shrinker(self, pictures: Pictures, processor: Any, scale: float) -> partial[Shrunk]:
        size, least, most = (pictures.option(name, processor) for name in ("size", "min_patches", "max_patches"))
        return partial(fewer_tiles, scale=scale, tile=(size["height"], size["width"]), least=least, most=most)

    def tower_attention(self, model: Any) -> Any:
        return feature_layer(model, model.model.vision_tower.encoder.layer).attention


def fewer_tiles(images: Sequence[Image], scale: float, tile: tuple[int, int], least: int, most: int) -> Shrunk:
    """By a lower limit on tiles. One tile is the least."""
    from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

    canvases = (get_optimal_tiled_canvas(image.size[::-1], tile, least, most) for image in images)
    fewer = max(1, round(scale**2 * max(columns * rows for columns, rows in canvases)))
    return images, {"min_patches": min(least, fewer), "max_patches": fewer}
