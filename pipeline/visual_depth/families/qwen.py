"""Qwen2-VL to Qwen3.5: images of any size, and positions in time, height and width."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family, Features, Pictures, Shrunk, grid, images_by_prompt, one_matrix
from visual_depth.families.towers import PackedTower, Tower

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class QwenVL(Family):
    model_types: tuple[str, ...] = ("qwen2_vl", "qwen2_5_vl")
    decoders: tuple[str, ...] = ("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text")
    vision_inputs = ("pixel_values", "image_grid_thw")
    why_fixed_resolution = why_no_tower_attention = why_no_tower_steps = None

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        merged = inputs["image_grid_thw"][:, 1:] // model.config.vision_config.spatial_merge_size
        return [grid(rows, columns) for rows, columns in merged.tolist()]

    def shrinker(self, pictures: Pictures, processor: Any, scale: float) -> partial[Shrunk]:
        limits = pictures.option("size", processor)
        token = pictures.option("patch_size", processor) * pictures.option("merge_size", processor)
        return partial(smaller, scale=scale, token=token, least=limits["shortest_edge"], most=limits["longest_edge"])

    def tower_attention(self, model: Any) -> Any:
        return model.model.visual.blocks[-1].attn

    def tower(self, model: Any) -> Tower:
        module = model.model.visual
        tapped = [layer + 1 for layer in getattr(module, "deepstack_visual_indexes", ())]
        return PackedTower(module, module.blocks, module.spatial_merge_size, tapped)

    def by_prompt(self, model: Any, pixels: Mapping[str, Tensor], tokens: Sequence[int]) -> list[dict[str, Tensor]]:
        grids, patches = pixels["image_grid_thw"], model.config.vision_config.spatial_merge_size**2
        values = pixels["pixel_values"].split([each * patches for each in tokens])
        own_grids = grids.split(images_by_prompt((grids.prod(1) // patches).tolist(), tokens))
        return [dict(zip(self.vision_inputs, own, strict=True)) for own in zip(values, own_grids, strict=True)]

    def per_token(self, model: Any, pixels: Mapping[str, Tensor], tiles: Sequence[Tensor], tokens: int) -> Tensor:
        """Averages each token's patches, which follow each other.

        Qwen2.5-VL's tower holds the tokens window by window.
        """
        from transformers.vision_utils import get_vision_window_index

        means, tower = one_matrix(tiles).unflatten(0, (tokens, -1)).mean(1), model.model.visual
        if model.config.model_type != "qwen2_5_vl":
            return means
        layout = {name: getattr(tower, name) for name in ("spatial_merge_size", "window_size", "patch_size")}
        return means[get_vision_window_index(pixels["image_grid_thw"], **layout)[0].argsort().to(means.device)]

    def positions(self, model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        token_ids = inputs["input_ids"]
        positions, _ = model.model.get_rope_index(
            token_ids,
            mm_token_type_ids=(token_ids == model.config.image_token_id).int(),
            image_grid_thw=inputs.get("image_grid_thw"),
        )
        return positions[:, 0].T

    def rotary(self, decoder: Any, layer: int, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return decoder.rotary_emb(hidden, positions.permute(2, 0, 1))


def smaller(images: Sequence[Image], scale: float, token: int, least: int, most: int) -> Shrunk:
    """Shrinks the images, and lowers the least size so that the processor does not enlarge them again."""
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    resized = []
    for image in images:
        sides = smart_resize(image.height, image.width, token, least, most)
        height, width = (token * max(1, int(scale * side / token + 0.5)) for side in sides)
        resized.append(image.resize((width, height)))
    return resized, {"size": {"shortest_edge": token**2, "longest_edge": most}}


class Qwen3VL(QwenVL):
    """Qwen3-VL, dense or with experts.

    Its tower gives further features, which join after the first layers (DeepStack).
    """

    model_types = ("qwen3_vl", "qwen3_vl_moe")
    decoders = ("qwen3_vl_text", "qwen3_vl_moe_text")

    def image_features(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        seen = model.model.get_image_features(**pixels, return_dict=True)
        return Features(one_matrix(seen.pooler_output), [one_matrix(level) for level in seen.deepstack_features])


class Qwen35(QwenVL):
    """Qwen3.5, which has Qwen3-VL's tower without DeepStack, before a decoder that is mostly linear attention."""

    model_types = ("qwen3_5", "qwen3_5_moe")
    decoders = ("qwen3_5_text", "qwen3_5_moe_text")
    why_no_decoder_steps = "most of Qwen3.5's layers are recurrent, so no method can act inside its decoder"
