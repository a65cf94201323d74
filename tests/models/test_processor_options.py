import json
import shutil

import pytest

from tiny_models import picture
from visual_depth import InputError, load_model
from visual_depth.backends.engine.chat import load_processor, process

WIDE = picture(1, 96, 32)
QWEN_PROMPT = "<|in|><|image_pad|><|out|>"


@pytest.fixture(scope="module")
def qwen(tiny_folder, tmp_path_factory):
    """With pixel limits under their older names, as the published checkpoints have them."""
    folder = shutil.copytree(tiny_folder("qwen2_5_vl"), tmp_path_factory.mktemp("qwen") / "model")
    config = json.loads((folder / "processor_config.json").read_text())
    config["image_processor"] |= {"min_pixels": 1024, "max_pixels": 6400}
    (folder / "processor_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, 48),
        ({"size": {"shortest_edge": 64, "longest_edge": 768}}, 12),
        ({"size": {"longest_edge": 768}}, 12),
        ({"size": {"min_pixels": 64, "max_pixels": 768}}, 12),
        ({"max_pixels": 768}, 12),
        ({"min_pixels": 12288}, 192),
    ],
)
def test_the_users_pixel_limits_win_over_the_checkpoints(qwen, options, tokens):
    asked = json.dumps(options)
    assert load_model(qwen, processor=options).states([WIDE], "What?").image.shape[1] == tokens
    assert json.dumps(options) == asked


def test_one_processor_serves_other_options_in_each_call(qwen):
    processor, options = load_processor(qwen, {"size": {"shortest_edge": 64, "longest_edge": 768}})
    grids = [process(processor, QWEN_PROMPT, [WIDE], options | more) for more in ({"max_pixels": 192}, {})]
    assert [inputs["image_grid_thw"].tolist() for inputs in grids] == [[[1, 2, 6]], [[1, 4, 12]]]
    with pytest.raises(InputError, match="'do_center_crop' has no effect"):
        process(processor, QWEN_PROMPT, [WIDE], {"do_center_crop": True})


def test_a_small_image_is_not_enlarged_beyond_the_cap(qwen):
    processor, options = load_processor(qwen, {"max_pixels": 256})
    assert process(processor, QWEN_PROMPT, [picture(1, 16, 16)], options)["image_grid_thw"].tolist() == [[1, 4, 4]]


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen2_vl", {"crop_size": {"height": 8, "width": 8}}, "'crop_size' has no effect on this model"),
        ("qwen2_vl", {"size": {"height": 8, "width": 8}}, "takes shortest_edge and longest_edge"),
        ("qwen2_vl", {"max_pixels": "1280*28*28"}, "whole numbers"),
        ("qwen2_vl", {"max_pixels": 512, "size": {"shortest_edge": 64, "longest_edge": 768}}, "keep one"),
        ("gemma3", {"full_image_sequence": "<soft>"}, "does not let 'full_image_sequence' be set"),
        ("smolvlm", {"max_pixels": 512}, "unknown key 'max_pixels'"),
        ("internvl", {"crop_to_patches": False, "max_patches": 2}, "unless 'crop_to_patches' is true"),
        ("gemma3", {"pan_and_scan_max_num_crops": 2}, "unless 'do_pan_and_scan' is true"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(tiny_folder, family, options, cause):
    with pytest.raises(InputError, match=cause):
        load_processor(tiny_folder(family), options)


def test_a_value_that_the_processor_cannot_use_is_an_input_error(tiny_folder):
    processor, options = load_processor(tiny_folder("smolvlm"), {"do_image_splitting": "no"})
    with pytest.raises(InputError, match=r"96x32 with options \{'do_image_splitting': 'no'\}"):
        process(processor, "<image>", [WIDE], options)
