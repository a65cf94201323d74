"""Loading a checkpoint for the engine, or for stock `generate` if the engine cannot run it."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch

from visual_depth.backends.engine.chat import load_processor
from visual_depth.backends.engine.kernels import this_cpu
from visual_depth.backends.engine.vlm import VLM
from visual_depth.backends.engine.weights import compute_in, nf4, read_weights
from visual_depth.backends.hooks import Hooks
from visual_depth.backends.stock.pruned import PrunedModel
from visual_depth.backends.stock.whole import StockModel
from visual_depth.errors import InputError
from visual_depth.families.checkpoint import locate, read_config, version_of
from visual_depth.families.registry import check_loadable, check_quantization, family_of
from visual_depth.methods.method import Variant
from visual_depth.methods.variants import LoadOptions, with_processor_hint

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    source: str | PathLike[str],
    *,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    processor: Mapping[str, Any] | None = None,
    memory_gb: float | None = None,
    quantization: str | None = None,
    base_revision: str | None = None,
    _as: type[StockModel] | None = None,
    _as_variant: Mapping[str, Any] = {},
) -> VLM | StockModel:
    """Loads a Hub id or a local folder. The arguments mean what they do in a model's config entry.

    `base_revision` pins the Hub model that a peft adapter was trained on.
    """
    source = str(source)
    on_gpu = _uses_gpu(device)
    if dtype == "auto":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else this_cpu().has_bfloat16
        dtype = "bfloat16" if is_native else "float32"
    if dtype not in DTYPES:
        raise InputError(f"dtype '{dtype}' is not one of auto, {', '.join(DTYPES)}")
    config = read_config(source, revision)
    family = family_of(config, source)  # These three refuse before any weights are downloaded.
    check_loadable(config, source)
    check_quantization(config, quantization, source)

    checkpoint = locate(source, revision, base_revision)
    loading = {"dtype": DTYPES[dtype], "device_map": "auto" if on_gpu else "cpu"}
    if not family.why_no_token_steps:
        loading["attn_implementation"] = "sdpa"
    if quantization and not config.get("quantization_config"):
        loading["quantization_config"] = nf4(family, DTYPES[dtype])
    try:
        loaded_processor, image_options = load_processor(checkpoint.processor, processor or {})
        model = read_weights(checkpoint.weights, source, **loading)
    except OSError as error:
        raise InputError(f"model '{source}' is incomplete: {error}") from None
    # Transformers leaves what does not fit on the disk or the CPU, and the whole model there if the GPUs are full.
    if on_gpu and not all(weight.is_cuda for weight in model.parameters()):
        raise InputError(
            f"model '{source}' does not fit the free memory of this job's GPUs in {dtype}: "
            "free them, give it more of them, or give it `device: cpu`"
        )
    compute_in(model, DTYPES[dtype])
    if checkpoint.adapter:
        from visual_depth.backends.engine.merging import merge_adapter  # peft is slow to import.

        merge_adapter(model, checkpoint.adapter)
    # Asked again, now that the defaults which config.json leaves out are filled in.
    family = family_of(model.config.to_dict(), source)
    budget = int(memory_gb * 2**30) if memory_gb else None
    origin = {"source": source, "revision": revision, "base_revision": base_revision}
    options = {"processor": dict(processor or {})} | ({"quantization": quantization} if quantization else {})
    kind = _as or (StockModel if family.why_no_token_steps else PrunedModel if family.why_no_decoder_steps else VLM)
    return kind(model, loaded_processor, family, image_options, budget, origin=origin, options=options, **_as_variant)


def load_variant(base: LoadOptions, variant: Variant, hooks: Hooks | None = None) -> VLM | StockModel:
    """Loads the weights that a variant of base runs on. It refuses a folder that has changed since it was pinned."""
    options, other = base.under(variant), variant.model
    if other and version_of(*options[:3]) != other.pinned:
        raise InputError(f"the files in {other.source} are not those that the setting Model was made for")
    try:
        return load_model(**options._asdict(), _as_variant={"variant": variant.to_load, "hooks": hooks})
    except InputError as error:
        if not other:
            raise
        raise InputError(f"Model({other.source!r}): {with_processor_hint(error)}") from None


def _uses_gpu(device: str) -> bool:
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device '{device}' is not one of auto, cpu, cuda")
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("device is 'cuda', but torch finds no GPU here")
    return device != "cpu" and torch.cuda.is_available()
