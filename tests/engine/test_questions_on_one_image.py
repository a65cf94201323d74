"""Questions on the same image share the tower's pass and the decoder's, and get the replies that each gets alone."""

from contextlib import ExitStack

import pytest
import torch

from some_families import on_one_family
from tiny_models import LAYERS, picture
from visual_depth import Cut, FastV, KeepRandom, Resolution, ShortV, Substitute
from visual_depth.backends.engine import prefill
from visual_depth.backends.engine.generate import replies_to
from visual_depth.methods.method import Method
from visual_depth.requests import Greedy, Request, Turn

# The images are of one size, so only their pixels tell their tokens apart. The questions share most of their words.
IMAGES = [(picture(1),), (picture(2),), (picture(1), picture(3))]
QUESTIONS = [f"Look well at every part of this, and then say: {end}" for end in ("what?", "who is it?", "why")]
TURNS = [Turn(images, question) for question in QUESTIONS for images in IMAGES]


@pytest.fixture(autouse=True)
def small_images_are_shared(monkeypatch):
    monkeypatch.setattr(prefill, "WORTH_RUNNING_APART", 1e-6)


def test_tokens_equal_the_oracles(vlm, oracle):
    methods = [Cut(LAYERS), Cut(2), Substitute("image", 0, 2), Substitute("text", 1, 3)]
    requests = [Request(turn, method, Greedy(3)) for turn in TURNS for method in methods]
    expected = [
        oracle.generate(oracle.inputs(list(each.turn.images), each.turn.text), each.method, 3) for each in requests
    ]
    assert [reply.token_ids for reply in replies_to(vlm, requests)] == expected


def test_logits_and_costs_are_those_of_each_question_alone(vlm):
    methods = [Method(), FastV(0.5, 1), KeepRandom(0.5), ShortV(1, (2,)), Resolution(0.5)]
    requests = [Request(turn, each, Greedy(1)) for turn in TURNS for each in methods if not each.unsuited(vlm.family)]
    for request, together in zip(requests, replies_to(vlm, requests, keep_logits=True), strict=True):
        (alone,) = replies_to(vlm, [request], keep_logits=True)
        torch.testing.assert_close(together.first_logits, alone.first_logits, atol=1e-4, rtol=1e-4)
        assert together.trace == alone.trace


def work_of(vlm, answer):
    """Returns how often the tower ran, and how many tokens passed the decoder's last layer."""
    towers, tokens = [], []
    with ExitStack() as hooks:
        tower, layer = vlm.family.tower(vlm.model).layers[0], vlm.decoder.layers[-1]
        hooks.enter_context(tower.register_forward_hook(lambda *_: towers.append(1)))
        hooks.enter_context(layer.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1])))
        answer()
    return len(towers), sum(tokens)


@on_one_family
def test_an_image_is_computed_once_except_in_a_timed_batch(vlm):
    requests = [Request(Turn(IMAGES[0], question), Method(), Greedy(1)) for question in QUESTIONS]
    prompts = [vlm.encode(request.turn) for request in requests]
    vlm.time_under_load(requests, 3)  # The first call warms the model up.
    whole, image = sum(len(prompt.tokens) for prompt in prompts), prompts[0].image_tokens

    towers, tokens = work_of(vlm, lambda: replies_to(vlm, requests))
    assert towers == 1 and tokens < whole - 2 * image
    towers, tokens = work_of(vlm, lambda: vlm.time_under_load(requests, 3))
    assert towers == 3 and tokens == whole - 2 * len(prompts[0].prefix)
