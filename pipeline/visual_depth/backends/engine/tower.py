"""Steps in the vision tower, whose stock layers run under our loop.

The tower's own forward pass still embeds, norms and projects. Only each layer's is replaced, by one that runs on the
patches that are present and hands back the whole grid.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AttentionInterface

from visual_depth.backends.engine.attention import ALIGNMENT, without_cudnn
from visual_depth.backends.engine.guard import guarded_patches
from visual_depth.backends.engine.kernels import tile_attention
from visual_depth.backends.engine.tuning import tuned
from visual_depth.errors import InputError
from visual_depth.families.towers import Tile, Tower
from visual_depth.methods.method import TowerStep
from visual_depth.methods.patches import Patches, SeenInTower

IMPLEMENTATION = "visual_depth_tower"
Steps = tuple[TowerStep, ...]
# The state after so many layers, and the steps that led to it.
Point = tuple[int, Steps]
# Is told each attention module as it runs, and how to get each tile's queries, keys and scale.
AttentionHook = Callable[[Any, Callable[[], Iterable[tuple[Tensor, Tensor, float]]]], object]

_call: ContextVar["_Call"] = ContextVar("call")


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    return _call.get().attend(module, query, key, value, scaling), None


AttentionInterface.register(IMPLEMENTATION, _attend)


class _Saved(NamedTuple):
    patches: list[Patches]
    grid: Tensor
    flops: int


class SharedStates:
    """The tower's states for one image that several settings have in common, saved where their steps first differ."""

    def __init__(self, settings: Iterable[Steps], layers: int) -> None:
        self.saved: dict[tuple[int, Point], _Saved] = {}
        """The saved states, by the number of the tower's call and the steps that led to them."""
        self._forks: dict[Steps, set[int]] = defaultdict(set)
        for pair in combinations(set(settings), 2):
            alike = (state for state in range(layers) if _point(pair[0], state) == _point(pair[1], state))
            for each in pair if (state := max(alike, default=0)) else ():
                self._forks[each].add(state)

    def forks(self, steps: Steps) -> set[int]:
        """Returns the last state that a setting shares with each of the others."""
        return self._forks[steps]


def _point(steps: Steps, state: int) -> Point:
    return state, tuple(step for step in steps if step.after <= state)


@dataclass
class TowerLoop:
    """Takes `steps` in every call of a model's tower while it is `installed`."""

    tower: Tower
    steps: Steps
    image_processor: Any
    shared: SharedStates | None = None
    flops_so_far: Callable[[], int] = int
    on_attention: AttentionHook | None = None
    reused_flops: int = 0
    """The FLOPs of the layers that were reused from another setting."""
    dropped: list[Tensor] | None = None
    """A list that collects each tile's dropped patches, or None if they are not wanted."""
    calls: int = 0

    def __post_init__(self) -> None:
        if not self.tower.is_known:
            raise InputError(f"steps cannot be taken in a tower of {type(self.tower.layers[0]).__name__}s")
        for step in (step for step in self.steps if step.after > len(self.tower.layers)):
            raise InputError(f"{step} is outside this model's tower, which has {len(self.tower.layers)} layers")

    @contextmanager
    def installed(self) -> Iterator[None]:
        tower = self.tower
        config = copy(tower.attention(0).config)
        config._attn_implementation = IMPLEMENTATION
        with ExitStack() as patches:
            patches.enter_context(patch.object(tower.module, "forward", partial(self._forward, tower.module.forward)))
            for index, layer in enumerate(tower.layers):
                patches.enter_context(patch.object(tower.attention(index), "config", config))
                patches.enter_context(patch.object(layer, "forward", partial(_layer, index)))
            yield

    def _forward(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(type(self.tower.module).forward).bind(None, *args, **kwargs).arguments
        token = _call.set(call := _Call(self, given, self.calls))
        self.calls += 1
        try:
            with nullcontext() if torch.is_grad_enabled() else tuned():
                output = stock(*args, **kwargs)
        finally:
            _call.reset(token)
        if self.dropped is not None:
            self.dropped += [each.dropped for each in call.patches]
        return output


def _layer(index: int, hidden_states: Tensor, *_: Any, position_embeddings: Sequence[Tensor] = (), **__: Any) -> Tensor:
    return _call.get().layer(index, hidden_states, position_embeddings)


@dataclass
class _Call:
    """One call of the tower. Its tiles lie end to end for the linear parts, and attend one by one."""

    loop: TowerLoop
    given: Mapping[str, Any]
    number: int
    tiles: list[Tile] = field(default_factory=list)
    patches: list[Patches] = field(default_factory=list)

    def layer(self, index: int, grid: Tensor, rotary: Sequence[Tensor]) -> Tensor:
        loop, state = self.loop, index + 1
        if not index:
            self._begin(grid)
        if state <= self._resumed:
            saved = self._saved.get(self._key(state))
            return saved.grid if saved else grid
        self._run(index, rotary)
        if loop.on_attention or state in (*loop.tower.tapped, len(loop.tower.layers)):  # No other grid is ever read.
            grid = torch.cat([each.states[each.owner] for each in self.patches]).view_as(grid)
        if state in self._forks or (state in loop.tower.tapped and state < max(self._forks, default=0)):
            flops = loop.flops_so_far() + loop.reused_flops - self._flops_before
            self._saved[self._key(state)] = _Saved(self.patches, grid, flops)
        return grid

    def _key(self, state: int) -> tuple[int, Point]:
        return self.number, _point(self.loop.steps, state)

    def _begin(self, grid: Tensor) -> None:
        loop, states = self.loop, grid.flatten(0, -2)
        try:
            self.tiles = loop.tower.tiles(self.given, len(states))
        except ValueError as error:
            raise InputError(f"steps cannot be taken in this tower: {error}") from None
        self._saved, self._forks = (loop.shared.saved, loop.shared.forks(loop.steps)) if loop.shared else ({}, set())
        self._flops_before = loop.flops_so_far() + loop.reused_flops
        # A layer whose attention is recorded has to run.
        self._resumed = max(
            (each for each in self._forks if self._key(each) in self._saved and not loop.on_attention), default=0
        )
        if self._resumed:
            self.patches, _, flops = self._saved[self._key(self._resumed)]
            loop.reused_flops += flops
            return
        for tile, own in zip(self.tiles, states.split([len(tile.cell) for tile in self.tiles]), strict=True):
            order = torch.arange(len(own))
            whole = Patches(own, torch.ones(len(own)), tile.cell, tile.window, order, order, order < 0)
            self.patches.append(self._stepped(whole, _Seen(loop, tile, 0, order)))

    def _run(self, index: int, rotary: Sequence[Tensor]) -> None:
        loop, tower, lengths = self.loop, self.loop.tower, list(map(len, self.patches))
        starts = torch.tensor([0, *(len(tile.cell) for tile in self.tiles)]).cumsum(0)
        rows = torch.cat([each.order + start for each, start in zip(self.patches, starts, strict=False)])
        # The layer's own forward pass is bypassed, and with it the hook that would move its inputs to its GPU.
        device, self._windowed = tower.device(index), tower.has_windows(index)
        rotary = [part.flatten(0, -2)[rows].to(device) for part in rotary]
        states = _joined([each.states for each in self.patches]).to(device)
        states = states + tower.attend(index, states, rotary)
        self._hold(states)
        if any(step.acts_at(index + 1) for step in loop.steps):
            keys = tower.unrotated(self._keys.mean(0, dtype=torch.float32), rotary).split(lengths)
            self.patches = [
                self._stepped(each, _Seen(loop, tile, index + 1, each.order, own))
                for each, tile, own in zip(self.patches, self.tiles, keys, strict=True)
            ]
            states = _joined([each.states for each in self.patches])
        self._hold(states + tower.feed(index, states))

    def _hold(self, states: Tensor) -> None:
        """Gives each tile its part of the `states` of all."""
        parts = states.split(list(map(len, self.patches)))
        self.patches = [each.replace(states=own) for each, own in zip(self.patches, parts, strict=True)]

    def _stepped(self, patches: Patches, seen: "_Seen") -> Patches:
        for step in (step for step in self.loop.steps if step.acts_at(seen.after)):
            patches = guarded_patches(step, patches, seen.of(patches))
            if (patches.window.diff() < 0).any():
                patches = patches.rows(patches.window.argsort(stable=True))
        return patches

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Attends within each tile or window. Each input is [1, heads, patches of all tiles, head width]."""
        self._keys, lengths = key[0], list(map(len, self.patches))
        if self.loop.on_attention:  # A patch that has left is recorded as a copy of its owner.
            tiles = zip(self.patches, query[0].split(lengths, 1), key[0].split(lengths, 1), strict=True)
            self.loop.on_attention(
                module, lambda: ((asks[:, own.owner], keys[:, own.owner], scale) for own, asks, keys in tiles)
            )
        if self._windowed:
            lengths = torch.cat(
                [each.window.unique_consecutive(return_counts=True)[1] for each in self.patches]
            ).tolist()
        sizes = torch.cat([each.size for each in self.patches]).split(lengths)
        parts = zip(*(each.split(lengths, 2) for each in (query, key, value)), sizes, strict=True)
        with without_cudnn():
            attended = [tile_attention(q, k, v, _bias(size, key), scale=scale) for q, k, v, size in parts]
        return torch.cat([each.transpose(1, 2) for each in attended], 1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates tensors, and returns a single one without copying it."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _bias(sizes: Tensor, keys: Tensor) -> Tensor | None:
    """Returns the attention bias by which a merged patch counts for all the patches that it stands for."""
    if (sizes == 1).all():
        return None
    return torch.nn.functional.pad(sizes.log(), (0, -len(sizes) % ALIGNMENT)).to(keys)[None, None, None, : len(sizes)]


@dataclass(frozen=True)
class _Seen(SeenInTower):
    """The engine's answers to what a tower step asks about one tile."""

    _loop: TowerLoop
    _tile: Tile
    _after: int
    _attended: Tensor
    """The `order` of the patches that have `_keys`."""
    _keys: Tensor | None = None
    _present: Tensor | None = None

    def of(self, patches: Patches) -> "_Seen":
        return _Seen(self._loop, self._tile, self._after, self._attended, self._keys, patches.order)

    @property
    def after(self) -> int:
        return self._after

    @property
    def layers(self) -> int:
        return len(self._loop.tower.layers)

    @property
    def block(self) -> int:
        return self._loop.tower.block

    def pixels(self) -> Tensor:
        pixels, processor = self._tile.pixels.float(), self._loop.image_processor
        if processor.do_normalize:
            mean, deviation = (
                pixels.new_tensor(each).view(-1, 1) for each in (processor.image_mean, processor.image_std)
            )
            pixels = pixels * deviation + mean
        levels = (pixels / (processor.rescale_factor if processor.do_rescale else 1)).round_().clamp_(0, 255).byte()
        return torch.nn.functional.pad(levels.flatten(1), (0, 0, len(self._tile.cell) - len(levels), 0))[self._present]

    def keys(self) -> Tensor:
        if self._keys is None:
            raise ValueError("no layer has attended yet, so there are no keys to read")
        places = torch.zeros_like(self._tile.window).index_put_((self._attended,), torch.arange(len(self._keys)))
        return self._keys[places[self._present]]
