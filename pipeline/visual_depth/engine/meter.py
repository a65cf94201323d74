"""Measuring what a single method costs on this device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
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


def measure(vlm: VLM, turn: Turn, method: Method) -> Cost:
    """One setting alone, with the tower really run. The fastest of a few calls leaves out warming up."""
    inputs = vlm.chat(turn, method.image_steps())
    watched = reads_tower(method, vlm.layers)
    prompt = vlm.encoder(inputs, watched)
    vision_ms = timed(lambda: vlm.encoder.see(inputs, watched))[1] if turn.images else 0.0
    return Cost(**vars(measure_decoder(vlm, prompt, method)), vision_ms=vision_ms)
