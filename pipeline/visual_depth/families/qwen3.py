"""Qwen3-VL, dense or with experts. Its tower gives further features, which join after the first layers (DeepStack)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Features, one_matrix
from visual_depth.families.qwen import QwenVL

if TYPE_CHECKING:
    from torch import Tensor


class Qwen3VL(QwenVL):
    model_types = ("qwen3_vl", "qwen3_vl_moe")
    decoders = ("qwen3_vl_text", "qwen3_vl_moe_text")

    def see(self, model: Any, pixels: Mapping[str, Tensor]) -> Features:
        seen = model.model.get_image_features(**pixels, return_dict=True)
        return Features(one_matrix(seen.pooler_output), [one_matrix(level) for level in seen.deepstack_features])
