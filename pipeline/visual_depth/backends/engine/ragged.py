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
    """Turns [tokens of all rows, ...] into [rows, longest, ...] and back. Padding repeats a row's last token.

    The first `shared` tokens are the same in every row, and the flat form holds only the first row's.
    """

    def __init__(self, lengths: Sequence[int], shared: int) -> None:
        columns = torch.arange(max(lengths))
        self.real = columns < torch.tensor(lengths)[:, None]
        self._own = self.real.clone()
        self._own[1:, :shared] = False
        self._even = bool(self._own.all())
        self._sources = self._own.flatten().cumsum(0).view_as(self._own) - 1
        self._sources[:, :shared] = columns[:shared]

    def pad(self, flat: Tensor) -> Tensor:
        return flat.unflatten(0, self.real.shape) if self._even else flat[self._sources]

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self._even else padded[self._own]

    def with_shared(self, flat: Tensor) -> Tensor:
        """Returns all the rows end to end, each with its own copy of the shared tokens."""
        return flat[self._sources[self.real]]

    def pad_heads(self, heads: Tensor) -> Tensor:
        """Turns [1, heads, tokens of all rows, head width] into [rows, heads, longest, head width]."""
        return self.pad(heads[0].transpose(0, 1)).transpose(1, 2)


class LayerOutput(NamedTuple):
    states: Sequence[Tensor]
    block: KeysValues
    queries: Tensor  # [rows, heads, tokens that are not frozen, head width]
    scale: float


def run_ragged(decoder: Decoder, layer: int, rows: Sequence[Tokens], shared: int, recompute: bool) -> LayerOutput:
    """Runs one layer over rows of unequal length. The `shared` tokens with which they all begin are computed once.

    `recompute` leaves the layer's inner values to be computed again in the backward pass.
    """
    own = [rows[0], *(tokens.map(lambda field: field[shared:]) for tokens in rows[1:])] if shared else rows
    states, positions, frozen = (_column(own, name) for name in ("states", "positions", "frozen"))
    lengths, some_frozen = [len(tokens) for tokens in rows], bool(frozen.any())
    present = active = Ragged(lengths, shared)
    hidden = states
    if some_frozen:
        active = Ragged([int((~tokens.frozen).sum()) for tokens in rows], shared)
        resting = decoder.project(layer, states[frozen], positions[frozen], queries=False)
        hidden, positions = states[~frozen], positions[~frozen]
        in_order = frozen.int().argsort(stable=True).argsort()
    visible = _visible(decoder, layer, own, present, active)
    attended = []

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if some_frozen:
            key = torch.cat([key, resting.key], 2)[:, :, in_order]
            value = torch.cat([value, resting.value], 2)[:, :, in_order]
        query, block = active.pad_heads(query), KeysValues(present.pad_heads(key), present.pad_heads(value))
        attended.append((block, query, scale))
        return active.unpad(_attend(query, block, visible, scale, shared).transpose(1, 2))[None]

    arguments = layer, hidden[None], decoder.rotary(layer, hidden[None], positions[None]), attend
    hidden = (
        checkpoint(decoder.run_layer, *arguments, use_reentrant=False) if recompute else decoder.run_layer(*arguments)
    )
    states = torch.cat([hidden[0], states[frozen].to(hidden.device)])[in_order] if some_frozen else hidden[0]
    states = present.with_shared(states) if shared else states
    return LayerOutput(states.split(lengths), *attended.pop())


def _attend(query: Tensor, block: KeysValues, visible: Tensor | None, scale: float, shared: int) -> Tensor:
    """Attends for padded rows. If the `shared` tokens are most of a row, only the first row attends for them."""
    rows, _, longest, _ = query.shape
    if 2 * shared <= longest:
        return attend_whole(query, block, visible, scale)
    start = KeysValues(*(part[:1, :, :shared] for part in block))
    common = attend_whole(
        query[:1, :, :shared], start, None if visible is None else visible[:1, :shared, :shared], scale
    )
    later = torch.ones(1, longest - shared, longest).bool().tril(shared) if visible is None else visible[:, shared:]
    return torch.cat([common.expand(rows, -1, -1, -1), attend_whole(query[:, :, shared:], block, later, scale)], 2)


def _visible(decoder: Decoder, layer: int, rows: Sequence[Tokens], present: Ragged, active: Ragged) -> Tensor | None:
    """Returns which keys each query sees, as [rows, queries, keys], or None where that is simply the earlier ones."""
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
