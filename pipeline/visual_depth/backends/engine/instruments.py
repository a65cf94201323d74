"""Counting the operations that torch runs, timing them, and noticing an overflow."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from visual_depth.errors import InputError
from visual_depth.store.identity import dtype_name


def count_flops(work: Callable[[], object]) -> int:
    with flop_counter() as counter:
        work()
    return counter.get_total_flops()


def flop_counter() -> FlopCounterMode:
    """Returns torch's FLOP counter, with formulas for the kernels that it does not know."""
    formulas: dict[Any, Any] = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
        torch.ops.aten._grouped_mm: _expert_flops,
    }
    if torch.backends.mkldnn.is_available():
        formulas[torch.ops.mkldnn._linear_pointwise] = _linear_flops
        formulas[torch.ops.onednn.qlinear_pointwise] = _int8_flops
    # bitsandbytes defines its kernels when it is imported.
    for name in ("gemm_4bit", "gemv_4bit"):
        if hasattr(torch.ops.bitsandbytes, name):
            formulas[getattr(torch.ops.bitsandbytes, name)] = _4_bit_flops
    return FlopCounterMode(display=False, custom_mapping=formulas)


def _attention_flops(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * query.numel() * key[2]


def _linear_flops(rows: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * rows.numel() * weight[0]


def _int8_flops(rows: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
    return 2 * rows.numel() * out_shape[-1]


def _4_bit_flops(rows: torch.Size, packed: torch.Size, weight: list[int], *_: Any, **__: Any) -> int:
    return 2 * rows.numel() * weight[0]


def _expert_flops(rows: torch.Size, weights: torch.Size, *_: Any, **__: Any) -> int:
    """Counts a grouped product, in which each row meets one of the [experts, inputs, outputs] weights."""
    return 2 * rows.numel() * weights[-1]


def check_finite(values: Tensor, what: str) -> None:
    """Raises an error for values that are not finite, which would give empty or constant replies that look like
    results.
    """
    if not values.isfinite().all():
        dtype = dtype_name(values.dtype)
        advice = (
            "this model overflows float16, so set its `dtype` to bfloat16 or float32"
            if dtype == "float16"
            else "the weights of the model or its adapter may be damaged"
        )
        raise InputError(f"{what} are not finite in {dtype}: {advice}")


Result = TypeVar("Result")


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    """Runs `work`, and returns its result and the milliseconds that it took."""
    wait_for_gpus()
    start = time.perf_counter()
    result = work()
    wait_for_gpus()
    return result, 1000 * (time.perf_counter() - start)


def wait_for_gpus() -> None:
    """Returns once every GPU has finished what it was given."""
    for gpu in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        torch.cuda.synchronize(gpu)
