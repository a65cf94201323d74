import json
import shutil

import pytest

from some_families import on_one_family
from tiny_models import picture
from visual_depth import InputError, load_model

TEXT = "What is this?"


@on_one_family
def test_a_prompt_beyond_the_context_is_refused(vlm, images):
    with pytest.raises(InputError, match="the model takes 2,048"):
        vlm.states(images, "long " * 500)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma3_text"}, "no vision tower"),
        ({"model_type": "bert"}, "'bert'.*transformers has no such image-text-to-text model"),
        ({"model_type": "internvl_chat"}, "remote code"),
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
