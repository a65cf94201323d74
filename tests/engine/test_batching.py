"""Many samples in one batch give what each gives alone."""

import random
import threading
from dataclasses import replace

import pytest
import torch

from some_families import on_one_family
from tiny_models import LAYERS, picture
from visual_depth import Cut, FastV, InputError, Substitute, load_model
from visual_depth.backends.engine import generate as generating
from visual_depth.backends.engine.attention import ALIGNMENT, bias_hiding
from visual_depth.backends.engine.batching import Batcher, one_ahead
from visual_depth.backends.engine.generate import generate, replies_to
from visual_depth.requests import Beams, Greedy, Request, Turn

TEXT = "What is this?"
TURNS = [
    Turn((picture(1),), TEXT),
    Turn((picture(2, 70, 24), picture(3, 24, 50)), TEXT * 2),
    Turn((), "No image"),
    Turn((picture(4),), "And this?"),
]
METHODS = [*map(Cut, range(LAYERS + 1)), Substitute("image", 0, 2), Substitute("text", 1, LAYERS)]


@pytest.fixture(scope="module")
def expected(oracle):
    """Each turn has methods and a length of its own."""
    return {
        Request(turn, method, Greedy(4 + index), reference=turn): oracle.generate(
            oracle.inputs(list(turn.images), turn.text), method, 4 + index
        )
        for index, turn in enumerate(TURNS)
        for method in METHODS[index % 2 :]
    }


@pytest.mark.parametrize(("budget", "several"), [(1, True), (400_000, True), (None, False)])
def test_tokens_equal_the_oracles_whatever_the_batch_size_and_order(vlm, expected, budget, several, monkeypatch):
    monkeypatch.setattr(vlm, "budget", budget)
    batches = list(generate(vlm, random.Random(budget or 0).sample(list(expected), len(expected))))
    assert {request: reply.token_ids for batch in batches for request, reply in batch.items()} == expected
    assert (len(batches) > 1) == several


@on_one_family
def test_out_of_memory_halves_the_batch_and_loses_nothing(vlm, expected, monkeypatch):
    sizes, prefill = [], generating.prefill

    def cramped(decoder, paths, **options):
        sizes.append(len(paths))
        if len(paths) > 6:
            raise torch.OutOfMemoryError
        return prefill(decoder, paths, **options)

    monkeypatch.setattr(generating, "prefill", cramped)
    assert [reply.token_ids for reply in replies_to(vlm, list(expected))] == list(expected.values())
    assert sizes[0] == len(expected)


def test_strategies_and_methods_mix_in_one_batch(vlm):
    requests = [
        Request(turn, method, strategy)
        for turn in TURNS[:2]
        for method, strategy in ((FastV(0.5), Beams(5, 3)), (Cut(1), Greedy(1)), (Cut(3), Beams(7, 2)))
    ]
    assert replies_to(vlm, requests) == [replies_to(vlm, [request])[0] for request in requests]


@on_one_family
def test_a_replica_never_shares_a_batch_with_its_original(vlm):
    base = Request(TURNS[0], Cut(LAYERS), Greedy(3), reference=TURNS[0])
    again = replace(base, replica=1)
    assert [list(batch) for batch in generate(vlm, [again, base])] == [[base], [again]]


@on_one_family
def test_a_turn_that_two_samples_ask_is_prefilled_once(vlm, monkeypatch):
    sizes, prefill = [], generating.prefill

    def counted(decoder, paths, **options):
        sizes.append(len(paths))
        return prefill(decoder, paths, **options)

    monkeypatch.setattr(generating, "prefill", counted)
    first, second = TURNS[:2]
    own, wrong = (Request(first, Cut(LAYERS), Greedy(3), reference) for reference in (first, second))
    replies = replies_to(vlm, [own, wrong, replace(wrong, turn=second)])
    assert sizes == [2] and replies[0].token_ids == replies[1].token_ids
    assert replies[0].first_token_kl == 0 < replies[1].first_token_kl


def test_a_bias_keeps_the_row_alignment_that_cuda_demands():
    bias = bias_hiding(torch.rand(3, 21) > 0.5, torch.zeros(1))
    for copy in (bias, bias[1:], bias[torch.tensor([0, 2])], bias.to(torch.float64)):
        assert copy[:, None, None, :21].stride(0) % ALIGNMENT == 0


def test_overflow_in_float16_stops_the_work_with_advice(tiny_folder):
    vlm = load_model(tiny_folder("llava"), dtype="float16")
    calls = []

    def overflow_from_the_third_call(_, __, output):
        calls.append(None)
        return output * 1e9 if len(calls) > 2 else output

    vlm.decoder.layers[1].register_forward_hook(overflow_from_the_third_call)
    vlm.end_tokens = []
    with pytest.raises(InputError, match=r"logits are not finite in float16.*bfloat16"):
        vlm.sweep([picture(1)], TEXT, [Cut(LAYERS)], 5)
    with pytest.raises(InputError, match="states are not finite in float16"):
        vlm.states([picture(1)], TEXT)


def test_a_batch_pixels_fit_the_host_however_large_the_device(tiny_folder):
    batcher = Batcher(load_model(tiny_folder("llava"), memory_gb=1000))
    turns = [Turn((picture(n),), "What?") for n in range(6)]
    requests = [Request(turn, Cut(cut), Greedy(2)) for turn in turns for cut in (0, 1)]
    ((first, *_),) = batcher.batches(requests)
    batcher.pixel_budget = 2 * first.processed.nbytes
    assert [len(batch) for batch in batcher.batches(requests)] == [4, 4, 4]


@pytest.mark.parametrize(("device", "in_this_thread"), [("cpu", True), ("cuda", False)])
def test_only_a_gpus_batches_are_prepared_in_another_thread(device, in_this_thread):
    caller = threading.get_ident()
    made = ((number, threading.get_ident() == caller) for number in range(3))
    assert list(one_ahead(made, torch.device(device))) == [(number, in_this_thread) for number in range(3)]
