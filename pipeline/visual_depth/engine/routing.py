"""Who computes what in one decoding step.

Rows that have written the same tokens for the same prompt are identical up to the shallower one's depth. So
the deepest row of each such group leads, and the others join the batch at their own depth, from its state.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
Index = Tensor | slice


def as_index(positions: Ints, device: torch.device) -> Index:
    """A run of consecutive positions becomes a slice, which selects without copying."""
    first = int(positions[0])
    if np.array_equal(positions, np.arange(first, first + len(positions))):
        return slice(first, first + len(positions))
    return torch.from_numpy(positions).to(device, non_blocking=True)


@dataclass(frozen=True)
class Route:
    """Seats some of the batch's rows at the rows of a block of keys, several to one where they share it."""

    members: Index  # Those rows of the batch.
    seats: Index  # Their seats, in a grid of [block rows, seats per row].
    sitters: Index  # The batch row in each seat. Any will do for an empty one.
    block_rows: slice

    @classmethod
    def of(cls, members: Ints, block_rows: Ints, device: torch.device) -> "Route":
        first, count = int(block_rows.min()), int(np.ptp(block_rows)) + 1
        order = np.argsort(block_rows, kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order)) - np.searchsorted(block_rows[order], block_rows[order])
        per_row = int(rank.max()) + 1
        seats = (block_rows - first) * per_row + rank
        sitters = np.zeros(count * per_row, np.int64)
        sitters[seats] = members
        return cls(
            as_index(members, device),
            as_index(seats, device),
            as_index(sitters, device),
            slice(first, first + count),
        )


@dataclass(frozen=True)
class LayerPlan:
    joining: Index | None  # The leaders whose states new members of the batch start from.
    live: Index  # Every unfinished row...
    computed_by: Index  # ...and the batch row whose keys and values are also its own.
    written: Route
    trunk: Route | None
    branches: Route | None


@dataclass(frozen=True)
class StepPlan:
    leaders: Ints  # The rows that start the batch.
    layers: list[LayerPlan]
    outputs: Index  # For each live row, the batch row that holds its last state.


def plan_step(
    live: Ints, history: Ints, prompt: Ints, branch: Ints, depth: Ints, devices: list[torch.device]
) -> StepPlan:
    """`history` labels what each live row has written; `prompt`, `branch` and `depth` cover all rows."""
    deepest_first = np.argsort(-depth[live], kind="stable")
    _, first, group = np.unique(history[deepest_first], return_index=True, return_inverse=True)
    leader = np.empty_like(live)
    leader[deepest_first] = deepest_first[first[group]]
    joins_at = np.where(leader == np.arange(len(live)), -1, depth[live])

    order = np.argsort(joins_at, kind="stable")
    rows, place = live[order], np.argsort(order)
    size = int((joins_at < 0).sum())
    leaders, layers = rows[:size], list[LayerPlan]()
    for layer, device in enumerate(devices):
        if layer and device == devices[layer - 1] and layer not in depth[live] and layers[-1].joining is None:
            layers.append(layers[-1])
            continue
        before, size = size, int((joins_at <= layer).sum())
        batch = np.arange(size)
        on_trunk = depth[rows[:size]] > layer
        trunk, branches = (
            Route.of(batch[among], block_row[rows[:size][among]], device) if among.any() else None
            for among, block_row in ((on_trunk, prompt), (~on_trunk, branch))
        )
        source = np.where(place < size, place, place[leader])
        layers.append(
            LayerPlan(
                joining=as_index(place[leader[order[before:size]]], device) if size > before else None,
                live=as_index(live, device),
                computed_by=as_index(source, device),
                written=Route.of(batch, rows[:size], device),
                trunk=trunk,
                branches=branches,
            )
        )
    return StepPlan(leaders, layers, as_index(source, devices[-1]))
