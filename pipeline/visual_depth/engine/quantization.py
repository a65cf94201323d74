"""Four-bit weights, through bitsandbytes."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig

from visual_depth.families.family import Family


def nf4(family: Family, dtype: torch.dtype) -> Any:
    """QLoRA's settings, for the decoder's layers. The tower, the embeddings and the head keep their precision."""
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[rf"(?!model\.{family.decoder_attribute}\.layers\.).*"],
    )


def is_quantised(module_or_weight: Any) -> bool:
    return hasattr(module_or_weight, "quant_state")


def some_signs(weight: Any, count: int) -> torch.Tensor:
    """Of about `count` evenly spaced values. A byte holds two 4-bit codes, and NF4's code for zero is 7."""
    flat = weight.data.flatten().view(torch.uint8) if is_quantised(weight) else weight.data.flatten()
    sample = flat[:: max(1, len(flat) // count)]
    return ((sample >> 4).short() - 7 if is_quantised(weight) else sample).sign()


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """A checkpoint that is already quantised names a dtype of its own, which the self-check would not allow for."""
    for module in filter(is_quantised, model.modules()):
        module.compute_dtype = dtype
        # On some CPUs bitsandbytes repacks a weight at its first use, for a bfloat16 kernel that passes no gradient.
        module.support_avx512bf16_for_cpu = False
