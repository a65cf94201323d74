"""One layer over prompts of unequal length: end to end for the linear parts, and padded only for attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from visual_depth.backends.engine.attention import KeysValues, attend_whole
from visual_depth.backends.engine.decoder import Decoder
from visual_depth.methods.tokens import Tokens


class Ragged:
    """Turns [tokens of all rows, ...] into [rows, longest, ...] and back. Padding repeats a row's last token."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.even = len(set(lengths)) == 1
        counts, columns = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
        self.real = columns < counts
        self._sources = counts.cumsum(0) - counts + columns.minimum(counts - 1)

    def pad(self, flat: Tensor) -> Tensor:
        return flat.unflatten(0, self.real.shape) if self.even else flat[self._sources]

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.even else padded[self.real]

    def pad_heads(self, heads: Tensor) -> Tensor:
        """From [1, heads, tokens of all rows, head width] to [rows, heads, longest, head width]."""
        return self.pad(heads[0].transpose(0, 1)).transpose(1, 2)


class LayerOutput(NamedTuple):
    states: Sequence[Tensor]
    block: KeysValues
    queries: Tensor  # [rows, heads, tokens that are not frozen, head width]
    scale: float


def run_ragged(decoder: Decoder, layer: int, rows: Sequence[Tokens], recompute: bool) -> LayerOutput:
    """`recompute` leaves the layer's inner values to be computed again in the backward pass."""
    states, positions, frozen = (_column(rows, name) for name in ("states", "positions", "frozen"))
    lengths, some_frozen = [len(tokens) for tokens in rows], bool(frozen.any())
    present = active = Ragged(lengths)
    hidden = states
    if some_frozen:
        active = Ragged([int((~tokens.frozen).sum()) for tokens in rows])
        resting = decoder.project(layer, states[frozen], positions[frozen], queries=False)
        hidden, positions = states[~frozen], positions[~frozen]
        in_order = frozen.int().argsort(stable=True).argsort()
    visible = _visible(decoder, layer, rows, present, active)
    attended = []

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if some_frozen:
            key = torch.cat([key, resting.key], 2)[:, :, in_order]
            value = torch.cat([value, resting.value], 2)[:, :, in_order]
        query, block = active.pad_heads(query), KeysValues(present.pad_heads(key), present.pad_heads(value))
        attended.append((block, query, scale))
        return active.unpad(attend_whole(query, block, visible, scale).transpose(1, 2))[None]

    arguments = layer, hidden[None], decoder.rotary(layer, hidden[None], positions[None]), attend
    hidden = (
        checkpoint(decoder.run_layer, *arguments, use_reentrant=False) if recompute else decoder.run_layer(*arguments)
    )
    states = torch.cat([hidden[0], states[frozen].to(hidden.device)])[in_order] if some_frozen else hidden[0]
    return LayerOutput(states.split(lengths), *attended.pop())


def _visible(decoder: Decoder, layer: int, rows: Sequence[Tokens], present: Ragged, active: Ragged) -> Tensor | None:
    """Which keys each query sees: [rows, queries, keys], or None where that is simply the earlier ones."""
    window, both_ways = decoder.windows[layer], decoder.images_attend_both_ways
    if window is not None and all(tokens.order[-1] < window for tokens in rows):
        window = None
    if window is None and not both_ways and active is present:
        return None
    order, image, asking = _column(rows, "order"), _column(rows, "image"), ~_column(rows, "frozen")
    # Distances count the original prompt, so dropping a token is the same as hiding it.
    distance = active.pad(order[asking].int())[:, :, None] - present.pad(order.int())[:, None]
    visible = distance >= 0
    if both_ways:
        key_image = present.pad(image)[:, None]
        visible |= (active.pad(image[asking])[:, :, None] == key_image) & (key_image >= 0)
    if window is not None:
        visible &= distance < window
    return visible & present.real[:, None]


def _column(rows: Sequence[Tokens], name: str) -> Tensor:
    return torch.cat([getattr(tokens, name) for tokens in rows])
