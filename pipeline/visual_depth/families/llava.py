"""LLaVA-1.5, LLaVA-NeXT and LLaVA-OneVision."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import (
    Family,
    Pictures,
    Shrunk,
    feature_layer,
    feature_states,
    grid,
    images_by_prompt,
    one_matrix,
    square,
)
from visual_depth.families.towers import Tower

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


class Llava(Family):
    model_types: tuple[str, ...] = ("llava",)
    why_no_tower_attention = why_no_tower_steps = None

    def tower_attention(self, model: Any) -> Any:
        return feature_layer(model, model.model.vision_tower.encoder.layers).self_attn

    def tower(self, model: Any) -> Tower:
        module = model.model.vision_tower
        layers = module.encoder.layers if hasattr(module, "encoder") else module.transformer.layers
        return Tower(module, layers, 1, feature_states(model, layers))


class LlavaNext(Llava):
    """LLaVA-NeXT, in which an image is a thumbnail, and then its tiles as one grid with a separator after each row."""

    model_types: tuple[str, ...] = ("llava_next",)
    vision_inputs: tuple[str, ...] = ("pixel_values", "image_sizes")
    why_fixed_resolution = None
    tiles_several = True

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        import torch

        config, pieces = model.config, []
        per_tile = (config.vision_config.image_size // config.vision_config.patch_size) ** 2
        for size, tiles in zip(inputs["image_sizes"], self._tile_counts(config, inputs["image_sizes"]), strict=True):
            # The model lays out zeros for patches and ones for separators, so its trimming need not be repeated here.
            (marks,), _ = model.model.pack_image_features(
                [torch.zeros(tiles, per_tile, 1)], [size], image_newline=torch.ones(1), **self._packing(config)
            )
            rows = int(marks.sum())
            pieces += [square(per_tile), grid(rows, (len(marks) - per_tile) // rows - 1 if rows else 0, separated=True)]
        return pieces

    def shrinker(self, pictures: Pictures, processor: Any, scale: float) -> partial[Shrunk]:
        grids = [list(each) for each in processor.image_processor.image_grid_pinpoints]
        return partial(smaller, scale=scale, grids=grids, tiles_several=self.tiles_several)

    def per_token(self, model: Any, pixels: Mapping[str, Tensor], tiles: Sequence[Tensor], tokens: int) -> Tensor:
        import torch

        config, sizes = model.config, pixels["image_sizes"]
        patches = torch.stack(list(tiles))[:, self.has_class_token(model) :].split(self._tile_counts(config, sizes))
        separator = torch.zeros_like(tiles[0][0])
        return one_matrix(
            model.model.pack_image_features(patches, sizes, image_newline=separator, **self._packing(config))[0]
        )

    def by_prompt(self, model: Any, pixels: Mapping[str, Tensor], tokens: Sequence[int]) -> list[dict[str, Tensor]]:
        counts, prompts = self._images_by_prompt(model, pixels, tokens), []
        for tiles, sizes in zip(pixels["pixel_values"].split(counts), pixels["image_sizes"].split(counts), strict=True):
            own = {"pixel_values": tiles[:, : max(self._tile_counts(model.config, sizes), default=0)]}
            prompts.append(own | {"image_sizes": sizes, "batch_num_images": sizes.new_tensor([len(sizes)])})
        return prompts

    def _images_by_prompt(self, model: Any, pixels: Mapping[str, Tensor], tokens: Sequence[int]) -> list[int]:
        of_images = [sum(map(len, self.cells(model, {"image_sizes": size}))) for size in pixels["image_sizes"].split(1)]
        return images_by_prompt(of_images, tokens)

    def _tile_counts(self, config: Any, sizes: Tensor) -> list[int]:
        """Returns the number of each image's tiles, with its thumbnail."""
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        grids, side = config.image_grid_pinpoints, config.vision_config.image_size
        return [image_size_to_num_patches(size, grids, side) for size in sizes]

    def _packing(self, config: Any) -> dict[str, Any]:
        return {"vision_feature_select_strategy": config.vision_feature_select_strategy}


def smaller(images: Sequence[Image], scale: float, grids: list[list[int]], tiles_several: bool) -> Shrunk:
    """Shrinks the images, so that they take smaller grids of tiles.

    The grids on offer are fixed in the model's config.
    """
    from transformers.image_processing_utils import select_best_resolution

    if len(images) > 1 and not tiles_several:  # Each is one tile already, and would only be blurred.
        return images, {}
    resized = []
    for image in images:
        height, width = select_best_resolution(image.size[::-1], grids)
        factor = scale * min(1, height / image.height, width / image.width)
        resized.append(image.resize((max(1, int(factor * image.width)), max(1, int(factor * image.height)))))
    return resized, {}


class LlavaOnevision(LlavaNext):
    """LLaVA-OneVision, which tiles a lone image as LLaVA-NeXT does.

    Each of several images is one tile and one separator.
    """

    model_types = ("llava_onevision",)
    vision_inputs = ("pixel_values", "image_sizes", "batch_num_images")
    tiles_several = False

    def cells(self, model: Any, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        if (images := len(inputs["image_sizes"])) == 1:
            return super().cells(model, inputs)
        tokens = int((inputs["input_ids"] == model.config.image_token_id).sum())
        return [square(tokens // images - 1, after=1)] * images

    def _images_by_prompt(self, model: Any, pixels: Mapping[str, Tensor], tokens: Sequence[int]) -> list[int]:
        counts = iter(count for count in pixels["batch_num_images"].tolist() if count)
        return [each and next(counts) for each in tokens]

    def _tile_counts(self, config: Any, sizes: Tensor) -> list[int]:
        return super()._tile_counts(config, sizes) if len(sizes) == 1 else [1] * len(sizes)

    def _packing(self, config: Any) -> dict[str, Any]:
        return {"vision_aspect_ratio": config.vision_aspect_ratio}
