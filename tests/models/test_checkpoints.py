import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from visual_depth import InputError, load_model
from visual_depth.families.family import one_matrix


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("llava"), tmp_path / "model")


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file(change({name: weight.clone() for name, weight in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        (lambda name: f"module.{name}", "data-parallel"),
        (lambda name: f"_orig_mod.{name}", "compiled model"),
        (lambda name: name.replace("q_proj.", "q_proj.lora_A."), "adapter that was not merged"),
        (lambda name: name.replace("multi_modal_projector", "model.mm_projector"), "original LLaVA layout"),
        (lambda name: name.replace("vision_tower", "eye"), "in another way, such as .*eye"),
    ],
)
def test_weights_under_other_names_are_refused_with_the_likely_cause(folder, rename, cause):
    rewrite(folder, lambda weights: {rename(name): weight for name, weight in weights.items()})
    with pytest.raises(InputError, match=f"lacks weights.*{cause}"):
        load_model(folder)


def test_one_missing_weight_is_named(folder):
    rewrite(folder, lambda weights: {name: weight for name, weight in weights.items() if "3.mlp.up_" not in name})
    with pytest.raises(InputError, match=r"layers\.3\.mlp\.up_proj\.weight\. Likely cause: only part"):
        load_model(folder)


def test_a_misshapen_weight_is_named(folder):
    rewrite(folder, lambda weights: {name: w[:9] if "lm_head" in name else w for name, w in weights.items()})
    with pytest.raises(InputError, match=r"lm_head\.weight is \[9, 64\]"):
        load_model(folder)


def test_a_file_that_was_copied_in_part_is_refused(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(InputError, match="damaged weight file"):
        load_model(folder)


def test_unused_weights_are_refused(folder):
    rewrite(folder, lambda weights: {**weights, "value_head.weight": torch.ones(1, 64)})
    with pytest.raises(InputError, match=r"would leave unused: value_head\.weight.*save_pretrained"):
        load_model(folder)


def test_the_original_llava_layout_is_refused_from_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "mm_vision_tower": "openai/clip"}))
    with pytest.raises(InputError, match="original LLaVA layout"):
        load_model(tmp_path)


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    def gated(*_, **__):
        error = OSError("401 Client Error.")
        error.response = SimpleNamespace(status_code=401)
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", gated)
    with pytest.raises(InputError, match=r"accept its terms.*hf auth login"):
        load_model("someone/gated")


def test_features_that_transformers_has_joined_already_are_taken_as_they_are():
    features = torch.rand(6, 4)
    assert one_matrix(features).equal(features) and one_matrix(features.split(3)).equal(features)
