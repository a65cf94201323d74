"""The hook through which stock decoder layers attend our way, and the two kernels that we attend with."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "visual_depth"
# Finite in float16, so that a part whose keys are all hidden gets no weight instead of NaN.
HIDDEN = -3e4
# The CUDA kernel wants each row of a bias to start at a multiple of this.
ALIGNMENT = 16

# (query, key, value, scale) -> [rows, tokens, heads, head width]
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class KeysValues(NamedTuple):
    """A layer's keys and values, each [rows, key heads, tokens, head width]."""

    keys: Tensor
    values: Tensor


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, attend: Attend | None = None, **kwargs: Any
) -> tuple[Tensor, None]:
    if attend is None:  # The model was called the usual way, and behaves the usual way.
        return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)
    if key.dtype == value.dtype:
        return attend(query, key, value, kwargs["scaling"]), None
    # The rotation has widened the queries and keys to the residual stream's dtype.
    return attend(query, key, value.to(key.dtype), kwargs["scaling"]).to(value.dtype), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


def without_cudnn() -> AbstractContextManager[Any]:
    """Turns off cuDNN's attention, which torch prefers on recent GPUs. It plans anew for each shape, and ours vary."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend_whole(query: Tensor, block: KeysValues, visible: Tensor | None, scale: float) -> Tensor:
    """Attends over all keys. Without a mask it is causal: rows are padded on the right, where no real token looks."""
    keys, values = block
    if visible is not None:  # The CUDA kernel that takes a mask does not share keys among heads.
        keys, values = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in block)
        visible = visible[:, None].to(query.device)
    with without_cudnn():
        return torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, visible, is_causal=visible is None, scale=scale, enable_gqa=visible is None
        )


def attend_partly(query: Tensor, block: KeysValues, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Attends over some of a row's keys, and also returns the log-sum-exp that lets such parts be joined exactly.

    These are the fused kernels behind `scaled_dot_product_attention`, which drops that second result.
    """
    if bias is not None:
        bias = bias[:, None, None, : block.keys.shape[2]]
    if not query.is_cuda:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, *block, attn_mask=bias, scale=scale)
    if bias is not None:
        bias = bias.expand(*query.shape[:3], -1)
    output, log_sum, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, *block, bias, True, scale=scale
    )
    return output, log_sum[..., : query.shape[2]]


def bias_hiding(hidden: Tensor, keys: Tensor) -> Tensor:
    """Returns a bias for `attend_partly` that hides the keys marked in booleans of [rows, tokens].

    It is made on the keys' own device and keeps its aligned width until the call: a narrowed view would lose its stride
    when copied or indexed.
    """
    aligned = torch.nn.functional.pad(hidden.to(keys.device), (0, -hidden.shape[1] % ALIGNMENT))
    return keys.new_zeros(aligned.shape).masked_fill_(aligned, HIDDEN)
