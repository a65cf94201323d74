import json
import shutil

import pytest
import torch

from tiny_models import picture
from visual_depth import InputError, load_model
from visual_depth.engine.self_check import TOLERANCES, difference_from_stock
from visual_depth.spec.requests import Turn

TEXT = "What is this?"


@pytest.mark.parametrize("images", [[], [picture(1), picture(2, 70, 24)]], ids=["none", "several"])
def test_the_self_check_passes(vlm, images):
    assert difference_from_stock(vlm, Turn(tuple(images), TEXT)) < TOLERANCES[torch.float32] / 10


def test_the_self_check_catches_wrong_positions(vlm, images, monkeypatch):
    rotary = vlm.decoder.rotary
    monkeypatch.setattr(vlm.decoder, "rotary", lambda layer, hidden, positions: rotary(layer, hidden, positions * 2))
    assert difference_from_stock(vlm, Turn(tuple(images), TEXT)) > TOLERANCES[torch.float32]


def test_a_prompt_beyond_the_context_is_refused(vlm, images):
    with pytest.raises(InputError, match="the model takes 2,048"):
        vlm.states(images, "long " * 500)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen3_vl"}, "'qwen3_vl'.*later layers"),
        ({"model_type": "mllama"}, "'mllama'.*cross-attention"),
        ({"model_type": "paligemma"}, "'paligemma'.*both directions"),
        ({"model_type": "bert"}, "'bert'.*supported types are"),
        ({"text_config": {"model_type": "mistral", "sliding_window": 8}}, "sliding-window"),
        ({"text_config": {"model_type": "gemma2"}}, "'gemma2' decoder"),
    ],
)
def test_a_model_that_cannot_be_honoured_is_refused_by_name(tmp_path, change, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", **change}))
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path)


def test_a_checkpoint_without_weights_is_refused(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder("llava"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(InputError, match="is incomplete"):
        load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "options", "tokens"),
    [
        ("internvl", {}, 16),
        ("internvl", {"crop_to_patches": False}, 4),
        ("internvl", {"max_patches": 2}, 12),
        ("qwen2_5_vl", {"size": {"shortest_edge": 64, "longest_edge": 48 * 16}}, 12),
    ],
)
def test_processor_options_take_effect(tiny_folder, name, options, tokens):
    states = load_model(tiny_folder(name), processor=options).states([picture(1, 96, 32)], TEXT)
    assert states.image.shape[1] == tokens


def test_a_misspelt_processor_option_is_named(tiny_folder):
    with pytest.raises(InputError, match="nearest valid key is 'do_image_splitting'"):
        load_model(tiny_folder("smolvlm"), processor={"do_image_spliting": False})
