"""Loading a checkpoint into the engine."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from visual_depth.engine.vlm import VLM
from visual_depth.errors import InputError, nearest
from visual_depth.families.checkpoint import fetch, read_config
from visual_depth.families.registry import family_of

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    source: str | PathLike[str],
    *,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    processor: Mapping[str, Any] | None = None,
    memory_gb: float | None = None,
) -> VLM:
    """Loads a Hub id or a local folder. The arguments mean what they do in a model's config entry."""
    source, options = str(source), dict(processor or {})
    on_gpu = _uses_gpu(device)
    if dtype == "auto":
        dtype = "bfloat16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    if dtype not in DTYPES:
        raise InputError(f"dtype '{dtype}' is not one of auto, {', '.join(DTYPES)}")
    family_of(read_config(source, revision), source)  # Refuses before any weights are downloaded.

    folder = fetch(source, revision)
    try:
        loaded_processor = AutoProcessor.from_pretrained(folder, **options)
        image_options = _image_options(loaded_processor, options)
        model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=DTYPES[dtype], device_map="auto" if on_gpu else None, attn_implementation="sdpa"
        )
    except OSError as error:
        raise InputError(f"model '{source}' is incomplete: {error}") from None
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(f"model '{source}' does not fit this job's GPUs in {dtype}: give it more of them")
    # Asked again, now that the defaults which config.json leaves out are filled in.
    family = family_of(model.config.to_dict(), source)
    return VLM(model, loaded_processor, family, image_options, int(memory_gb * 2**30) if memory_gb else None)


def _uses_gpu(device: str) -> bool:
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device '{device}' is not one of auto, cpu, cuda")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but torch finds no GPU here")
    return device != "cpu" and torch.cuda.is_available()


def _image_options(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options to repeat in each call, where some processors' own defaults would override them."""
    per_call = set(processor.image_processor.valid_kwargs.__annotations__)
    known = per_call | {name for part in (processor, processor.image_processor) for name in vars(part)}
    for name in options.keys() - known - {"use_fast", "backend"}:
        raise InputError(f"processor: unknown key '{name}'; the nearest valid key is '{nearest(name, known)}'")
    return {name: value for name, value in options.items() if name in per_call}
