"""Every built-in method on every family that it suits."""

import pytest
import torch

from method_oracle import MethodOracle
from oracle import Oracle
from tiny_models import LAYERS, picture
from visual_depth import (
    SCOPE,
    Cascade,
    CDPruner,
    Cut,
    Dart,
    DivPrune,
    FastV,
    InputError,
    KeepRandom,
    PixelPrune,
    Pool,
    PyramidDrop,
    Resolution,
    ShortV,
    SparseVLM,
    Then,
    ToMe,
    VisionZip,
)
from visual_depth.backends.engine.generate import generate
from visual_depth.backends.engine.instruments import count_flops
from visual_depth.methods.method import View
from visual_depth.methods.registry import BUILT_IN, FOR_KNOWN_FAMILIES
from visual_depth.requests import Greedy, Request, Turn

TEXT = "What is this?"
IMAGE = picture(1, 72, 48)
SEVERAL = [picture(2, 70, 24), picture(3, 24, 50)]
SETTINGS = [
    Cut(1),
    KeepRandom(0.5, seed=3),
    FastV(0.4),
    Resolution(0.5),
    Pool(0.5),
    DivPrune(0.4),
    Dart(0.7),
    PyramidDrop(0.6),
    ShortV(2, (3, 1, 4, 2)),
    VisionZip(0.6),
    SparseVLM(1 / 3),
    CDPruner(0.5),
    SCOPE(0.5),
    Then(Resolution(0.5), FastV(0.5, layer=1)),
    Then(Pool(0.7), Then(ShortV(2, (2, 3)), PyramidDrop(0.7))),
]
LOSSLESS = [
    Cut(LAYERS),
    ShortV(0),
    *(method(1) for method in (KeepRandom, FastV, Resolution, Pool, DivPrune, Dart, PyramidDrop, VisionZip)),
    *(method(1) for method in (SparseVLM, CDPruner, SCOPE, ToMe)),
    PixelPrune(),
    Then(Pool(1), FastV(1)),
    Cascade(Cut(0), 1),
]
# What half of each side of IMAGE comes to, worked from each tiny processor's limits: the image's size, and options.
HALVED = {
    "smolvlm": ((72, 48), {"do_image_splitting": False}),
    "internvl": ((72, 48), {"max_patches": 1}),
    "llava_next": ((18, 12), {}),
    "llava_onevision": ((36, 24), {}),
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], ((24, 16), {})),
}


def suited(settings, vlm):
    return [setting for setting in settings if not setting.unsuited(vlm.family)]


def test_the_lists_leave_no_method_out():
    with_oracles_of_their_own = {PixelPrune, ToMe, Cascade}
    assert (
        set(map(type, SETTINGS)) | with_oracles_of_their_own
        == set(map(type, LOSSLESS))
        == {BUILT_IN[name] for name in FOR_KNOWN_FAMILIES}
    )


def test_replies_equal_stock_generate_under_masks_and_edits(family, tiny_vlm, tiny_folder):
    vlm = tiny_vlm(family)
    oracle, settings = Oracle.load(tiny_folder(family), vlm.model.device), suited(SETTINGS, vlm)
    prompt = vlm.encoder(vlm.chat(Turn((IMAGE,), TEXT)), View(records_attention=True))
    base, *replies = vlm.sweep([IMAGE], TEXT, [Cut(LAYERS), *settings], 5)
    for setting, reply in zip(settings, replies, strict=True):
        inputs = oracle.inputs([IMAGE], TEXT)
        if setting.image_steps():
            size, options = HALVED[family]
            with pytest.MonkeyPatch.context() as patch:
                for name, value in options.items():
                    patch.setattr(oracle.processor.image_processor, name, value)
                inputs = oracle.inputs([IMAGE.resize(size)], TEXT)
        with oracle.keeping_vision():
            tokens, logits = MethodOracle(oracle, inputs, prompt).reply(setting, 5)
        torch.testing.assert_close(reply.first_logits, logits, atol=2e-4, rtol=0, msg=f"{setting} differs")
        assert reply.token_ids == tokens, setting
        assert not torch.allclose(logits, base.first_logits, atol=1e-3), f"{setting} changes nothing"


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "llava_onevision"])
def test_replies_to_one_image_and_to_two_equal_stock_generate_in_one_batch(family, tiny_vlm, tiny_folder):
    vlm = tiny_vlm(family)
    oracle = Oracle.load(tiny_folder(family), vlm.model.device)
    turns = [Turn(tuple(SEVERAL), TEXT), Turn((picture(4, 30, 60),), TEXT * 2)]
    requests = [Request(turn, setting, Greedy(4)) for turn in turns for setting in suited(SETTINGS, vlm)]
    (batch,) = generate(vlm, requests, keep_logits=True)
    for request in requests:
        inputs = vlm.chat(request.turn, request.method.image_steps())
        by_hand = MethodOracle(oracle, vlm.encoder.on_device(inputs), vlm.encoder(inputs, View(records_attention=True)))
        with oracle.keeping_vision():
            tokens, logits = by_hand.reply(request.method, 4)
        torch.testing.assert_close(batch[request].first_logits, logits, atol=2e-4, rtol=0, msg=f"{request} differs")
        assert batch[request].token_ids == tokens, request


def test_lossless_settings_give_base_and_no_setting_needs_an_image(family, tiny_vlm):
    vlm = tiny_vlm(family)
    for images, settings in ((SEVERAL, LOSSLESS), ([], [*SETTINGS, ToMe(0.5), PixelPrune()])):
        base, *replies = vlm.sweep(images, TEXT, [Cut(LAYERS), *suited(settings, vlm)], 5)
        for reply in replies:
            assert reply.token_ids == base.token_ids
            torch.testing.assert_close(reply.first_logits, base.first_logits, atol=2e-4, rtol=0)


def test_recorded_flops_equal_the_counters_for_a_setting_alone(family, tiny_vlm, monkeypatch):
    vlm = tiny_vlm(family)
    monkeypatch.setattr(vlm, "end_tokens", [])
    settings = suited([*SETTINGS, ToMe(0.5), Then(ToMe(0.5), VisionZip(0.5))], vlm)
    for setting, reply in zip(settings, vlm.sweep([IMAGE], TEXT, settings, 2), strict=True):
        counted = count_flops(lambda setting=setting: vlm.sweep([IMAGE], TEXT, [setting], 2))
        assert vlm.decoder.shape.reply_flops(reply.trace, 2).total == pytest.approx(counted, rel=0.002), setting


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_a_method_that_cannot_suit_a_family_says_why(family, tiny_vlm):
    with pytest.raises(InputError, match=r"Resolution\(0.5\)\+Cut\(1\) does not suit.*one size"):
        tiny_vlm(family).sweep([IMAGE], TEXT, [Then(Resolution(0.5), Cut(1))])
