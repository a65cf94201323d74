"""Measuring what a single method costs on this device."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch

from visual_depth.engine.decode import DecodingBatch, Move
from visual_depth.engine.encoder import Prompt
from visual_depth.engine.prefill import Path, Prefilled, first_logits, prefill
from visual_depth.engine.vlm import VLM
from visual_depth.methods.method import Method, reads_tower
from visual_depth.spec.requests import Turn

Result = TypeVar("Result")
TIMED_STEPS = 4
# The fastest of a few repeats leaves out warming up, which is a small part of any work that takes this long.
TIMED_REPEATS, WARM_AFTER_MS = 2, 2000


@dataclass(frozen=True)
class DecoderCost:
    first_token_ms: float
    token_ms: float
    cache_bytes: int


@dataclass(frozen=True)
class Cost(DecoderCost):
    vision_ms: float
    """It comes before `first_token_ms`, which includes the method's own steps."""


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    """The result, and the milliseconds that it took."""
    _wait_for_gpus()
    start = time.perf_counter()
    result = work()
    _wait_for_gpus()
    return result, 1000 * (time.perf_counter() - start)


def _wait_for_gpus() -> None:
    for gpu in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        torch.cuda.synchronize(gpu)


@torch.inference_mode()
def measure_decoder(vlm: VLM, prompt: Prompt, method: Method) -> DecoderCost:
    def to_first_token() -> Prefilled:
        prefilled = prefill(vlm.decoder, [Path(prompt, method)])
        first_logits(vlm.decoder, prefilled)
        return prefilled

    prefilled, first_token_ms = timed(to_first_token)
    batch = DecodingBatch(vlm.decoder, prefilled, [0], TIMED_STEPS)
    steps = [timed(lambda: batch.advance([Move(0, 0, 0)]))[1] for _ in range(TIMED_STEPS)]
    return DecoderCost(first_token_ms, min(steps), prefilled.cache.nbytes)


@torch.inference_mode()
def measure(vlm: VLM, turn: Turn, methods: Iterable[Method]) -> dict[Method, Cost]:
    """Each setting alone, and past every cache. Those that give the tower the same work share its timing."""
    by_tower = defaultdict(list)
    for method in methods:
        by_tower[tuple(method.image_steps()), reads_tower(method, vlm.layers)].append(method)
    costs = {}
    for (image_steps, watched), alike in by_tower.items():
        inputs = vlm.chat(turn, image_steps)
        prompt = vlm.encoder(inputs, watched)
        vision_ms = _fastest_ms(partial(vlm.encoder.see, inputs, watched)) if turn.images else 0.0
        for method in alike:
            repeats = [measure_decoder(vlm, prompt, method) for _ in range(TIMED_REPEATS)]
            fastest = {key: min(vars(each)[key] for each in repeats) for key in vars(repeats[0])}
            costs[method] = Cost(**fastest, vision_ms=vision_ms)
    return costs


def _fastest_ms(work: Callable[[], object]) -> float:
    first = timed(work)[1]
    return first if first > WARM_AFTER_MS else min(first, *(timed(work)[1] for _ in range(TIMED_REPEATS)))
