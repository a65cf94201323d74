"""The hook through which stock decoder layers attend our way, and the two kernels that we attend with."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "visual_depth"

# (query, key, value, scale) -> [rows, tokens, heads, head width]
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class KeysValues(NamedTuple):
    """Each [rows, key heads, tokens, head width]."""

    keys: Tensor
    values: Tensor


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    attend: Attend | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if attend is None:  # The model was called the usual way, and behaves the usual way.
        return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)
    return attend(query, key, value, kwargs["scaling"]), None


AttentionInterface.register(IMPLEMENTATION, _dispatch)
AttentionMaskInterface.register(IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Rows are padded on the right, where no real token looks, so there is no mask to build."""
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    ).transpose(1, 2)


def attend_partly(query: Tensor, block: KeysValues, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Attention over some of a row's keys, with the log-sum-exp that lets such parts be joined exactly.

    These are the fused kernels behind `scaled_dot_product_attention`, which drops that second result.
    """
    if not query.is_cuda:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, *block, attn_mask=bias, scale=scale)
    if bias is not None:
        bias = bias.expand(*query.shape[:3], -1)
    output, log_sum, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, *block, bias, True, scale=scale
    )
    return output, log_sum[..., : query.shape[2]]


def padding_bias(lengths: list[int], like: Tensor) -> Tensor | None:
    """Hides each row's padding from `attend_partly`: [rows, 1, 1, tokens], or None if there is none."""
    tokens = like.shape[2]
    if min(lengths) == tokens:
        return None
    aligned = -(-tokens // 16) * 16  # The CUDA kernel wants aligned rows.
    padding = torch.arange(aligned) >= torch.tensor(lengths)[:, None]
    bias = like.new_zeros(padding.shape).masked_fill_(padding.to(like.device), -torch.inf)
    return bias[:, None, None, :tokens]
