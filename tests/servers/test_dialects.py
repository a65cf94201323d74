"""Hosted and proxied servers that differ from OpenAI's API."""

import itertools
from pathlib import Path

import pytest

from fake_server import images_in, is_probe, shades
from in_process import make
from servers.helpers import answer_of, asked, config_for, questions
from visual_depth import Downscale, Options, compare, connect
from visual_depth.cli import main

RIGHT = ["0", "1", "2"]


def texts(server, **keys):
    replies, error = asked(server, 3, in_flight=1, **keys)
    return error or [reply.text for reply in replies.values()]


def reasoning_model(body, answer):
    for name in ("max_tokens", "temperature", "logprobs"):
        if name in body:
            return 400, {"error": {"message": f"Unsupported parameter: '{name}' is not supported with this model."}}, {}
    if is_probe(body) and body["max_completion_tokens"] < 100:
        return 400, {"error": {"message": "Could not finish the message because the output limit was reached."}}, {}
    return None


def test_a_reasoning_model_is_asked_and_exported_in_the_form_that_it_takes(serve):
    server = serve()
    server.quirk = reasoning_model
    assert answer_of(config_for(server, questions(20)))["confirmed"]
    assert server.questions[0].keys() == {"model", "messages", "max_completion_tokens"}
    assert main(["export", "results", "out"]) == 0
    assert "'fields': {'model': 'fake', 'max_completion_tokens': 64}" in Path("out/run.py").read_text().replace(
        '"', "'"
    )


def test_a_router_takes_no_low_limit_and_its_providers_void_no_reply(serve):
    server, providers = serve(), itertools.count()

    def routed(body, answer):
        answer["provider"] = number = next(providers)
        answer["usage"]["prompt_tokens"] += number * is_probe(body) * bool(images_in(body))
        return (400, {"error": "max_tokens must be at least 16"}, {}) if body["max_tokens"] < 16 else None

    server.quirk = routed
    for blind_requests in (12, 0):
        server.requests.clear()
        compare(connect(server.endpoint, "fake"), shades(12), [Downscale(224)], store="store")
        assert sum(not images_in(body) for body in server.questions) == blind_requests


@pytest.mark.parametrize(
    "listing",
    [
        (200, {"data": [{"id": "another"}]}, {}),
        (403, {"error": "no scope"}, {}),
        (401, {}, {}),
        (200, [], {}),
        (200, "?", {}),
    ],
)
def test_a_request_decides_whether_a_model_is_served(serve, listing):
    server = serve()
    server.listing = listing
    assert texts(server) == RIGHT


def test_the_listing_explains_a_request_that_fails(serve, caplog):
    server = serve("faek")
    server.listing = 200, {"data": [{"id": "fake"}, {"id": "other"}]}, {}
    assert texts(server) == RIGHT and "is not among that server's listed models" in caplog.text
    server.quirk = lambda body, answer: (404, {"error": "no such model"}, {})
    assert "no such model" in texts(server) and "the nearest of its models is 'fake'" in texts(server)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: {"finish_reason": "eos"},
        lambda text: {"finish_reason": None},
        lambda text: {
            "message": {"content": [{"type": "thinking", "thinking": [{"text": "Hm"}]}, {"type": "text", "text": text}]}
        },
        lambda text: {"message": {"content": text, "reasoning_content": "Hm", "tool_calls": [], "refusal": None}},
        lambda text: {"logprobs": {"tokens": [text], "token_logprobs": [-0.1]}},
    ],
)
def test_other_forms_of_a_finished_reply_are_read(serve, change):
    server = serve()
    server.quirk = lambda body, answer: (choice := answer["choices"][0]).update(change(choice["message"]["content"]))
    assert texts(server) == RIGHT


@pytest.mark.parametrize("search", [{}, None])
def test_a_server_that_counts_no_image_tokens_is_judged_by_time(serve, search):
    server = serve(seconds_a_token=4e-4)
    server.quirk = lambda body, answer: answer["usage"].update(prompt_tokens=10)
    answer = answer_of(config := config_for(server, questions(20), search=search))
    assert (answer["setting"], answer["confirmed"], answer["tokens_saved"]) == ("Downscale(224)", True, None)
    assert answer["latency_saved"] > 0.3 and "counts no tokens for an image" in answer["note"]
    make(config, "report.html")


def test_thinking_that_only_the_total_shows_is_paid_for(serve):
    server = serve()

    def thinking(body, answer):
        usage = answer["usage"]
        usage["total_tokens"] = usage["prompt_tokens"] + (900 if usage["prompt_tokens"] < 100 else 600)

    server.quirk, prices = thinking, {"input": 0.3, "output": 2.5}
    result = compare(connect(server.endpoint, "fake", prices=prices), shades(20), [Downscale(224)], minimise="money")
    assert result.table["money_saved"].item() == pytest.approx(1 - (74 * 0.3 + 900 * 2.5) / (266 * 0.3 + 600 * 2.5))


def test_cached_text_has_its_own_price_and_an_image_that_a_study_repeats_has_not(serve):
    server, seen = serve(), set()

    def caching(body, answer):
        usage, images = answer["usage"], tuple(images_in(body))
        usage["prompt_tokens"] += 1000
        usage["prompt_tokens_details"] = {"cached_tokens": usage["prompt_tokens"] if images in seen else 1000}
        seen.add(images)

    server.quirk, prices = caching, {"input": 1, "cached_input": 0.1, "output": 0}
    client = connect(server.endpoint, "fake", prices=prices, in_flight=1)
    saved = compare(client, shades(8), [Downscale(224), Options({"seed": 1})]).table["money_saved"]
    assert saved.to_list() == pytest.approx([1 - (74 + 100) / (266 + 100), 0])
