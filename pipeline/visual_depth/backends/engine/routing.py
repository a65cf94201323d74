"""Planning which rows are computed in each layer of one decoding step.

Rows that have written the same tokens are identical for as long as their paths share a node. So one of them is
computed, and each of the others joins the batch, from its state, at the layer where its own path parts.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
Index = Tensor | slice


def as_index(positions: Ints, device: torch.device) -> Index:
    """Returns an index of the positions. Consecutive ones become a slice, which selects without copying."""
    first = int(positions[0])
    if np.array_equal(positions, np.arange(first, first + len(positions))):
        return slice(first, first + len(positions))
    return torch.from_numpy(positions).to(device, non_blocking=True)


def take(rows: Tensor, index: Index) -> Tensor:
    """Returns `rows[index]`, which plain indexing on a CPU would copy number by number instead of row by row."""
    return rows[index] if isinstance(index, slice) else rows.index_select(0, index)


@dataclass(frozen=True)
class Route:
    """A layout of some of the batch's queries in a grid of [rows of a block of keys, queries that share a row]."""

    members: Index  # Those rows of the batch.
    slots: Index  # Their places in the grid.
    grid: Index  # The batch row in each place. Any will do for an empty one.
    block_rows: Index

    @classmethod
    def of(cls, members: Ints, block_rows: Ints, device: torch.device) -> "Route":
        used = np.unique(block_rows)
        if 3 * len(used) > used[-1] - used[0]:  # Attending to a few idle rows is cheaper than copying the others.
            used = np.arange(used[0], used[-1] + 1)
        order = np.argsort(block_rows, kind="stable")
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order)) - np.searchsorted(block_rows[order], block_rows[order])
        per_row = int(rank.max()) + 1
        slots = np.searchsorted(used, block_rows) * per_row + rank
        grid = np.zeros(len(used) * per_row, np.int64)
        grid[slots] = members
        return cls(*(as_index(each, device) for each in (members, slots, grid, used)))


@dataclass(frozen=True)
class LayerPlan:
    joining: Tensor | None  # The batch rows whose states the new members of the batch start from.
    live: Index  # Every unfinished row...
    computed_by: Index  # ...and the batch row whose keys and values are also its own.
    written: Route
    prompts: dict[int, Route]  # By the number of the block.


@dataclass(frozen=True)
class StepPlan:
    batch: Ints  # The live rows that are ever computed, in the order in which they join.
    starting: int  # How many of them start in the first layer.
    layers: list[LayerPlan]
    outputs: Ints  # For each live row, the batch row that holds its last state.


def plan_step(live: Ints, history: Ints, block_of: Ints, row_of: Ints, devices: list[torch.device]) -> StepPlan:
    """Plans one decoding step.

    `history` labels what each live row has generated. `block_of` and `row_of` are [layers, live rows].
    """
    layers = len(devices)
    node = block_of * (row_of.max() + 1) + row_of
    # In this order, the row with which a row shares most layers is the one before it.
    by_path = np.lexsort([*node[::-1], history])
    parted = (np.diff(node[:, by_path]) != 0) | (np.diff(history[by_path]) != 0)
    joins_at = np.concatenate([[0], np.where(parted.any(0), parted.argmax(0), layers)])
    by_joining = np.argsort(joins_at, kind="stable")
    batch, place, unsorted = by_path[by_joining], np.argsort(by_joining), np.argsort(by_path)

    plans, size, source = list[LayerPlan](), 0, place
    for layer, device in enumerate(devices):
        before, size = size, int((joins_at <= layer).sum())
        same = layer and size == before and device == devices[layer - 1] and plans[-1].joining is None
        if same and np.array_equal(node[layer], node[layer - 1]):
            plans.append(plans[-1])
            continue
        joining = torch.from_numpy(source[by_joining[before:size]]).to(device) if layer and size > before else None
        source = place[np.maximum.accumulate(np.where(joins_at <= layer, np.arange(len(live)), 0))]
        members, blocks, rows = np.arange(size), block_of[layer, batch[:size]], row_of[layer, batch[:size]]
        plans.append(
            LayerPlan(
                joining=joining,
                live=as_index(live, device),
                computed_by=as_index(source[unsorted], device),
                written=Route.of(members, live[batch[:size]], device),
                prompts={
                    block: Route.of(members[blocks == block], rows[blocks == block], device)
                    for block in np.unique(blocks).tolist()
                },
            )
        )
    return StepPlan(batch[:size], int((joins_at == 0).sum()), plans, source[unsorted])
