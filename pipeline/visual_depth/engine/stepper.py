"""One decoding step for many rows at once, over prompt keys and values that are held only once."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from visual_depth.engine.attention import KeysValues, attend_partly, padding_bias
from visual_depth.engine.decoder import Decoder
from visual_depth.engine.prefill import Staircase
from visual_depth.engine.routing import Route, StepPlan, plan_step


class Move(NamedTuple):
    """`row` goes on with `token`, after all that `parent` has written. Only beams change parents."""

    row: int
    parent: int
    token: int


class Stepper:
    """A row attends to its prompt, in the trunk or in its branch, and to the tokens that it has written."""

    def __init__(self, decoder: Decoder, staircase: Staircase, branch_of_row: Sequence[int], steps: int) -> None:
        self._decoder = decoder
        self._staircase = staircase
        prompts = [base.prompt for base in staircase.trunk.passes]
        self._branch = np.array(branch_of_row)
        self._prompt = np.array([branch.prompt for branch in staircase.branches])[self._branch]
        self._depth = np.array([branch.variant.depth for branch in staircase.branches])[self._branch]
        self._first_position = np.array([prompt.next_position for prompt in prompts])[self._prompt]
        self._axes = prompts[0].positions.shape[1]

        trunk, branches = staircase.trunk.cache, staircase.cache
        blocks = [branches.get(layer) or trunk[layer] for layer in range(len(decoder.layers))]
        self._devices = [keys.device for keys, _ in blocks]
        self._written = [
            KeysValues(*keys.new_zeros(2, len(self._branch), keys.shape[1], steps, keys.shape[3])) for keys, _ in blocks
        ]
        prompt_lengths = [len(prompt.is_image) for prompt in prompts]
        branch_lengths = [len(branch.kept) for branch in staircase.branches]
        self._trunk_bias = padding_bias(prompt_lengths, trunk[0].keys) if trunk else None
        self._branch_bias = padding_bias(branch_lengths, blocks[-1].keys) if branches else None

        self._step = 0
        self._history = self._prompt.copy()
        self._plans: dict[bytes, StepPlan] = {}

    def advance(self, moves: Sequence[Move]) -> Tensor:
        """Feeds each move's token, and returns the next logits in the same order."""
        live, parents, tokens = np.array(moves).T.copy()
        self._follow(live, parents)
        plan = self._plan(live, parents, tokens)

        token_ids = torch.from_numpy(tokens[np.searchsorted(live, plan.leaders)])
        hidden = self._decoder.embed(token_ids[:, None])
        positions = torch.from_numpy(self._first_position[plan.leaders] + self._step)
        rotary = self._decoder.rotary(hidden, positions[:, None, None].expand(-1, 1, self._axes))
        for layer, (layer_plan, device) in enumerate(zip(plan.layers, self._devices, strict=True)):
            if (joining := layer_plan.joining) is not None:
                hidden, cos, sin = (
                    torch.cat([part, part[..., joining, :, :]], dim=-3)
                    for part in (hidden.to(device), rotary[0].to(device), rotary[1].to(device))
                )
                rotary = cos, sin
            hidden = self._decoder.run_layer(layer, hidden, rotary, partial(self._attend, layer, plan))
        self._step += 1
        return self._decoder.logits(hidden[:, 0]).to(self._devices[-1])[plan.outputs]

    def _follow(self, live: np.ndarray, parents: np.ndarray) -> None:
        """Gives each row that changed parents its new parent's keys and values."""
        moved = live != parents
        if moved.any():
            for block in self._written:
                for part in block:
                    part[live[moved], :, : self._step] = part[parents[moved], :, : self._step]

    def _plan(self, live: np.ndarray, parents: np.ndarray, tokens: np.ndarray) -> StepPlan:
        labels: dict[tuple[int, int], int] = {}
        pasts = zip(self._history[parents].tolist(), tokens.tolist(), strict=True)
        self._history[live] = history = np.array([labels.setdefault(past, len(labels)) for past in pasts])
        key = live.tobytes() + history.tobytes()
        if key not in self._plans:  # Most steps neither split a group nor finish a row.
            self._plans = {key: plan_step(live, history, self._prompt, self._branch, self._depth, self._devices)}
        return self._plans[key]

    def _attend(self, layer: int, step: StepPlan, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        plan, (keys, values) = step.layers[layer], self._written[layer]
        keys[plan.live, :, self._step] = key[plan.computed_by, :, 0]
        values[plan.live, :, self._step] = value[plan.computed_by, :, 0]
        written = KeysValues(keys[:, :, : self._step + 1], values[:, :, : self._step + 1])
        output, log_sum = _attend_along(plan.written, query, written, None, scale)

        prompt_parts = []
        if plan.trunk:
            prompt_parts.append((plan.trunk, self._staircase.trunk.cache[layer], self._trunk_bias))
        if plan.branches:
            prompt_parts.append((plan.branches, self._staircase.cache[layer], self._branch_bias))
        for route, block, bias in prompt_parts:
            part, part_log_sum = _attend_along(route, query, block, bias, scale)
            share = (part_log_sum - log_sum[route.members]).sigmoid().to(part.dtype)
            output[route.members] = output[route.members].lerp(part, share)
        return output


def _attend_along(
    route: Route, query: Tensor, block: KeysValues, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """All queries that share a row of keys, over heads and over rows, meet it in one product."""
    block = KeysValues(block.keys[route.block_rows], block.values[route.block_rows])
    rows, key_heads, _, width = block.keys.shape
    group = query.shape[1] // key_heads
    seated = query[route.sitters].reshape(rows, -1, key_heads, group, width).transpose(1, 2).flatten(2, 3)
    bias = None if bias is None else bias[route.block_rows].to(query.device)
    output, log_sum = attend_partly(seated, block, bias, scale)

    def unseated(result: Tensor) -> Tensor:
        return result.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1)[route.seats]

    return unseated(output), unseated(log_sum[..., None])
