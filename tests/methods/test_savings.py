"""What a method saves is really not computed, and what it spends is recorded."""

import pytest

from tiny_models import LAYERS, picture
from visual_depth import Cut, DivPrune, FastV, KeepRandom, Resolution, ShortV, Then, VisionZip, load_model
from visual_depth.backends.engine.seen import SeenInPrefill
from visual_depth.methods.method import Method
from visual_depth.requests import Greedy, Request, Turn

TEXT = "What is this?"


def test_frozen_tokens_meet_only_the_key_and_value_projections_and_dropped_ones_nothing(llava):
    rows, hooks = {}, []
    for name, module in llava.decoder.layers[2].named_modules():
        if name.endswith(("k_proj", "v_proj", "o_proj", "up_proj")):
            hook = module.register_forward_hook(
                lambda _, args, __, name=name: rows.setdefault(name, []).append(args[0])
            )
            hooks.append(hook)
    (reply,) = llava.sweep([picture(1)], TEXT, [Then(FastV(1 / 3), ShortV(1, (3,)))], 1)
    for hook in hooks:
        hook.remove()
    beyond_text = {name[-6]: sum(part.shape[1] for part in parts) - reply.text_tokens for name, parts in rows.items()}
    assert beyond_text == {"k": 3, "v": 3, "o": 0, "p": 0}
    assert [queries - reply.text_tokens for queries in reply.trace.queries] == [9, 9, 0, 3]


@pytest.mark.parametrize(
    ("name", "options", "tokens"),
    [
        # Tiles of 4 tokens: 4 x 3 and a thumbnail, 2 x 2 and one, the thumbnail alone, and a quarter of it.
        ("smolvlm", {"size": {"longest_edge": 128}}, {1: 52, 0.5: 20, 0.25: 4, 0.125: 1}),
        ("smolvlm", {"do_image_splitting": False}, {1: 4, 0.5: 1}),
        # 3 x 2 tiles and a thumbnail, 2 x 1 and one, and one tile.
        ("internvl", {"max_patches": 6}, {1: 28, 0.6: 12, 0.25: 4}),
        # 6 x 4 tokens, 3 x 2, and 2 x 1, which is under the processor's least size.
        ("qwen2_5_vl", {}, {1: 24, 0.5: 6, 0.25: 2}),
        ("qwen3_vl", {"max_pixels": 96 * 64}, {1: 96, 0.5: 24}),
        # A thumbnail of 9, then 4 rows of 7 and a separator, or 3 rows of 4 and one.
        ("llava_onevision", {}, {1: 41, 0.5: 24}),
    ],
)
def test_resolution_lowers_the_tokens_and_the_towers_work(tiny_folder, name, options, tokens):
    vlm = load_model(tiny_folder(name), processor=options)
    base, *_ = replies = vlm.sweep([picture(1, 720, 480)], TEXT, [Resolution(scale) for scale in tokens], 1)
    assert [reply.image_tokens for reply in replies] == list(tokens.values())
    for reply in replies[1:]:
        assert reply.trace.vision_flops < 1.01 * base.trace.vision_flops * reply.image_tokens / base.image_tokens
    assert vlm.sweep([picture(1, 720, 480)], TEXT, [Cut(LAYERS)], 1)[0].trace == base.trace


def test_scoring_is_charged_to_the_method_that_asked_for_it(llava):
    settings = [Cut(1), FastV(0.5), DivPrune(0.5), VisionZip(0.2)]
    replies = llava.sweep([picture(1)], TEXT, settings, 1)
    # One query over the prompt at width 64, nine tokens with each other, and the class token over 10 at width 32.
    expected = [0, 2 * (9 + replies[0].text_tokens) * 64, 2 * 9 * 9 * 64, 2 * 10 * 32]
    assert [reply.trace.scoring_flops for reply in replies] == expected


def test_the_tower_runs_once_and_a_cached_image_still_costs_what_it_did(tiny_folder):
    stored, runs, traces = {}, [], []
    for _ in range(2):
        vlm = load_model(tiny_folder("qwen2_vl"))
        vlm.hooks.vision_cache = lambda key, compute: (
            stored[key] if key in stored else stored.setdefault(key, compute())
        )
        vlm.model.model.visual.register_forward_hook(lambda *_: runs.append(1))
        traces.append([reply.trace for reply in vlm.sweep([picture(1)], TEXT, [Cut(1), VisionZip(0.5)], 1)])
    assert len(runs) == 1 and traces[0] == traces[1] and traces[1][0].vision_flops > 0
    costs = vlm.time(Request(Turn((picture(1),), TEXT), Method(), Greedy(1)), [VisionZip(0.5), VisionZip(0.25)])
    cost = costs[VisionZip(0.5)]
    assert len(runs) > 1 and cost.vision_ms == costs[VisionZip(0.25)].vision_ms > 0
    assert vlm.costs(traces[0][1], 1)["cache_bytes"] == sum(traces[0][1].keys) * 2 * 32 * vlm.model.dtype.itemsize


def test_each_image_gets_a_random_mask_of_its_own(llava):
    def kept(number):
        prompt = llava.encode(Turn((picture(number),), TEXT))
        (step,) = KeepRandom(0.5).steps(llava.layers)
        return tuple(
            step(prompt.tokens, SeenInPrefill(step, llava.decoder, prompt, prompt.tokens, None, {})).order.tolist()
        )

    assert len(set(map(kept, range(4)))) > 2 and kept(0) == kept(0)


def test_a_resolution_is_portable_only_where_an_export_has_lines_for_it(tiny_folder):
    vlm, unscaled = (load_model(tiny_folder("smolvlm"), processor=each) for each in ({}, {"do_resize": False}))
    assert (
        vlm.is_portable(Resolution(0.5))
        and not vlm.is_portable(FastV(0.5))
        and not unscaled.is_portable(Resolution(0.5))
    )
