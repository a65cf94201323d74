"""InternVL's transformers-native checkpoints, whose names end in -hf."""

from typing import Any

from visual_depth.families.family import Family, Pictures, feature_layer


class InternVL(Family):
    model_types = ("internvl",)
    why_fixed_resolution = why_no_tower_attention = None

    def shrunk(self, pictures: Pictures, processor: Any, scale: float) -> Pictures:
        """By a lower limit on tiles. One tile is the least."""
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        size, least, most = (pictures.option(name, processor) for name in ("size", "min_patches", "max_patches"))
        tile = size["height"], size["width"]
        canvases = (get_optimal_tiled_canvas(image.size[::-1], tile, least, most) for image in pictures.images)
        fewer = max(1, round(scale**2 * max(columns * rows for columns, rows in canvases)))
        return pictures.with_options(min_patches=min(least, fewer), max_patches=fewer)

    def tower_attention(self, model: Any) -> Any:
        return feature_layer(model, model.model.vision_tower.encoder.layer).attention
