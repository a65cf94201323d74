"""Which family serves a checkpoint, or why none can."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.families.llava import Llava, LlavaNext, LlavaOnevision
from visual_depth.families.qwen import Qwen3VL, QwenVL
from visual_depth.families.square_tiles import Gemma3, InternVL, SmolVLM

FAMILIES = {
    model_type: family
    for family in (Gemma3(), InternVL(), Llava(), LlavaNext(), LlavaOnevision(), QwenVL(), Qwen3VL(), SmolVLM())
    for model_type in family.model_types
}
REFUSED = {
    "it reads images through cross-attention": ("mllama", "idefics"),
    "its whole prompt attends in both directions": ("paligemma",),
    "its layers have inputs of their own, and share keys and values": ("gemma3n", "gemma4"),
    "most of its layers are recurrent": ("qwen3_5", "qwen3_5_moe"),
    "it has no vision tower": ("gemma3_text",),
    "it needs remote code; use the checkpoint whose name ends in -hf": ("internvl_chat",),
}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("text_config") or config


def family_of(config: Mapping[str, Any], source: str) -> Family:
    """`config` is the content of the checkpoint's config.json."""
    model_type = config.get("model_type")
    if reason := _refusal(config):
        raise InputError(
            f"{source} is a '{model_type}' model, which is not supported: {reason}. "
            f"The supported types are {', '.join(sorted(FAMILIES))}; docs/families.md says how to add one"
        )
    return FAMILIES[config["model_type"]]


def _refusal(config: Mapping[str, Any]) -> str | None:
    for reason, model_types in REFUSED.items():
        if config.get("model_type") in model_types:
            return reason
    if "mm_vision_tower" in config and "vision_config" not in config:
        return "it has the original LLaVA layout; use a converted checkpoint, such as those of llava-hf"
    if config.get("model_type") not in FAMILIES:
        return "no family serves it"
    text, decoders = text_config(config), FAMILIES[config["model_type"]].decoders
    if text is not config and text.get("model_type", decoders[0]) not in decoders:
        return f"its '{text['model_type']}' decoder is not one of {', '.join(decoders)}"
    if text.get("use_bidirectional_attention"):
        return "its whole prompt attends in both directions"
    return None


def check_quantization(config: Mapping[str, Any], quantization: str | None, source: str) -> None:
    """Whether a checkpoint can be run with four-bit weights, told from its config alone."""
    if quantization not in (None, "nf4"):
        raise InputError(f"quantization '{quantization}' is not known: use nf4, or leave it out")
    if stored := config.get("quantization_config"):
        method = stored.get("quant_method", "bitsandbytes")
        if method != "bitsandbytes" or not stored.get("load_in_4bit"):
            raise InputError(
                f"model '{source}' is quantised with {'8-bit ' * (method == 'bitsandbytes')}{method}, and only 4-bit "
                "bitsandbytes is supported. Name the unquantised checkpoint, with `quantization: nf4`"
            )
        if quantization not in (None, kind := stored.get("bnb_4bit_quant_type", "fp4")):
            raise InputError(f"model '{source}' is already quantised to {kind}: leave `quantization` out")
    elif quantization and text_config(config).get("moe_intermediate_size"):
        raise InputError(f"model '{source}' has most of its weights in experts, which bitsandbytes cannot quantise")
    if (stored or quantization) and not find_spec("bitsandbytes"):
        raise InputError(f"the 4-bit weights of model '{source}' need the nf4 extra: pip install bitsandbytes")
