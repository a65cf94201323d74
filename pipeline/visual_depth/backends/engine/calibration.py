"""Ranking the layers by how much image tokens need them, as ShortV does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from visual_depth.backends.engine.generate import replies_to
from visual_depth.methods.shortv import ShortV, ranked_layers
from visual_depth.requests import Greedy, Request, Turn

if TYPE_CHECKING:
    from visual_depth.backends.engine.vlm import VLM


def layer_order(vlm: VLM, training_turns: Sequence[Turn]) -> tuple[int, ...]:
    """Layers from 1, by how little the first token's distribution moves when image tokens are frozen in that one.

    An order that was found on the evaluation samples would flatter the method.
    """
    layers = range(1, vlm.layers + 1)
    asked = [(layer, turn) for turn in training_turns if turn.images for layer in layers]
    replies = replies_to(vlm, [Request(turn, ShortV(1, (layer,)), Greedy(1), turn) for layer, turn in asked])
    return ranked_layers((layer, reply.first_token_kl or 0.0) for (layer, _), reply in zip(asked, replies, strict=True))
