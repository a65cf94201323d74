"""Timing a local model's whole replies, through the very code that answers where a setting is deployed."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from visual_depth.backends.backend import Disturbed, Timing
from visual_depth.backends.cascade import answered, timed_passes
from visual_depth.backends.contention import undisturbed
from visual_depth.backends.engine.instruments import timed, wait_for_gpus
from visual_depth.backends.hooks import uncached
from visual_depth.methods.method import Method
from visual_depth.requests import Request

if TYPE_CHECKING:
    from visual_depth.backends.local import LocalModel

# The tower's output for a key of the vision cache, and the milliseconds that it took.
TowerPasses = dict[str, tuple[Tensor, float]]


def time_replies(model: "LocalModel", request: Request, methods: Iterable[Method]) -> dict[Method, Timing]:
    """Times one whole reply under each setting. If other work holds some cores, it starts again on half the threads."""
    methods, usual = list(methods), torch.get_num_threads()
    threads = usual if model.model.device.type == "cpu" else 1
    try:
        while threads > 1:
            with suppress(Disturbed):
                return _round(model, request, methods, threads)
            torch.set_num_threads(threads := threads // 2)
        return _round(model, request, methods, 1)
    finally:
        torch.set_num_threads(usual)


def time_batch(model: "LocalModel", requests: Sequence[Request]) -> dict[Request, Timing]:
    """Times the requests as one batch, with nothing from a cache, and as if no two showed the same image."""
    threads = torch.get_num_threads() if model.model.device.type == "cpu" else 1
    with model.hooks.changed(vision_cache=uncached, shares_images=False, counts_flops=False):
        replies, spent = undisturbed(lambda: timed(lambda: answered(model.answer, requests, model.layers)), threads)
    return {request: Timing(reply, spent) for request, reply in zip(requests, replies, strict=True)}


def _round(model: "LocalModel", request: Request, methods: list[Method], threads: int) -> dict[Method, Timing]:
    """Times each setting once. Those that give the tower the same work share one timing of it, and so its noise."""
    shared: TowerPasses = {}

    def time_pass(one: Request) -> Timing:
        timing, passes = undisturbed(lambda: _Stopwatch(dict(shared)).time(model, one), threads)
        shared.update(passes)
        return timing

    timings = {method: timed_passes(time_pass, replace(request, method=method), model.layers) for method in methods}
    return {method: replace(timing, threads=threads) for method, timing in timings.items()}


@dataclass
class _Stopwatch:
    """Times one pass of one request, and notes the tower's part in it and when its first token came."""

    passes: TowerPasses
    """The tower's passes that have been timed in this round."""
    used: dict[str, float] = field(default_factory=dict)
    skipped_ms: float = 0
    first_token_at: float = 0

    def time(self, model: "LocalModel", request: Request) -> tuple[Timing, TowerPasses]:
        with model.hooks.changed(vision_cache=self._tower, counts_flops=False, on_first_token=self._first_token):
            (batch,), spent = timed(lambda: list(model.answer([request])))
        decode_ms = 1000 * (time.perf_counter() - self.first_token_at)
        return Timing(batch[request], spent + self.skipped_ms, sum(self.used.values()), decode_ms), self.passes

    def _tower(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self.passes:
            self.passes[key] = timed(compute)
        elif key not in self.used:
            self.skipped_ms += self.passes[key][1]
        features, self.used[key] = self.passes[key]
        return features

    def _first_token(self) -> None:
        wait_for_gpus()
        self.first_token_at = time.perf_counter()
