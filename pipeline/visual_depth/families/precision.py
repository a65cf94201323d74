"""Whether a checkpoint can be run with four-bit weights, told from its config alone."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from visual_depth.errors import InputError
from visual_depth.families.registry import text_config


def check_quantization(config: Mapping[str, Any], quantization: str | None, source: str) -> None:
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
