"""Checkpoints as fine-tuning leaves them: peft adapters, and four-bit weights."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig

from oracle import Oracle
from stock_models import stock
from tiny_models import LAYERS, picture
from visual_depth import Cut, InputError, load_model
from visual_depth.backends.engine.self_check import TOLERANCES, check
from visual_depth.cli import main
from visual_depth.requests import Turn

IMAGES, TEXT = [picture(1)], "What is this?"
CUTS = [Cut(cut) for cut in (0, 2, LAYERS)]


def assert_same_replies(vlm, model, base):
    oracle = Oracle(model, AutoProcessor.from_pretrained(base))
    inputs = oracle.inputs(IMAGES, TEXT)
    for cut, output in zip(CUTS, vlm.sweep(IMAGES, TEXT, CUTS, 6), strict=True):
        assert output.token_ids == oracle.generate(inputs, cut, 6)
        assert torch.allclose(output.first_logits, oracle.logits(inputs, cut)[-1], atol=1e-3)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def base(tiny_folder):
    return tiny_folder("llava")


@pytest.fixture
def adapter(base, tmp_path):
    """On the decoder and the tower, with a projector that was trained whole."""
    torch.manual_seed(0)
    config = LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], modules_to_save=["linear_2"], init_lora_weights=False
    )
    adapted = get_peft_model(stock(base), config)
    adapted.model.model.multi_modal_projector.linear_2.modules_to_save["default"].weight.data *= 2
    adapted.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("quantization", [None, "nf4"])
def test_an_adapter_folder_replies_as_peft_does(base, adapter, quantization):
    vlm = load_model(adapter, device="cpu", quantization=quantization)
    assert_same_replies(vlm, PeftModel.from_pretrained(stock(base, quantization), adapter).base_model.model, base)
    assert vlm.signature != load_model(base, device="cpu", quantization=quantization).signature


def test_an_adapter_with_the_names_of_transformers_4_is_applied(base, adapter):
    expected = PeftModel.from_pretrained(stock(base), adapter).base_model.model
    renamed = {
        name.replace("model.language_model.", "language_model.model.")
        .replace("model.vision_tower.", "vision_tower.vision_model.")
        .replace("model.multi_modal_projector.", "multi_modal_projector."): weight.clone()
        for name, weight in load_file(adapter / "adapter_model.safetensors").items()
    }
    save_file(renamed, adapter / "adapter_model.safetensors")
    assert_same_replies(load_model(adapter, device="cpu"), expected, base)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model_name_or_path": "/moved/away"}, "adapter without its base.*/moved/away"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"r": 8}, "does not fit its base model.*size mismatch"),
        ({"target_modules": ["q_proj"]}, "no match for .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "up_proj"]}, "no match for .*up_proj"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(adapter, changes, cause):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=cause):
        load_model(adapter)


def test_nf4_quantises_the_decoder_alone_and_replies_as_stock_does(base, monkeypatch):
    monkeypatch.setattr("visual_depth.backends.engine.kernels.FEWEST_WEIGHTS", 1)
    vlm = load_model(base, device="cpu", quantization="nf4")
    quantised = [name for name, weight in vlm.model.named_parameters() if weight.dtype == torch.uint8]
    assert len(quantised) == 7 * LAYERS
    assert all("language_model.layers" in name for name in quantised)
    assert_same_replies(vlm, stock(base, quantised=True), base)


def test_a_quantised_checkpoint_loads_as_it_is(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    stock(base, quantised=True).save_pretrained(folder)
    assert_same_replies(load_model(folder, device="cpu"), stock(base, quantised=True), base)


def test_a_quantised_checkpoint_computes_in_the_dtype_that_is_asked_for(base, tmp_path):
    """Published ones often have a 4-bit tower too, and name bfloat16."""
    folder, whole = shutil.copytree(base, tmp_path / "model"), {"quantised": True, "llm_int8_skip_modules": None}
    stock(base, **whole, bnb_4bit_compute_dtype=torch.bfloat16).save_pretrained(folder)
    vlm = load_model(folder, device="cpu", dtype="float32")
    assert check(vlm, Turn(tuple(IMAGES), TEXT)).size < TOLERANCES[torch.float32] / 100
    assert_same_replies(vlm, stock(base, **whole), base)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, "8-bit bitsandbytes"),
        ({"quantization_config": {"load_in_4bit": True}}, "already quantised to fp4"),
        ({"text_config": {"moe_intermediate_size": 8}}, "in experts"),
    ],
)
def test_what_cannot_be_run_in_four_bits_is_refused_from_its_config(tmp_path, changes, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", **changes}))
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path, quantization="nf4")


def test_a_tower_in_four_bits_costs_the_flops_that_it_did(base, tmp_path):
    options = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForImageTextToText.from_pretrained(base, quantization_config=options, device_map="cpu").save_pretrained(
        tmp_path
    )
    AutoProcessor.from_pretrained(base).save_pretrained(tmp_path)
    whole, packed = (
        load_model(each, device="cpu").sweep(IMAGES, TEXT, CUTS[:1], 1)[0].trace for each in (base, tmp_path)
    )
    assert packed.vision_flops == whole.vision_flops


def test_prefetch_gets_an_adapters_base(adapter, base, tmp_path, monkeypatch):
    fetched, config = [], tmp_path / "my.yaml"
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="someone/base")
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, **given: fetched.append((name, given["allow_patterns"])) or base,
    )
    config.write_text(json.dumps({"models": [{"name": "m", "source": str(adapter)}], "methods": None}))
    assert main(["prefetch", "--config", str(config)]) == 0
    assert any(name == "someone/base" and "*.safetensors" in patterns for name, patterns in fetched)
