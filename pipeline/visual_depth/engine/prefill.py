"""Prefill as a staircase: base runs once, as the trunk, and each variant branches off at its depth."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visual_depth.engine.attention import KeysValues, attend_causally
from visual_depth.engine.decoder import Decoder, rotary_rows
from visual_depth.engine.encoder import Prompt
from visual_depth.spec.variants import Cut, Variant

# Branches pass through a layer this many tokens at a time, which bounds the MLP's temporaries.
TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16384}


@dataclass
class BasePass:
    """One prompt's part of the trunk, as variants see it."""

    prompt: Prompt
    donor: BasePass | None = None
    states: dict[int, Tensor] = field(default_factory=dict)
    # Per layer: the last token's scaled query [heads, head width], and the keys that it met.
    last_queries: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def is_image(self) -> Tensor:
        return self.prompt.is_image

    def last_token_attention(self, layer: int) -> Tensor:
        """The weight that the last token gives each token in `layer` (from 1), averaged over heads."""
        query, keys = self.last_queries[layer - 1]
        scores = query.unflatten(0, (len(keys), -1)).float() @ keys.float().mT
        return scores.softmax(-1).mean((0, 1))


@dataclass(frozen=True)
class Trunk:
    passes: list[BasePass]
    cache: list[KeysValues]  # Per layer, a row for each prompt.


@dataclass(frozen=True)
class Branch:
    """One variant of one of the trunk's prompts."""

    prompt: int
    variant: Variant
    kept: Tensor  # The indices of the tokens that go on.


@dataclass(frozen=True)
class Staircase:
    trunk: Trunk
    branches: Sequence[Branch]  # Shallowest first.
    cache: dict[int, KeysValues]  # Per layer, a row for each branch that has left the trunk by then.
    logits: Tensor  # Of each branch's first new token.


def run_trunk(decoder: Decoder, prompts: Sequence[Prompt], wanted_states: set[int]) -> Trunk:
    """Base's prefill, only as deep as the last state that is wanted."""
    trunk = Trunk([BasePass(prompt) for prompt in prompts], [])
    lengths = [len(prompt.is_image) for prompt in prompts]

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        trunk.cache.append(KeysValues(key, value))
        for row, (base, length) in enumerate(zip(trunk.passes, lengths, strict=True)):
            base.last_queries.append((query[row, :, length - 1] * scale, key[row, :, :length]))
        return attend_causally(query, key, value, scale)

    hidden = padded([prompt.embeddings for prompt in prompts])
    rotary = decoder.rotary(hidden, padded([prompt.positions for prompt in prompts]))
    for state in range(max(wanted_states) + 1):
        if state:
            hidden = decoder.run_layer(state - 1, hidden, rotary, attend)
        if state in wanted_states:
            for base, rows, length in zip(trunk.passes, hidden, lengths, strict=True):
                base.states[state] = rows[:length]
    return trunk


def run_branches(decoder: Decoder, trunk: Trunk, branches: Sequence[Branch]) -> Staircase:
    """Runs each branch through the layers after its depth. `branches` come shallowest first."""
    hidden, positions = _first_states(trunk, branches)
    rotary = decoder.rotary(hidden, positions)
    depths = [branch.variant.depth for branch in branches]
    at_once = max(1, TOKENS_AT_ONCE[hidden.device.type] // hidden.shape[1])
    cache: dict[int, KeysValues] = {}

    def attend(layer: int, rows: slice, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if layer not in cache:
            shape = (bisect_right(depths, layer), *key.shape[1:])
            cache[layer] = KeysValues(key.new_empty(shape), value.new_empty(shape))
        cache[layer].keys[rows], cache[layer].values[rows] = key, value
        return attend_causally(query, key, value, scale)

    for layer in range(depths[0], len(decoder.layers)):
        branched = bisect_right(depths, layer)
        for start in range(0, branched, at_once):
            rows = slice(start, min(start + at_once, branched))
            hidden[rows] = decoder.run_layer(
                layer, hidden[rows], rotary_rows(rotary, rows), partial(attend, layer, rows)
            )
    last = hidden[range(len(branches)), [len(branch.kept) - 1 for branch in branches]]
    return Staircase(trunk, branches, cache, decoder.logits(last))


def prefill_cut(decoder: Decoder, prompt: Prompt, cut: int) -> Staircase:
    """A staircase of one step."""
    branch = Branch(0, Cut(cut), (~prompt.is_image).nonzero()[:, 0])
    return run_branches(decoder, run_trunk(decoder, [prompt], {cut}), [branch])


def _first_states(trunk: Trunk, branches: Sequence[Branch]) -> tuple[Tensor, Tensor]:
    device = trunk.passes[0].prompt.embeddings.device
    states, positions = [], []
    for branch in branches:
        base = trunk.passes[branch.prompt]
        # Here image tokens leave: rows that are not kept are never computed again. The rest keep their positions.
        states.append(branch.variant.state(base).to(device)[branch.kept])
        positions.append(base.prompt.positions[branch.kept])
    return padded(states), padded(positions)


def padded(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)


def state_stack(base: BasePass) -> Tensor:
    """All recorded states, on the CPU: [states, tokens, width]."""
    return torch.stack([state.cpu() for state in base.states.values()])
