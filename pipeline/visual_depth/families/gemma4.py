"""Gemma 4, which fits each image to a budget of tokens, and averages its patches three by three."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family, Features, Pictures, grid, images_by_prompt, one_matrix
from visual_depth.families.towers import SandwichTower, Tower

if TYPE_CHECKING:
    from torch import Tensor

# Its processor takes no others.
BUDGETS = (70, 140, 280, 560, 1120)


class Gemma4(Family):
    model_types = ("gemma4",)
    decoders = ("gemma4_text",)
    vision_inputs = ("pixel_values", "image_position_ids")
    pads_patches = True
    why_fixed_resolution = why_no_tower_attention = why_no_tower_steps = None
    why_no_decoder_steps = "Gemma 4's layers have inputs of their own and share keys, so no method can act among them"

    def image_features(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        """Runs the tower image by image and without the padding, which changes no feature."""
        images = []
        for image, places in enumerate(pixels["image_position_ids"]):
            patches = int((places[:, 0] >= 0).sum())
            images.append(
                super().image_features(model, {name: part[[image], :patches] for name, part in pixels.items()}).main
            )
        return Features(one_matrix(images))

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return [grid(rows, columns) for rows, columns in _grids(model, inputs)]

    def shrunk(self, pictures: Pictures, processor: Any, scale: float) -> Pictures:
        """Lowers the resolution by the nearest budget of tokens. A smaller file would be enlarged again."""
        wanted = scale**2 * pictures.option("max_soft_tokens", processor)
        return pictures.with_options(max_soft_tokens=min(BUDGETS, key=lambda budget: abs(budget - wanted)))

    def tower_attention(self, model: Any) -> Any:
        return model.model.vision_tower.encoder.layers[-1].self_attn

    def tower(self, model: Any) -> Tower:
        module = model.model.vision_tower
        return SandwichTower(module, module.encoder.layers, module.config.pooling_kernel_size)

    def by_prompt(self, model: Any, pixels: Mapping[str, Tensor], tokens: Sequence[int]) -> list[dict[str, Tensor]]:
        counts = images_by_prompt([rows * columns for rows, columns in _grids(model, pixels)], tokens)
        parts = zip(*(pixels[name].split(counts) for name in self.vision_inputs), strict=True)
        return [dict(zip(self.vision_inputs, own, strict=True)) for own in parts]

    def per_token(self, model: Any, pixels: Mapping[str, Tensor], tiles: Sequence[Tensor], tokens: int) -> Tensor:
        side, images = model.config.vision_config.pooling_kernel_size, zip(tiles, _grids(model, pixels), strict=True)
        return one_matrix(
            [own.unflatten(0, (rows, side, columns, side)).mean((1, 3)) for own, (rows, columns) in images]
        )


def _grids(model: Any, inputs: Mapping[str, Tensor]) -> list[list[int]]:
    """Returns the numbers of rows and columns of each image's tokens."""
    patches = inputs["image_position_ids"].amax(1).flip(1) + 1
    return (patches // model.config.vision_config.pooling_kernel_size).tolist()
