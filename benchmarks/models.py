"""The models that are timed: SmolVLM itself, or random weights at the size of a 7B model."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, CLIPImageProcessor, Qwen2VLImageProcessor

import tiny_models
from oracle import Oracle
from visual_depth import load_model
from visual_depth.backends.engine.vlm import VLM
from visual_depth.config.entries import Dataset
from visual_depth.data.images import open_image
from visual_depth.data.sources import read_samples
from visual_depth.families.registry import FAMILIES

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = {"256M": SMOLVLM, "500M": "HuggingFaceTB/SmolVLM-500M-Instruct"}
ONE_TILE = {"do_image_splitting": False}
FIVE_TILES = {"do_image_splitting": True, "size": {"longest_edge": 1024}}
DECODER_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)


def pictures(model: str, count: int) -> list[Image.Image]:
    if model != "smolvlm":  # Noise will do for random weights.
        return [tiny_models.picture(seed, 672, 672) for seed in range(count)]
    photos = Dataset(name="photos", format="demo", task="caption", limit=count)
    return [open_image(sample.images[0]) for sample in read_samples(photos, 0, "evaluation")]


def charts(count: int) -> list[Image.Image]:
    drawn = Dataset(name="charts", format="demo", task="short", limit=count)
    return [open_image(sample.images[0]) for sample in read_samples(drawn, 0, "evaluation")]


def photos_in(folder: Path, count: int) -> list[Image.Image]:
    own = Dataset(name="own", format="folder", source=str(folder), limit=count)
    return [open_image(sample.images[0]) for sample in read_samples(own, 0, "evaluation")]


def smolvlm(device: str, tiled: bool, dtype: str) -> tuple[VLM, Oracle]:
    return smolvlm_with(FIVE_TILES if tiled else ONE_TILE, device, dtype)


def smolvlm_with(options: dict[str, Any], device: str, dtype: str, source: str = SMOLVLM) -> tuple[VLM, Oracle]:
    """Loads ours and the stock model in one dtype. Where `auto` is bfloat16, that is stock's own default too."""
    vlm = load_model(source, dtype=dtype, device=device, processor=options)
    return vlm, Oracle.load(source, device, vlm.model.dtype, **options)


def llava_7b(device: str, tiled: bool, dtype: str) -> tuple[VLM, Oracle]:
    processor, config = tiny_models.llava()
    processor.patch_size = 14
    processor.image_processor = CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    tower = {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    tower |= {"image_size": 336, "patch_size": 14}
    return _random(device, processor, config, (32, 4096, 11008, 32, 32, 32064), {"head_dim": 128}, tower)


def qwen_7b(device: str, tiled: bool, dtype: str) -> tuple[VLM, Oracle]:
    processor, config = tiny_models.qwen2_5_vl()
    pixels = 576 * 28 * 28
    processor.image_processor = Qwen2VLImageProcessor(size={"shortest_edge": pixels, "longest_edge": pixels})
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "patch_size": 14}
    tower |= {"out_hidden_size": 3584, "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}
    decoder = {"rope_parameters": rope, "layer_types": None}
    return _random(device, processor, config, (28, 3584, 18944, 28, 4, 152064), decoder, tower)


def _random(
    device: str, processor: Any, tiny: Any, sizes: tuple[int, ...], decoder: dict, tower: dict
) -> tuple[VLM, Oracle]:
    config = tiny.to_dict()
    config["text_config"] |= dict(zip(DECODER_KEYS, sizes, strict=True)) | decoder
    config["vision_config"] |= tower
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(type(tiny).from_dict(config), dtype=torch.bfloat16)
    model.unused_weights = []
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    return VLM(model, processor, FAMILIES[tiny.model_type], {}, None), Oracle(model, processor)


MODELS = {"smolvlm": smolvlm, "llava-7b": llava_7b, "qwen-7b": qwen_7b}
