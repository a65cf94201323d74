"""The fastest matrix product, attention and dropout for this CPU, in float32 and in bfloat16.

The choice follows from what the CPU reports and never from a timing, so a machine always rounds alike.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, scaled_dot_product_attention
from torch.overrides import wrap_torch_function
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# Under this many rows, reading the weights takes most of a product's time, and packed ones are read faster.
FEW_ROWS = 128
# oneDNN picks a packed layout for about this many rows. It serves any other number too.
TYPICAL_ROWS = 32
# In smaller layers, and over fewer patches, oneDNN's overhead outweighs its speed.
FEWEST_WEIGHTS, FEWEST_PATCHES = 1 << 16, 256
# The scores of so many queries stay in the CPU's cache between attention's two products.
QUERIES_AT_ONCE = 1024
# Between these sums, a query's shifted sigmoids do not underflow, and equal exponentials to bfloat16's precision.
# That holds if its largest score lies between about -17 and 45.
SCORE_SHIFT, SMALLEST_SUM, LARGEST_SUM = 52.0, 2.0**-100, 2.0**-9
# The int8 product takes signed weights, and inputs that are shifted to be unsigned.
LARGEST_WEIGHT, LARGEST_INPUT, ZERO_LEVEL = 63, 127, 128
# It keeps a row of zeros from being divided by zero.
SMALLEST_RANGE = 1e-12

# An activation that oneDNN applies to a product's result, by its name and its variant.
Activation = tuple[str, str]
NO_ACTIVATION: Activation = ("none", "")


@dataclass(frozen=True)
class Cpu:
    """The facts about a CPU that decide which kernels are fastest on it."""

    has_onednn: bool = False
    has_bfloat16: bool = False
    """Whether it multiplies bfloat16 natively. Torch's emulation takes eight times as long as float32."""
    has_avx512: bool = False
    """Without AVX-512, oneDNN's activations are slower than torch's."""
    is_amd: bool = False
    has_int8: bool = False
    """Whether oneDNN has a fast int8 product for it, as it has for every x86 CPU with AVX2."""

    @property
    def has_slow_blas(self) -> bool:
        """Whether torch's default kernels run at half speed or less, as MKL's do, which ignore AMD's AVX-512."""
        return self.has_onednn and self.is_amd and self.has_avx512


@cache
def this_cpu() -> Cpu:
    """Describes the CPU that this process runs on."""
    reported, has_onednn = torch.cpu.get_capabilities(), torch.backends.mkldnn.is_available()
    has_instructions = any(map(reported.get, ("avx512_bf16", "amx_bf16", "bf16")))
    return Cpu(
        has_onednn=has_onednn,
        has_bfloat16=has_onednn and has_instructions and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        has_avx512=has_onednn and bool(reported.get("avx512_f")),
        is_amd="AMD" in reported.get("cpu_name", ""),
        has_int8=has_onednn and bool(reported.get("avx2")),
    )


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which this CPU is fastest at multiplying values of `dtype`."""
    return dtype if this_cpu().has_bfloat16 else torch.float32


class Product:
    """A frozen linear layer, computed by the kernel that suits the CPU and the number of rows.

    It computes in `dtype`, and its result has the dtype of its input. If it `packs`, it keeps a copy of the weights in
    oneDNN's layout from the first time that this pays.
    """

    def __init__(self, layer: nn.Linear, dtype: torch.dtype, packs: bool) -> None:
        cpu, self._layer, self._dtype = this_cpu(), layer, dtype
        suits_onednn = cpu.has_onednn and layer.weight.numel() >= FEWEST_WEIGHTS
        self._packs = packs and suits_onednn
        self.fuses = suits_onednn and cpu.has_avx512
        """Whether `onednn` with an activation is faster than this product and torch's activation."""
        is_widened = self._packs and dtype != layer.weight.dtype
        self._always_onednn = is_widened or (suits_onednn and (dtype == torch.bfloat16 or cpu.has_slow_blas))
        self._few_rows = range(2, FEW_ROWS if self._packs else 0)
        self._splits = cpu.is_amd and suits_onednn and dtype == layer.weight.dtype == torch.float32

    def __call__(self, rows: Tensor) -> Tensor:
        count = rows.numel() // rows.shape[-1]
        if count == 1 and self._splits and not rows.requires_grad:
            return self._split_among_threads(rows)
        if not self._always_onednn and count not in self._few_rows:
            return linear(rows.to(self._dtype), *self._plain()).to(rows.dtype)
        return _Differentiable.apply(rows, self) if rows.requires_grad else self.onednn(rows)

    def _split_among_threads(self, row: Tensor) -> Tensor:
        """Multiplies one row at the speed of the memory. On AMD's CPUs, MKL would read the weights on one thread."""
        weight, bias = self._layer.weight, self._layer.bias
        parts = math.gcd(weight.shape[0], torch.get_num_threads())
        # With the row on the right, as a column, this takes four times as long.
        result = torch.bmm(row.reshape(1, 1, -1).expand(parts, 1, -1), weight.view(parts, -1, weight.shape[1]).mT)
        result = result.view(*row.shape[:-1], -1)
        return result if bias is None else result.add_(bias)

    def onednn(self, rows: Tensor, activation: Activation = NO_ACTIVATION) -> Tensor:
        """Returns the layer's output after `activation`, with no gradient."""
        return _onednn(rows, *(self._packed if self._packs else self._plain()), activation)

    def backward(self, gradient: Tensor) -> Tensor:
        """Returns the gradient of the layer's input, given that of its output."""
        weight, _ = self._plain()
        if self._dtype == torch.float32 and this_cpu().has_slow_blas:
            return _onednn(gradient, weight.T, None)
        return (gradient.to(self._dtype) @ weight).to(gradient.dtype)

    def _plain(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._layer.weight, self._layer.bias
        return weight.to(self._dtype), None if bias is None else bias.to(self._dtype)

    @cached_property
    def _packed(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self._plain()
        return torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS), bias


class _Differentiable(torch.autograd.Function):
    """Passes a gradient through oneDNN's product, which has no backward pass of its own."""

    @staticmethod
    def forward(context: Any, rows: Tensor, product: Product) -> Tensor:
        context.product = product
        return product.onednn(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.product.backward(gradient), None


class Int8Product:
    """A frozen linear layer that multiplies in int8, with a scale for each row of its weights and of its input.

    Without VNNI, a CPU adds each pair of products in 16 bits, which 8-bit factors can overflow. So the weights have 7
    bits, on every CPU, and a stored reply does not depend on which one gave it.
    """

    def __init__(self, layer: nn.Linear) -> None:
        weight = layer.weight.float()
        self._scales = weight.abs().amax(1).clamp(min=SMALLEST_RANGE) / LARGEST_WEIGHT
        self._zeros = torch.zeros(len(weight), dtype=torch.long)
        self._packed = torch.ops.onednn.qlinear_prepack((weight / self._scales[:, None]).round().to(torch.int8), None)
        self._bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.float()

    def __call__(self, rows: Tensor) -> Tensor:
        flat = rows.reshape(-1, rows.shape[-1])
        scales = torch.maximum(flat.amax(1), -flat.amin(1)).float().clamp_(min=SMALLEST_RANGE)[:, None] / LARGEST_INPUT
        # The conversion truncates, so the half rounds to the nearest level.
        levels = (flat / scales).add_(ZERO_LEVEL + 0.5).to(torch.uint8)
        if (padding := padded_count(len(flat)) - len(flat)) and not is_in_torch_dispatch_mode():
            levels = pad(levels, (0, 0, 0, padding))
        result = torch.ops.onednn.qlinear_pointwise.default(
            levels,
            1.0,
            ZERO_LEVEL,
            self._packed,
            self._scales,
            self._zeros,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )[: len(flat)]
        return torch.addcmul(self._bias, result, scales, out=result).to(rows.dtype).view(*rows.shape[:-1], -1)


class Dropout(nn.Dropout):
    """A dropout layer whose mask comes from NumPy on a CPU, where torch's takes a quarter of a forward pass."""

    def forward(self, rows: Tensor) -> Tensor:
        if not (self.training and rows.is_cpu):
            return super().forward(rows)
        # Torch's generator gives the seed, so that a layer that is computed again draws the same mask.
        words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-rows.numel() // 4))
        levels, dropped = words.view(np.uint16)[: rows.numel()], min(round(self.p * 2**16), 2**16 - 1)
        mask = np.multiply(levels >= dropped, 1 / (1 - dropped / 2**16), dtype=np.float32)
        return rows * torch.from_numpy(mask).view(rows.shape).to(rows.dtype)


def padded_count(rows: int) -> int:
    """Rounds a number of rows up by at most an eighth, so that only 72 numbers up to 1,024 remain.

    oneDNN compiles a kernel for each shape, which takes as long as a product, and keeps most of a megabyte for it.
    """
    return rows + -rows % min(32, 1 << max(0, rows.bit_length() - 4))


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation = NO_ACTIVATION) -> Tensor:
    count, (name, variant) = rows.shape[:-1].numel(), activation
    given = rows if rows.dtype == weight.dtype else rows.to(weight.dtype)
    # A counter of FLOPs is a dispatch mode, and must not see the padding.
    if is_padded := (padding := padded_count(count) - count) and not is_in_torch_dispatch_mode():
        given = pad(given.reshape(count, -1), (0, 0, 0, padding))
    result = torch.ops.mkldnn._linear_pointwise.default(given, weight, bias, name, [], variant)
    result = result[:count].view(*rows.shape[:-1], -1) if is_padded else result
    return result if result.dtype == rows.dtype else result.to(rows.dtype)


@wrap_torch_function(lambda query, *_, **__: (query,))
def tile_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, *, scale: float) -> Tensor:
    """Returns the attention of each tile's patches over each other, as `scaled_dot_product_attention` does.

    The inputs are [tiles, heads, patches, head width], and `bias` is [1, 1, 1, patches].
    """
    dtype = query.dtype
    if not query.is_cpu or dtype == torch.float16 or query.requires_grad:
        return scaled_dot_product_attention(query, key, value, bias, scale=scale)
    query, key, value = (part.to(computed_in(dtype)) for part in (query, key, value))
    bias = None if bias is None else bias.to(query.dtype)
    if not this_cpu().has_slow_blas or query.shape[2] < FEWEST_PATCHES:
        return scaled_dot_product_attention(query, key, value, bias, scale=scale).to(dtype)

    # Torch's fused kernel multiplies through MKL, so here two products through oneDNN are several times as fast.
    attend = _in_bfloat16 if query.dtype == torch.bfloat16 else _with_softmax
    output = query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)  # The next product reads it so.
    query, key, value = (part.contiguous() for part in (query * scale, key, value))
    bias = None if bias is None else bias.flatten()
    for head in np.ndindex(query.shape[:2]):
        for start in range(0, query.shape[2], QUERIES_AT_ONCE):
            place = *head, slice(start, start + QUERIES_AT_ONCE)
            output[place] = attend(query[place], key[head], value[head], bias)
    return output.to(dtype)


def _with_softmax(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """Attends with one head, whose keys and values stand as the weights of two linear layers."""
    return _onednn(_onednn(queries, keys, bias).softmax(-1), values.T.contiguous(), None)


def _in_bfloat16(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """Attends with one head, and exponentiates the scores inside their product, before they are rounded.

    oneDNN can fuse a sigmoid but no exponential. Far below zero the two are equal, and softmax ignores a shift.
    """
    shift = torch.full((len(keys),), -SCORE_SHIFT)
    weights = _onednn(queries, keys, shift if bias is None else shift + bias, ("sigmoid", ""))
    sums = weights.sum(-1, keepdim=True)
    least, most = sums.aminmax()
    if not SMALLEST_SUM < float(least) <= float(most) < LARGEST_SUM:
        return _with_softmax(queries, keys, values, bias)
    return (weights @ values).div_(sums)
