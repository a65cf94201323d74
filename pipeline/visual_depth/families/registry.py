"""Choosing the family that serves a checkpoint, or saying why none can."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from visual_depth.errors import InputError
from visual_depth.families.family import Family, Unknown
from visual_depth.families.gemma4 import Gemma4
from visual_depth.families.llava import Llava, LlavaNext, LlavaOnevision
from visual_depth.families.qwen import Qwen3VL, Qwen35, QwenVL
from visual_depth.families.square_tiles import Gemma3, InternVL, SmolVLM

FAMILIES = {
    model_type: family()
    for family in (Gemma3, Gemma4, InternVL, Llava, LlavaNext, LlavaOnevision, QwenVL, Qwen3VL, Qwen35, SmolVLM)
    for model_type in family.model_types
}
REFUSED = {
    "gemma3_text": "it has no vision tower",
    "internvl_chat": "it needs remote code; use the checkpoint whose name ends in -hf",
}
# LLaVA-1.5-7B's config.json leaves its decoder at transformers' defaults.
LLAMA_DEFAULTS = {"num_hidden_layers": 32, "hidden_size": 4096}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("text_config") or config


def depth_of(config: Mapping[str, Any]) -> int:
    """Returns the number of the decoder's layers, from the content of a checkpoint's config.json."""
    return {**LLAMA_DEFAULTS, **text_config(config)}["num_hidden_layers"]


def family_of(config: Mapping[str, Any], source: str) -> Family:
    """Returns the family of a checkpoint, from the content of its config.json."""
    model_type, text = str(config.get("model_type")), text_config(config)
    if model_type in REFUSED:
        raise _refusal(source, model_type, REFUSED[model_type])
    if "mm_vision_tower" in config and "vision_config" not in config:
        raise _refusal(source, model_type, "it has the original LLaVA layout; use a conversion, such as llava-hf's")
    if not (family := FAMILIES.get(model_type)):
        return Unknown()
    is_strange = text is not config and text.get("model_type", family.decoders[0]) not in family.decoders
    return Unknown(family) if is_strange or text.get("use_bidirectional_attention") in (True, "all") else family


def check_loadable(config: Mapping[str, Any], source: str) -> None:
    """Refuses a model that transformers cannot load. Only an unknown family takes the seconds to import it."""
    if isinstance(family_of(config, source), Unknown):
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as KNOWN

        if (model_type := str(config.get("model_type"))) not in KNOWN:
            reason = "this release of transformers has no such image-text-to-text model. Upgrade it, or use a server"
            raise _refusal(source, model_type, reason)


def _refusal(source: str, model_type: str, reason: str) -> InputError:
    return InputError(f"{source} is a '{model_type}' model, which is not supported: {reason}")


def check_quantization(config: Mapping[str, Any], quantization: str | None, source: str) -> None:
    """Refuses a checkpoint that cannot run with the 4-bit weights that it has or is asked for, by its config alone."""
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
    elif quantization and isinstance(family_of(config, source), Unknown):
        raise InputError(f"model '{source}' is of an unknown family: name a checkpoint that is saved in 4 bits")
    elif quantization and text_config(config).get("moe_intermediate_size"):
        raise InputError(f"model '{source}' has most of its weights in experts, which bitsandbytes cannot quantise")
    if (stored or quantization) and not find_spec("bitsandbytes"):
        raise InputError(f"the 4-bit weights of model '{source}' need the nf4 extra: pip install bitsandbytes")
