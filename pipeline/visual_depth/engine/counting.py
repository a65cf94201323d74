"""Counting the floating-point operations of the products that torch runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


def count_flops(work: Callable[[], object]) -> int:
    with flop_counter() as counter:
        work()
    return counter.get_total_flops()


def flop_counter() -> FlopCounterMode:
    """Torch's counter, which is told here about the kernels that it does not know."""
    formulas: dict[Any, Any] = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
        torch.ops.aten._grouped_mm: _expert_flops,
    }
    if torch.backends.mkldnn.is_available():
        formulas[torch.ops.mkldnn._linear_pointwise] = _linear_flops
    return FlopCounterMode(display=False, custom_mapping=formulas)


def _attention_flops(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * query.numel() * key[2]


def _linear_flops(rows: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * rows.numel() * weight[0]


def _expert_flops(rows: torch.Size, weights: torch.Size, *_: Any, **__: Any) -> int:
    """Each row meets one of the [experts, inputs, outputs] weights."""
    return 2 * rows.numel() * weights[-1]
