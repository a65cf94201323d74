"""The engine's implementation of `Seen`, which answers a step from the prefill that it interrupts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from visual_depth.backends.engine.decoder import Decoder
from visual_depth.backends.engine.encoder import Prompt, TowerAttention
from visual_depth.families.flops import DecoderShape
from visual_depth.methods.method import Step
from visual_depth.methods.tokens import Seen, Tokens


class Attended(NamedTuple):
    """One prompt's part in a layer's attention."""

    order: Tensor
    keys: Tensor  # [key heads, tokens, head width]
    asking: Tensor  # The order of the tokens that have a query.
    queries: Tensor  # [heads, those tokens, head width]
    scale: float


@dataclass(frozen=True)
class SeenInPrefill(Seen):
    _step: Step
    _decoder: Decoder
    _prompt: Prompt
    _tokens: Tokens
    _attended: Attended | None
    _earlier: Mapping[int, Tokens]

    @property
    def after(self) -> int:
        return self._step.after

    @property
    def shape(self) -> DecoderShape:
        return self._decoder.shape

    @property
    def image_tokens(self) -> int:
        return self._prompt.image_tokens

    @property
    def pixels(self) -> str:
        return self._prompt.pixels

    def attention(self, of: Tensor | None = None) -> Tensor:
        if of is not None and not (len(of) and torch.isin(of, self._tokens.order[~self._tokens.is_image]).all()):
            raise ValueError("`of` holds the `order` of one or more text tokens")
        return self._weights(self._last_layer, self.after - 1, of)

    def next_attention(self) -> Tensor:
        if self.after == self.shape.layers:
            raise ValueError("no layer follows the last one")
        states, positions = self._tokens.states, self._tokens.positions
        keys = self._decoder.project(self.after, states, positions, queries=False).key[0]
        last = self._decoder.project(self.after, states[-1:], positions[-1:], queries=True)
        order = self._tokens.order
        return self._weights(Attended(order, keys, order[-1:], last.query[0], last.scale), self.after)

    def keys(self) -> Tensor:
        return self._present(self._last_layer.keys.transpose(0, 1), self._last_layer.order)

    def final_norm(self, states: Tensor) -> Tensor:
        return self._decoder.module.norm(states).to(states.device)

    def grid(self, tile: int) -> tuple[int, int]:
        whole = self._prompt.tokens
        cells = whole.cell[whole.image == tile].nan_to_num(1)
        rows, columns = (0.5 / cells.amin(0)).round().long().tolist()
        return rows, columns

    def tower_attention(self) -> Tensor:
        return self._present(self._tower.weights, self._prompt.tokens.order)

    def tower_keys(self) -> Tensor:
        return self._present(self._tower.keys, self._prompt.tokens.order)

    def tower_features(self) -> Tensor:
        return self._present(self._tower.states, self._prompt.tokens.order)

    def unseen(self) -> Tensor:
        unseen = self._prompt.unseen
        return torch.zeros_like(self._tokens.frozen) if unseen is None else unseen[self._tokens.order]

    def embeddings(self) -> Tokens:
        whole, unseen = self._prompt.split(self._prompt.tokens)[0].map(Tensor.clone), self._prompt.unseen
        return whole if unseen is None else whole.keep(~unseen)

    def state(self, after: int) -> Tensor:
        self._check_read(after)
        return self._present(self._earlier[after].states, self._earlier[after].order)

    def donor_state(self, after: int) -> Tensor:
        self._check_read(after)
        if after not in self._prompt.donor_states:
            raise ValueError("it needs `donor` images")
        return self._present(self._prompt.donor_states[after], self._prompt.tokens.order)

    def _check_read(self, after: int) -> None:
        """Refuses a state that the step does not list, or it would work only beside a method that reads the same."""
        if after not in self._step.reads or after > self.after:
            raise ValueError(f"state {after} is not an earlier one among the step's `reads`")

    @property
    def _last_layer(self) -> Attended:
        if self._attended is None:
            raise ValueError("no layer has run yet, so there is no attention to read")
        return self._attended

    @property
    def _tower(self) -> TowerAttention:
        if not self._step.reads_tower:
            raise ValueError("a step that reads the tower's attention sets `reads_tower = True`")
        if not self._prompt.image_tokens:
            nothing = torch.zeros(len(self._prompt.tokens), 1)
            return TowerAttention(nothing[:, 0], nothing, nothing, 0)
        if self._prompt.tower_attention is None:
            raise ValueError("the prompt was encoded without the tower's attention")
        return self._prompt.tower_attention

    def _weights(self, attended: Attended, layer: int, of: Tensor | None = None) -> Tensor:
        order, keys, asking, queries, scale = attended
        of = asking[-1:] if of is None else of
        queries = queries[:, torch.searchsorted(asking, of)].float() * scale
        scores = queries.unflatten(0, (len(keys), -1)) @ keys.float().mT[:, None]
        distances = of[:, None] - order
        hidden = (distances < 0) | (distances >= (self._decoder.windows[layer] or torch.inf))
        return self._present(
            scores.masked_fill(hidden.to(scores.device), -torch.inf).softmax(-1).mean((0, 1, 2)), order
        )

    def _present(self, rows: Tensor, order: Tensor) -> Tensor:
        """Returns a copy of the present tokens' rows, so that a step cannot change what other methods read."""
        return rows[torch.searchsorted(order, self._tokens.order)].to(self._tokens.states.device)
