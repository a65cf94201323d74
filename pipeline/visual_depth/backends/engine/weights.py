"""Reading a checkpoint's weights, and holding them in four bits."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from visual_depth.errors import InputError
from visual_depth.families.family import Family

# A mark in the names of the weights that found no place, and what it says of the checkpoint.
CAUSES = {
    ".lora_": "it holds an adapter that was not merged. Name the folder that peft's save_pretrained writes, with its "
    "adapter_config.json, or save the model after merge_and_unload()",
    "._orig_mod.": "it was saved from a compiled model, so its names have '_orig_mod.' in them. Save model._orig_mod",
    ".module.": "it was saved from a data-parallel wrapper, so its names begin with 'module.'. Save model.module",
    ".mm_projector.": "it has the original LLaVA layout. Use a converted checkpoint, such as those of llava-hf",
}
LEFT_OVER = (
    "its config.json is of a smaller model, or it was trained with parts that the class lacks. If replies do not need "
    "them, as with a value head, load it with from_pretrained and save it with save_pretrained, which drops them"
)


def read_weights(folder: Path, source: str, **options: Any) -> Any:
    """Loads a model, and refuses missing, misshapen or unused weights, with which transformers would run another."""
    try:
        model, report = AutoModelForImageTextToText.from_pretrained(
            folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    except SafetensorError as error:
        raise InputError(f"model '{source}' has a damaged weight file, perhaps copied in part: {error}") from None
    if fault := _fault(report):
        raise InputError(f"model '{source}' {fault}")
    return model


def some_of(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def _fault(report: Mapping[str, Any]) -> str | None:
    missing, unused = report["missing_keys"], report["unexpected_keys"]
    if misshapen := report["mismatched_keys"]:
        name, stored, expected = min(misshapen)
        return (
            f"has weights of the wrong shape: {name} is {list(stored)}, and its config.json implies {list(expected)}. "
            "Likely cause: the config is another model's, or tokens were added after it was written"
        )
    causes = [cause for mark, cause in CAUSES.items() if any(mark in f".{name}" for name in unused)]
    if unused and not missing:
        return (
            f"has weights that its class would leave unused: {some_of(unused)}. Likely cause: {(*causes, LEFT_OVER)[0]}"
        )
    if not missing:
        return None
    other = f"it names its weights in another way, such as {min(unused)}" if unused else "only part of it was saved"
    return f"lacks weights, which would be random: {some_of(missing)}. Likely cause: {causes[0] if causes else other}"


def nf4(family: Family, dtype: torch.dtype) -> Any:
    """Returns QLoRA's settings for the decoder's layers.

    The tower, the embeddings and the head keep their precision.
    """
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
    """Returns the signs of about `count` evenly spaced weights. A byte holds two 4-bit codes, and NF4's zero is 7."""
    flat = weight.data.flatten().view(torch.uint8) if is_quantised(weight) else weight.data.flatten()
    sample = flat[:: max(1, len(flat) // count)]
    return ((sample >> 4).short() - 7 if is_quantised(weight) else sample).sign()


def compute_in(model: Any, dtype: torch.dtype) -> None:
    """Makes 4-bit layers compute in `dtype`.

    A quantised checkpoint names a dtype that the self-check does not allow for.
    """
    for module in filter(is_quantised, model.modules()):
        module.compute_dtype = dtype
        # On some CPUs bitsandbytes repacks a weight at its first use, for a bfloat16 kernel that passes no gradient.
        module.support_avx512bf16_for_cpu = False
