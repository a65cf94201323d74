"""Gemma 3, InternVL and SmolVLM, which see an image as square tiles of equally many tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from math import isqrt
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family, Features, Pictures, Shrunk, feature_layer, feature_states, one_matrix
from visual_depth.families.towers import ScaledTower, Tower

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class Gemma3(Family):
    """Gemma 3, whose images attend both ways. Its sliding and global layers each have their own rotary embedding."""

    model_types = ("gemma3",)
    decoders = ("gemma3_text",)
    images_attend_both_ways = True
    why_no_tower_attention = why_no_tower_steps = None

    def tower_attention(self, model: Any) -> Any:
        return model.model.vision_tower.encoder.layers[-1].self_attn

    def tower(self, model: Any) -> Tower:
        module = model.model.vision_tower
        return Tower(module, module.encoder.layers, model.model.multi_modal_projector.kernel_size)

    def rotary(self, decoder: Any, layer: int, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return decoder.rotary_emb(hidden, positions[..., 0], decoder.config.layer_types[layer])


class InternVL(Family):
    """InternVL's transformers-native checkpoints, whose names end in -hf."""

    model_types = ("internvl",)
    why_fixed_resolution = why_no_tower_attention = why_no_tower_steps = None

    def shrinker(self, pictures: Pictures, processor: Any, scale: float) -> partial[Shrunk]:
        size, least, most = (pictures.option(name, processor) for name in ("size", "min_patches", "max_patches"))
        return partial(fewer_tiles, scale=scale, tile=(size["height"], size["width"]), least=least, most=most)

    def tower_attention(self, model: Any) -> Any:
        return feature_layer(model, model.model.vision_tower.encoder.layer).attention

    def tower(self, model: Any) -> Tower:
        module, block = model.model.vision_tower, round(1 / model.config.downsample_ratio)
        return ScaledTower(module, module.encoder.layer, block, feature_states(model, module.encoder.layer))


def fewer_tiles(images: Sequence[Image], scale: float, tile: tuple[int, int], least: int, most: int) -> Shrunk:
    """Lowers the resolution by a lower limit on tiles. One tile is the least."""
    from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

    canvases = (get_optimal_tiled_canvas(image.size[::-1], tile, least, most) for image in images)
    fewer = max(1, round(scale**2 * max(columns * rows for columns, rows in canvases)))
    return images, {"min_patches": min(least, fewer), "max_patches": fewer}


class SmolVLM(Family):
    """SmolVLM, and Idefics3, which it is built on."""

    model_types = ("idefics3", "smolvlm")
    decoder_attribute = "text_model"
    vision_inputs = ("pixel_values", "pixel_attention_mask")
    why_fixed_resolution = why_no_tower_attention = why_no_tower_steps = None

    def image_features(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        if model.device.type != "cpu":
            return super().image_features(model, pixels)
        # One tile keeps a CPU busy; several at once only cost memory and page faults.
        tiles = []
        for tile in range(pixels["pixel_values"].shape[1]):
            tiles.append(super().image_features(model, {name: part[:, [tile]] for name, part in pixels.items()}).main)
        return Features(one_matrix(tiles))

    def shrunk(self, pictures: Pictures, processor: Any, scale: float) -> Pictures:
        """Lowers the resolution by fewer tiles, and then by a smaller one.

        The tower's positions spread over any size.
        """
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

    def tower(self, model: Any) -> Tower:
        module = model.model.vision_model
        return Tower(module, module.encoder.layers, model.config.scale_factor)

    def by_prompt(self, model: Any, pixels: Mapping[str, Tensor], tokens: Sequence[int]) -> list[dict[str, Tensor]]:
        """Splits a batch's tiles by prompt, without the tiles of zeros that pad a prompt with fewer."""
        tiles = pixels["pixel_values"].flatten(2).any(2)
        rows = iter(tiles.any(1).nonzero()[:, 0].tolist())
        own = (next(rows) if each else None for each in tokens)
        return [{name: part[row, tiles[row]][None] for name, part in pixels.items() if row is not None} for row in own]
