"""Faster float32 linear layers on the CPU, through oneDNN and weights kept in its own layout."""

from functools import cached_property
from typing import Any

import psutil
import torch
from torch import Tensor, nn

# oneDNN picks the layout for a batch of about this many rows; it serves any other too.
TYPICAL_ROWS = 32
# In smaller layers the kernel's overhead outweighs its speed.
FEWEST_WEIGHTS = 1 << 16


class _PackedForward:
    def __init__(self, linear: nn.Linear, fewest_rows: int) -> None:
        self._linear = linear
        self._fewest_values = fewest_rows * linear.in_features

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._linear.weight, TYPICAL_ROWS)

    def __call__(self, rows: Tensor) -> Tensor:
        # Only the engine runs in inference mode. Training and the stock model keep torch's own kernel.
        if torch.is_inference_mode_enabled() and rows.numel() >= self._fewest_values:
            return torch.ops.mkldnn._linear_pointwise(rows, self._packed, self._linear.bias, "none", [], "")
        return nn.Linear.forward(self._linear, rows)


def pack_linear_layers(model: Any) -> None:
    """Costs a second copy of the weights, so it is skipped when memory is short."""
    suits = model.device.type == "cpu" and model.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    if suits and 2 * model.get_memory_footprint() < psutil.virtual_memory().available:
        # For a single row torch's own kernel, which is Intel's, is the faster one on Intel's CPUs.
        fewest_rows = 2 if "Intel" in torch.cpu.get_capabilities().get("cpu_name", "") else 1
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.numel() >= FEWEST_WEIGHTS:
                module.forward = _PackedForward(module, fewest_rows)  # type: ignore[method-assign, assignment]
