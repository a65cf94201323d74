"""Making a stored peft adapter part of a model."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from visual_depth.backends.engine.weights import is_quantised, some_of
from visual_depth.errors import InputError

NAME = "default"


def merge_adapter(model: Any, folder: Path) -> None:
    config = PeftConfig.from_pretrained(folder)
    if config.is_prompt_learning:
        raise InputError(f"the adapter in {folder} is a learned prompt, which cannot be merged into weights")
    config.inference_mode = True
    try:
        names = _present_names(model, folder)
        adapted = PeftModel(model, config)
        report = adapted.load_adapter(
            folder, NAME, torch_device="cpu", key_mapping=names, strict_adapter_check="ignore"
        )
    except (KeyError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"the adapter in {folder} does not fit its base model: {cause}") from None
    if unmatched := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(f"the adapter in {folder} does not fit its base model: no match for {some_of(unmatched)}")
    for layer in list(adapted.modules()):
        if is_quantised(getattr(layer, "base_layer", None)):
            _keep_beside(layer, folder)
    adapted.merge_and_unload().eval()


def _present_names(model: Any, folder: Path) -> dict[str, str]:
    """Maps the module names of transformers 4 to today's. It renames them in a model, but not in an adapter."""
    modules = dict(model.named_modules())
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    names = {}
    for key in load_peft_weights(str(folder), device="cpu"):
        stored = key.removeprefix("base_model.model.")
        if re.sub(r"\.(lora_.*|\w+)$", "", stored) not in modules:
            names[f"^{re.escape(stored)}$"] = rename_source_key(stored, renamings, [])[0]
    return names


def _keep_beside(layer: Any, folder: Path) -> None:
    """Keeps a LoRA's two factors beside a 4-bit weight, since rounding their sum would lose most of the update."""
    if not isinstance(layer, LoraLayer) or layer.lora_variant or layer.lora_bias[NAME]:
        raise InputError(f"the adapter in {folder} is not plain LoRA, so it cannot be used with 4-bit weights")
    base = layer.base_layer
    inward, outward = layer.lora_A[NAME].weight.detach(), layer.lora_B[NAME].weight.detach() * layer.scaling[NAME]
    if hasattr(base, "update_in"):  # A cut's adapter, on a model that is an adapter itself. Their ranks add.
        inward, outward = torch.cat([base.update_in, inward]), torch.cat([base.update_out, outward], 1)
    else:
        base.register_forward_hook(_add_update)
    base.update_in, base.update_out = (nn.Parameter(each, requires_grad=False) for each in (inward, outward))
    layer.delete_adapter(NAME)


def _add_update(module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    rows = inputs[0].to(module.update_in.dtype)
    return output + linear(linear(rows, module.update_in), module.update_out).to(output.dtype)
