"""Which family serves a checkpoint, or why none can."""

from collections.abc import Mapping
from typing import Any

from visual_depth.errors import InputError
from visual_depth.families.family import Family
from visual_depth.families.internvl import InternVL
from visual_depth.families.llava import Llava, LlavaNext
from visual_depth.families.qwen import QwenVL
from visual_depth.families.smolvlm import SmolVLM

FAMILIES = {
    model_type: family
    for family in (InternVL(), Llava(), LlavaNext(), QwenVL(), SmolVLM())
    for model_type in family.model_types
}
# Dense causal decoders with a plain output head: no soft caps, multipliers or experts.
DECODERS = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen2_vl",
    "qwen2_vl_text",
    "qwen2_5_vl",
    "qwen2_5_vl_text",
)
REFUSED = {
    "it injects image features at later layers": ("qwen3_vl", "qwen3_vl_moe"),
    "it reads images through cross-attention": ("mllama", "idefics"),
    "its image tokens attend in both directions": ("paligemma", "gemma3", "gemma3n"),
    "it needs remote code; use the checkpoint whose name ends in -hf": ("internvl_chat",),
}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("text_config") or config


def family_of(config: Mapping[str, Any], source: str) -> Family:
    """`config` is the content of the checkpoint's config.json."""
    model_type = config.get("model_type")
    if reason := _refusal(config):
        raise InputError(f"{source} is a '{model_type}' model, which is not supported: {reason}")
    return FAMILIES[config["model_type"]]


def _refusal(config: Mapping[str, Any]) -> str | None:
    for reason, model_types in REFUSED.items():
        if config.get("model_type") in model_types:
            return reason
    if "mm_vision_tower" in config and "vision_config" not in config:
        return "it has the original LLaVA layout; use a converted checkpoint, such as those of llava-hf"
    if config.get("model_type") not in FAMILIES:
        return f"the supported types are {', '.join(sorted(FAMILIES))}"
    text = text_config(config)
    if text.get("sliding_window") and text.get("use_sliding_window", True):
        return "its decoder uses sliding-window attention"
    if text is not config and text.get("model_type", "llama") not in DECODERS:
        return f"its '{text['model_type']}' decoder is not one of {', '.join(DECODERS)}"
    return None
