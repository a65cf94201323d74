"""LLaVA-1.5, and LLaVA-NeXT with its tiles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from visual_depth.families.cells import grid, square
from visual_depth.families.family import Family

if TYPE_CHECKING:
    from torch import Tensor


class Llava(Family):
    model_types = ("llava",)


class LlavaNext(Family):
    """An image is a thumbnail, and then its tiles as one grid with a separator after each row."""

    model_types: tuple[str, ...] = ("llava_next",)
    vision_inputs: tuple[str, ...] = ("pixel_values", "image_sizes")

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        import torch
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        config, pieces = model.config, []
        per_tile = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
        for size in inputs["image_sizes"]:
            tiles = image_size_to_num_patches(size, config.image_grid_pinpoints, config.vision_config.image_size)
            # The model lays out zeros for patches and ones for separators, so its trimming need not be repeated here.
            (marks,), _ = model.model.pack_image_features(
                [torch.zeros(tiles, per_tile, 1)], [size], image_newline=torch.ones(1), **self._packing(config)
            )
            rows = int(marks.sum())
            pieces += [square(per_tile), grid(rows, (len(marks) - per_tile) // rows - 1 if rows else 0, separated=True)]
        return pieces

    def _packing(self, config: Any) -> dict[str, Any]:
        return {"vision_feature_select_strategy": config.vision_feature_select_strategy}
