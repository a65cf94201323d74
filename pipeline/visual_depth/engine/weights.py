"""Reading a checkpoint's weights. Transformers would fill those that are missing or misshapen with random numbers."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoModelForImageTextToText

from visual_depth.errors import InputError

# A mark in the names of the weights that found no place, and what it says of the checkpoint.
CAUSES = {
    ".lora_": "it holds an adapter that was not merged. Name the folder that peft's save_pretrained writes, with its "
    "adapter_config.json, or save the model after merge_and_unload()",
    "._orig_mod.": "it was saved from a compiled model, so its names have '_orig_mod.' in them. Save model._orig_mod",
    ".module.": "it was saved from a data-parallel wrapper, so its names begin with 'module.'. Save model.module",
    ".mm_projector.": "it has the original LLaVA layout. Use a converted checkpoint, such as those of llava-hf",
}


def read_weights(folder: Path, source: str, **options: Any) -> Any:
    """The model. Its `unused_weights` names those of the checkpoint that it has no place for."""
    try:
        model, report = AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="sdpa", output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    except SafetensorError as error:
        raise InputError(f"model '{source}' has a damaged weight file, perhaps copied in part: {error}") from None
    if fault := _fault(report):
        raise InputError(f"model '{source}' {fault}")
    model.unused_weights = sorted(report["unexpected_keys"])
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
    if not missing:
        return None
    causes = [cause for mark, cause in CAUSES.items() if any(mark in f".{name}" for name in unused)]
    other = f"it names its weights in another way, such as {min(unused)}" if unused else "only part of it was saved"
    return f"lacks weights, which would be random: {some_of(missing)}. Likely cause: {causes[0] if causes else other}"
