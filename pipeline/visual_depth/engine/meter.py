"""Measuring what a single method costs on this device."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from visual_depth.engine.decode import DecodingBatch, Move
from visual_depth.engine.encoder import Prompt
from visual_depth.engine.prefill import Path, Prefilled, first_logits, prefill
from visual_depth.engine.vlm import VLM
from visual_depth.methods.method import Method

Result = TypeVar("Result")
TIMED_STEPS = 4


@dataclass(frozen=True)
class DecoderCost:
    first_token_ms: float
    token_ms: float
    cache_bytes: int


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


def count_flops(work: Callable[[], object]) -> int:
    """By torch's counter, which is told here about the two CPU kernels that it does not know."""
    formulas: dict[Any, Any] = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    if torch.backends.mkldnn.is_available():
        formulas[torch.ops.mkldnn._linear_pointwise] = _linear_flops
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        work()
    return counter.get_total_flops()


def _attention_flops(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * query.numel() * key[2]


def _linear_flops(rows: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * rows.numel() * weight[0]
