"""Qwen2-VL and Qwen2.5-VL: images of any size, and positions in time, height and width."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family

if TYPE_CHECKING:
    from torch import Tensor


class QwenVL(Family):
    model_types = ("qwen2_vl", "qwen2_5_vl")
    vision_inputs = ("pixel_values", "image_grid_thw")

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
