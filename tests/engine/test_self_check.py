"""The self-check passes a sound engine, and catches each way of running a family wrongly, even in bfloat16."""

import pytest
import torch

from tiny_models import picture
from visual_depth import InputError, load_model
from visual_depth.backends.engine import ragged
from visual_depth.backends.engine.cache import Block
from visual_depth.backends.engine.encoder import Prompt
from visual_depth.backends.engine.self_check import TOLERANCES, check
from visual_depth.cli import main
from visual_depth.families.family import Family, Features
from visual_depth.families.qwen import Qwen3VL
from visual_depth.families.square_tiles import Gemma3
from visual_depth.requests import Turn

TURN = Turn((picture(1), picture(2, 70, 24)), "What is this?")


@pytest.mark.parametrize("images", [(), TURN.images], ids=["none", "several"])
def test_a_sound_engine_passes_with_room_to_spare(vlm, images):
    assert check(vlm, Turn(images, TURN.text)).size < TOLERANCES[torch.float32] / 100


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_stays_well_within_the_tolerance(family, tiny_folder, dtype):
    vlm = load_model(tiny_folder(family), dtype=dtype)
    assert 0 < check(vlm, TURN).size < TOLERANCES[vlm.model.dtype] / 4


def test_gemmas_crops_of_a_wide_image_each_attend_both_ways(tiny_folder):
    cropping = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    vlm, turn = load_model(tiny_folder("gemma3"), dtype="float32", processor=cropping), Turn(TURN.images[1:], "What?")
    assert vlm.encode(turn).image_tokens == 4 * 9
    assert check(vlm, turn).size < TOLERANCES[torch.float32] / 100


def keep_deepstack_levels(count):
    def omit(patch, vlm):
        see = Qwen3VL.image_features
        patch.setattr(Qwen3VL, "image_features", lambda *given: Features((seen := see(*given)).main, seen.late[:count]))

    return omit


def count_positions_on_one_axis(patch, vlm):
    patch.setattr(Qwen3VL, "positions", lambda *given: Family.positions(*given).expand(-1, 3))


def resume_at_the_number_of_tokens(patch, vlm):
    patch.setattr(Prompt, "next_position", property(lambda prompt: len(prompt.tokens)))


def keep_images_causal(patch, vlm):
    vlm.decoder.images_attend_both_ways = False


def use_one_rope(patch, vlm):
    rotary = Gemma3.rotary
    patch.setattr(Gemma3, "rotary", lambda self, decoder, layer, *given: rotary(self, decoder, 0, *given))


def ignore_windows_in_prefill(patch, vlm):
    visible, windows = ragged._visible, vlm.decoder.windows

    def without_windows(decoder, *given):
        decoder.windows = [None] * len(windows)
        mask = visible(decoder, *given)
        decoder.windows = windows
        return mask

    patch.setattr(ragged, "_visible", without_windows)


def ignore_windows_in_decoding(patch, vlm):
    in_view = Block.in_view
    patch.setattr(Block, "in_view", lambda block, step, window: in_view(block, step, None))


def count_windows_over_what_is_left(patch, vlm):
    visible = ragged._visible

    def renumbered(decoder, layer, rows, *given):
        return visible(decoder, layer, [row.replace(order=torch.arange(len(row))) for row in rows], *given)

    patch.setattr(ragged, "_visible", renumbered)


def attend_to_padding(patch, vlm):
    patch.setattr(Block, "_padding_bias", None)


OMISSIONS = [
    ("qwen3_vl", keep_deepstack_levels(0), "state 1, for the image tokens"),
    ("qwen3_vl_moe", keep_deepstack_levels(2), "state 3, for the image tokens"),
    ("qwen3_vl", count_positions_on_one_axis, "attention of layer 1, for the image tokens"),
    ("qwen3_vl", resume_at_the_number_of_tokens, "attention of layer 1, for the decoded tokens"),
    ("gemma3", keep_images_causal, "attention of layer 1, for the image tokens"),
    ("gemma3", use_one_rope, "attention of layer 2"),
    ("gemma3", ignore_windows_in_prefill, "attention of layer 1"),
    ("llava_next", ignore_windows_in_decoding, "attention of layer 1, for the decoded tokens"),
    ("gemma3", count_windows_over_what_is_left, "attention of layer 3, .* the prompt cut at 1"),
    ("llava_onevision", attend_to_padding, "decoded tokens"),
]


@pytest.mark.parametrize(("name", "omit", "place"), OMISSIONS)
def test_each_omission_is_caught_in_bfloat16_where_it_happens(tiny_folder, monkeypatch, name, omit, place):
    vlm = load_model(tiny_folder(name), dtype="bfloat16")
    omit(monkeypatch, vlm)
    with pytest.raises(InputError, match=f"{place}.*bfloat16 allows"):
        check(vlm, TURN)


def test_a_window_longer_than_the_prompt_is_still_checked(tiny_folder, monkeypatch):
    vlm = load_model(tiny_folder("gemma3"), dtype="bfloat16")
    vlm.decoder.module.config.sliding_window = 128
    vlm.decoder.windows = [window and 128 for window in vlm.decoder.windows]
    assert len(vlm.encode(TURN).tokens) < 100
    check(vlm, TURN)
    ignore_windows_in_prefill(monkeypatch, vlm)
    with pytest.raises(InputError, match="attention of layer 1, for the last tokens"):
        check(vlm, TURN)


def test_the_command_says_whether_a_model_is_run_correctly(tiny_folder, tmp_path, monkeypatch, capsys):
    command = ["check", str(tiny_folder("qwen3_vl")), "--dtype", "bfloat16"]
    assert main(command) == 0
    assert "two images: the largest difference is 0.00" in capsys.readouterr().out

    picture(1).save(tmp_path / "photo.png")
    keep_deepstack_levels(0)(monkeypatch, None)
    assert main([*command, "--image", str(tmp_path / "photo.png")]) == 1
    assert "on your images: the engine differs from the stock model" in capsys.readouterr().err


def test_features_that_only_round_differently_pass_and_wrong_ones_are_named(family, tiny_folder, monkeypatch):
    vlm = load_model(tiny_folder(family), dtype="bfloat16")
    see = type(vlm.family).image_features

    def changed(change):
        def other(*given):
            main, late = see(*given)
            return Features(change(main), list(map(change, late)))

        monkeypatch.setattr(type(vlm.family), "image_features", other)

    changed(lambda features: features * 1.08)  # As far as a deep tower's rounding may go.
    assert check(vlm, TURN).size < TOLERANCES[torch.bfloat16] / 2
    changed(lambda features: features.flip(0))
    with pytest.raises(InputError, match="in the image features, and bfloat16 allows"):
        check(vlm, TURN)
