"""Sliding windows, as a decoder's config states them."""

from typing import Any


def window_of(config: Any, layer: int) -> int | None:
    """How many tokens a query of `layer`, counted from 0, can see, with itself. None if it sees them all."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None
