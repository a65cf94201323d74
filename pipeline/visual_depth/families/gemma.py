"""Gemma 3: sliding and global layers, each kind with its own rotary embedding, and images that attend both ways."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from visual_depth.families.family import Family

if TYPE_CHECKING:
    from torch import Tensor


class Gemma3(Family):
    model_types = ("gemma3",)
    decoders = ("gemma3_text",)
    images_attend_both_ways = True
    why_no_tower_attention = None

    def tower_attention(self, model: Any) -> Any:
        return model.model.vision_tower.encoder.layers[-1].self_attn

    def rotary(self, decoder: Any, layer: int, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return decoder.rotary_emb(hidden, positions[..., 0], decoder.config.layer_types[layer])
