"""One decoding step for many rows at once, over prompt keys and values that are held only once."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from visual_depth.backends.engine.attention import KeysValues, attend_partly
from visual_depth.backends.engine.decoder import Decoder, Rotary
from visual_depth.backends.engine.prefill import Prefilled
from visual_depth.backends.engine.routing import Ints, LayerPlan, Route, StepPlan, plan_step, take


class Move(NamedTuple):
    """One row's next input: `row` goes on with `token`, after all that `parent` has generated.

    Only beams change parents.
    """

    row: int
    parent: int
    token: int


class Logits(NamedTuple):
    distinct: Tensor
    of_row: Ints  # For each row, its row of `distinct`.


class DecodingBatch:
    """The rows that decode together. Each attends to its path's part of the prompt cache, and to its own new tokens."""

    def __init__(self, decoder: Decoder, prefilled: Prefilled, path_of_row: Sequence[int], steps: int) -> None:
        self._decoder, self._cache = decoder, prefilled.cache
        self._path = np.array(path_of_row)
        self._first_position = np.array([path.prompt.next_position for path in prefilled.paths])[self._path]
        self._axes = prefilled.paths[0].prompt.tokens.positions.shape[1]
        like = [blocks[0].stored.keys for blocks in self._cache.blocks]
        self._devices = [keys.device for keys in like]
        self._written = [
            KeysValues(*keys.new_zeros(2, len(self._path), keys.shape[1], steps, keys.shape[3])) for keys in like
        ]
        # One row shares nothing, so it takes its prompt's keys into its own, and attends once in each layer.
        self._is_alone = len(prefilled.paths) == len(self._path) == 1 and not any(decoder.windows)
        if self._is_alone:
            parts = (
                zip(block.stored, own, strict=True)
                for (block,), own in zip(self._cache.blocks, self._written, strict=True)
            )
            self._written = [KeysValues(*(torch.cat(pair, 2) for pair in pairs)) for pairs in parts]
        self._steps, self._step = steps, 0
        self._history = np.zeros_like(self._path)
        self._plans: dict[bytes, StepPlan] = {}

    def advance(self, moves: Sequence[Move]) -> Logits:
        """Feeds each move's token, and returns the next logits in the same order."""
        live, parents, tokens = np.array(moves).T.copy()
        self._follow(live, parents)
        plan = self._plan(live, parents, tokens)

        hidden = self._decoder.embed(torch.from_numpy(tokens[plan.batch[: plan.starting], None]))
        positions = torch.from_numpy(self._first_position[live[plan.batch]] + self._step)
        positions = positions[:, None, None].expand(-1, 1, self._axes)
        rotaries: dict[str, Rotary] = {}
        for layer, (layer_plan, kind) in enumerate(zip(plan.layers, self._decoder.layer_types, strict=True)):
            if layer_plan.joining is not None:
                hidden = hidden.to(layer_plan.joining.device)
                hidden = torch.cat([hidden, hidden[layer_plan.joining]])
            if kind not in rotaries:
                rotaries[kind] = self._decoder.rotary(layer, hidden, positions)
            # Counted from the end: some Qwen releases put their three axes first.
            cos, sin = (part[..., : len(hidden), :, :] for part in rotaries[kind])
            attend = partial(self._attend_alone, layer) if self._is_alone else partial(self._attend, layer, layer_plan)
            hidden = self._decoder.run_layer(layer, hidden, (cos, sin), attend)
        self._step += 1
        return Logits(self._decoder.logits(hidden[:, 0]), plan.outputs)

    def _follow(self, live: Ints, parents: Ints) -> None:
        """Gives each row that changed parents its new parent's keys and values."""
        moved = live != parents
        if moved.any():
            for block in self._written:
                for part in block:
                    part[live[moved], :, : self._step] = part[parents[moved], :, : self._step]

    def _plan(self, live: Ints, parents: Ints, tokens: Ints) -> StepPlan:
        paths, labels = self._path[live], dict[tuple[int, ...], int]()
        starts = self._cache.block_of[0, paths].tolist(), self._cache.row_of[0, paths].tolist()
        pasts = zip(*starts, self._history[parents].tolist(), tokens.tolist(), strict=True)
        self._history[live] = history = np.array([labels.setdefault(past, len(labels)) for past in pasts])
        key = live.tobytes() + history.tobytes()
        if key not in self._plans:  # A plan holds until a row ends or parts from its group.
            nodes = self._cache.block_of[:, paths], self._cache.row_of[:, paths]
            self._plans = {key: plan_step(live, history, *nodes, self._devices)}
        return self._plans[key]

    def _attend_alone(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = self._written[layer]
        end = keys.shape[2] - self._steps + self._step + 1
        keys[:, :, end - 1 : end], values[:, :, end - 1 : end] = key, value
        grouped = query.reshape(1, keys.shape[1], -1, keys.shape[3])
        return attend_partly(grouped, KeysValues(keys[:, :, :end], values[:, :, :end]), None, scale)[0]

    def _attend(self, layer: int, plan: LayerPlan, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        (keys, values), window, step = self._written[layer], self._decoder.windows[layer], self._step
        keys[plan.live, :, step] = take(key[:, :, 0], plan.computed_by)
        values[plan.live, :, step] = take(value[:, :, 0], plan.computed_by)
        recent = slice(max(0, step + 1 - window) if window else 0, step + 1)
        written = KeysValues(keys[:, :, recent], values[:, :, recent])
        output, log_sum = _attend_along(plan.written, query, written, None, scale)

        for number, route in plan.prompts.items():
            block = self._cache.blocks[layer][number]
            part, part_log_sum = _attend_along(route, query, *block.in_view(step, window), scale)
            share = (part_log_sum - log_sum[route.members]).sigmoid().to(part.dtype)
            output[route.members] = take(output, route.members).lerp(part, share)
        return output


def _attend_along(
    route: Route, query: Tensor, block: KeysValues, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Attends so that all queries which share a row of keys, over heads and over rows, meet it in one product."""
    block = KeysValues(*(take(part, route.block_rows) for part in block))
    rows, key_heads, _, width = block.keys.shape
    group = query.shape[1] // key_heads
    grid = take(query, route.grid).reshape(rows, -1, key_heads, group, width).transpose(1, 2).flatten(2, 3)
    output, log_sum = attend_partly(grid, block, None if bias is None else bias[route.block_rows], scale)

    def by_member(result: Tensor) -> Tensor:
        return take(result.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1), route.slots)

    return by_member(output), by_member(log_sum[..., None])
