"""What a step may look at besides the tokens themselves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from visual_depth.engine.decoder import Decoder
from visual_depth.engine.encoder import Prompt
from visual_depth.measures.flops import DecoderShape
from visual_depth.methods.tokens import Tokens


class Attended(NamedTuple):
    """One prompt's part in a layer's attention."""

    order: Tensor
    keys: Tensor  # [key heads, tokens, head width]
    last_query: Tensor  # [heads, head width], scaled


@dataclass(frozen=True)
class Seen:
    """Each answer has a row for each token that is present, and comes from the method's own pass, not from base's."""

    after: int
    """How many layers have run."""
    _decoder: Decoder
    _prompt: Prompt
    _tokens: Tokens
    _attended: Attended | None
    _earlier: Mapping[int, Tokens]

    @property
    def shape(self) -> DecoderShape:
        return self._decoder.shape

    @property
    def image_tokens(self) -> int:
        """How many the prompt started with."""
        return self._prompt.image_tokens

    def attention(self) -> Tensor:
        """The weight that the prompt's last token gave each token in the layer just run, averaged over heads."""
        return self._weights(self._last_layer, self.after - 1)

    def next_attention(self) -> Tensor:
        """The same for the layer to come. It costs that layer's keys and values once more."""
        if self.after == self.shape.layers:
            raise ValueError("no layer follows the last one")
        states, positions = self._tokens.states, self._tokens.positions
        keys = self._decoder.project(self.after, states, positions, queries=False).key[0]
        last = self._decoder.project(self.after, states[-1:], positions[-1:], queries=True)
        return self._weights(Attended(self._tokens.order, keys, last.query[0, :, 0] * last.scale), self.after)

    def keys(self) -> Tensor:
        """The keys of the layer just run, after rotation: [tokens, key heads, head width]."""
        return self._present(self._last_layer.keys.transpose(0, 1), self._last_layer.order)

    def state(self, after: int) -> Tensor:
        """An earlier state, which the step must list in `reads`."""
        if after not in self._earlier:
            raise ValueError(f"state {after} is not among the step's `reads`")
        return self._present(self._earlier[after].states, self._earlier[after].order)

    def donor_state(self, after: int) -> Tensor:
        """Base's state for the same prompt with the donor's images. The step must list it in `reads`."""
        if after not in self._prompt.donor_states:
            raise ValueError("it needs `donor` images")
        return self._present(self._prompt.donor_states[after], self._prompt.tokens.order)

    @property
    def _last_layer(self) -> Attended:
        if self._attended is None:
            raise ValueError("no layer has run yet, so there is no attention to read")
        return self._attended

    def _weights(self, attended: Attended, layer: int) -> Tensor:
        order, keys, query = attended
        scores = query.unflatten(0, (len(keys), -1)).float() @ keys.float().mT
        if (window := self._decoder.windows[layer]) is not None:
            scores = scores.masked_fill((order[-1] - order >= window).to(scores.device), -torch.inf)
        return self._present(scores.softmax(-1).mean((0, 1)), order)

    def _present(self, rows: Tensor, order: Tensor) -> Tensor:
        """A copy, so that a step cannot change what other methods read."""
        return rows[torch.searchsorted(order, self._tokens.order)].to(self._tokens.states.device)
