"""`connect` and `compare` against the fake server: its knobs, its costs and its faults."""

import random
from base64 import b64decode
from io import BytesIO

import pytest
import yaml
from PIL import Image

from fake_server import shade, shades
from servers.helpers import AT_ONCE, asked, requests
from visual_depth import (
    Cascade,
    Downscale,
    FastV,
    InputError,
    Options,
    Resolution,
    Sample,
    Served,
    Then,
    compare,
    connect,
)
from visual_depth.backends.server import connection, wire
from visual_depth.backends.server import server as backend
from visual_depth.config.servers import Budget
from visual_depth.families.flops import Bill
from visual_depth.methods.method import Call, Method
from visual_depth.requests import Greedy, Letter, Request, Turn

SLOW_TOWER = {"seconds_a_token": 1.5e-4}
LIMIT = Options({"mm_processor_kwargs": {"max_pixels": 224**2}})


def rows_of(result):
    return {row["setting"]: row for row in result.table.to_dicts()}


@pytest.mark.parametrize("search", [False, True])
def test_a_knob_that_works_is_confirmed_and_one_that_is_ignored_never(serve, search):
    server = serve(**SLOW_TOWER)
    settings = [Options(detail="low"), Downscale(512), Downscale(224), Downscale(112), LIMIT]
    result = compare(connect(server.endpoint, "fake"), shades(30), settings, retain=0.7, search=search)
    rows = rows_of(result)
    assert result.best in (Downscale(224), LIMIT) and not rows["Downscale(112)"]["confirmed"]
    for label in ("Options(detail='low')", "Downscale(512)"):
        assert (rows[label]["ignored"], rows[label]["confirmed"], rows[label]["tokens_saved"]) == (True, False, 0)
    assert rows["Downscale(224)"]["tokens_saved"] == rows[LIMIT.label]["tokens_saved"] == pytest.approx(1 - 74 / 266)
    assert result.table["flops_saved"].is_null().all()
    # Base was timed on images that the server had seen. Its cache would have made base look the fastest.
    assert rows[result.best.label]["latency_saved"] > 0.1
    assert any(
        part.get("image_url", {}).get("detail") == "low"
        for body in server.questions
        for part in body["messages"][0]["content"][:1]
        if isinstance(part, dict)
    )


def test_a_limit_is_not_called_ignored_because_the_first_images_were_small(serve):
    samples = [Sample(str(n), shade(n, 448 if n % 3 == 0 else 224), "?", truth=[str(n)]) for n in range(12)]
    for seed in range(3):
        client = connect(serve().endpoint, "fake")
        assert not compare(client, samples, [Downscale(224)], search=True, seed=seed).table["ignored"].item()


def test_a_cascade_pays_for_both_passes(serve):
    server, prices = serve(), {"input": 2, "output": 10}
    samples = [
        Sample(str(n), shade(n) if n % 4 else shade(n).resize((896, 224)), "?", truth=[str(n)]) for n in range(20)
    ]
    client = connect(server.endpoint, "fake", prices=prices)
    result = compare(client, samples, [Cascade(Downscale(224), 0.9)], retain=0.7, minimise="money")
    (row,), (base, small, flat) = result.table.to_dicts(), (2 * tokens + 10 * 2 for tokens in (266, 74, 26))
    assert result.best and row["retained"] == 1
    assert row["money_saved"] == pytest.approx(1 - (0.75 * small + 0.25 * (flat + base)) / base)


def test_without_log_probabilities_a_cascade_always_asks_again(serve, tmp_path, caplog):
    server = serve()
    server.gives_logprobs = False
    for _ in range(2):
        server.requests.clear()
        result = compare(connect(server.endpoint, "fake"), shades(20), [Cascade(Downscale(224), 0.5)], store=tmp_path)
    assert result.table["tokens_saved"].item() < 0 and "gives no log-probabilities" in caplog.text
    assert not any(isinstance(body["messages"][0]["content"], str) for body in server.questions)


def test_a_server_that_varies_is_measured_against_itself(serve):
    server, noise = serve(), random.Random(0)
    server.fault = lambda body, number: {"message": {"content": "other"}} if noise.random() < 0.25 else None
    result = compare(connect(server.endpoint, "fake", in_flight=1), shades(150, truth=False), [Downscale(224)])
    agreement = result.replies.filter(setting="Downscale(224)")["exact_match"].mean()
    assert agreement < 0.75 and result.table["retained"].item() == pytest.approx(1, abs=0.15)


def test_replies_are_kept_until_an_endpoint_serves_another_model(serve, tmp_path):
    base, other = serve(), serve("small")

    def without_an_image():
        """How many such requests base gets. No timing is one."""
        base.requests.clear()
        compare(connect(base.endpoint, "fake"), shades(12), [Served(other.endpoint, "small")], store=tmp_path)
        return sum(isinstance(body["messages"][0]["content"], str) for body in base.questions)

    assert (without_an_image(), without_an_image()) == (12, 0)
    other.pixels_a_token, other.sharp = 32 * 32, 999  # Under the same name.
    result = compare(connect(base.endpoint, "fake"), shades(12), [Served(other.endpoint, "small")], store=tmp_path)
    assert result.table["retained"].item() == 0 and without_an_image() == 0
    base.pixels_a_token = 32 * 32
    assert without_an_image() == 12


@pytest.mark.parametrize("in_flight", [1, 5])
def test_so_many_requests_are_in_flight_and_no_more(serve, in_flight):
    server = serve(seconds=0.05)
    replies, _ = asked(server, 20, in_flight=in_flight)
    assert [replies[each].text for each in requests(20)] == list(map(str, range(20)))
    assert server.most_in_flight == in_flight


def test_replies_that_were_in_flight_together_are_stored_together(serve, monkeypatch):
    monkeypatch.setattr(backend, "GATHER_SECONDS", 60)
    server = serve(seconds=0.02)
    client = connect(server.endpoint, server.name, in_flight=5)
    client.prepare([])
    *full, last = map(len, client.answer(requests(23)))
    assert min(full, default=5) >= 5 and sum(full) + last == 23


@pytest.mark.parametrize("status", [408, 429, 500, 503])
def test_a_passing_fault_is_retried(serve, status):
    server = serve()
    server.fault = lambda body, number: (status, {"error": "busy"}, AT_ONCE) if number % 2 else None
    replies, error = asked(server, in_flight=1)
    assert (len(replies), error, len(server.requests)) == (8, None, 18)


def test_a_server_that_hangs_is_given_up_and_one_that_is_slow_is_not(serve, monkeypatch):
    monkeypatch.setattr(backend, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(connection, "ASKING_SECONDS", 0.5)
    assert asked(serve(seconds=0.3), 2)[1] is None
    server = serve()
    server.fault = lambda body, number: server.awake.clear() if number == 3 else None
    replies, error = asked(server, in_flight=1)
    assert len(replies) == 3 and "has stopped answering" in error


def test_the_waits_for_a_dead_server_add_up_to_under_a_minute(serve):
    assert backend.SILENCES * (backend.QUIET_SECONDS + connection.ASKING_SECONDS) < 60
    assert 3 * connection.ASKING_SECONDS + 2 < 60
    server = serve()
    server.close()
    assert "gave no answer: " in asked(server)[1] and "refused" in asked(server)[1]


@pytest.mark.parametrize("budget", [{"requests": 7}, {"tokens": 9000}, {"money": 0.02}])
def test_a_budget_is_never_exceeded(serve, budget):
    server = serve(seconds=0.01)
    server.fault = lambda body, number: (429, {}, AT_ONCE) if number == 3 else None
    replies, error = asked(server, 60, in_flight=8, budget=budget, prices={"input": 2, "output": 2})
    ((key, most),) = budget.items()
    spent = {"requests": len(server.requests), "tokens": server.tokens, "money": 2e-6 * server.tokens}[key]
    assert replies and 0.6 * most < spent <= most and f"`budget` of {most:,} in {key}" in error


def test_the_key_goes_to_its_own_endpoint_alone_and_into_no_error(serve, monkeypatch):
    for name, value in {"MINE": "sk-secret", "OPENAI_API_KEY": "sk-other", "OPENAI_ORG_ID": "org-secret"}.items():
        monkeypatch.setenv(name, value)
    base, other = serve(key="sk-secret"), serve("small")
    compare(connect(base.endpoint, "fake", api_key_env="MINE"), shades(2), [Served(other.endpoint, "small")])
    assert other.headers and "secret" not in str(other.headers) and "sk-other" not in str(other.headers)
    base.key = "new"
    error = asked(base, api_key_env="MINE")[1]
    assert "401" in error and "(the key)" in error and "sk-secret" not in error
    assert "UNSET, which `api_key_env` names, is not set" in asked(base, api_key_env="UNSET")[1]


def test_images_follow_no_redirect_and_no_proxy(serve, monkeypatch):
    server, stranger = serve(), serve()
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, stranger.endpoint.removesuffix("/v1"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    server.quirk = lambda body, answer: (307, {}, {"Location": f"{stranger.endpoint}/chat/completions"})
    assert "answered 307" in asked(server)[1] and not stranger.headers


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda url: connect(url.replace("//", "//me:sk-secret@"), "fake"), "holds no password"),
        (lambda url: connect(url.removeprefix("http://"), "fake"), "starts with http://"),
        (lambda url: connect(url, "fake", api_key_env="sk-secret"), "not the key itself"),
        (lambda url: connect(url, "fake", dtype="float16"), "`dtype` is for a model without"),
        (lambda url: connect(url, "fake", budget={"money": 1}), "needs `prices`"),
        (lambda url: Options({"messages": []}), "cannot set `messages`"),
        (lambda url: compare(connect(url, "fake"), shades(1), [FastV(0.5)]), "does not show its model's insides"),
        (lambda url: compare(connect(url, "fake"), shades(1), [Resolution(0.5)]), "use Downscale"),
        (lambda url: compare(connect(url, "fake"), shades(1), [Downscale(9)], minimise="money"), "needs the `prices`"),
    ],
)
def test_bad_input_is_refused_before_a_question_is_paid_for(serve, attempt, cause):
    server = serve()
    with pytest.raises(InputError, match=cause) as raised:
        attempt(server.endpoint)
    assert "sk-secret" not in str(raised.value) and not server.questions


def test_a_logged_chat_keeps_its_turns_and_a_body_may_leave_fields_out():
    turn = Turn(
        Sample("", [shade(1), shade(2)]).images,
        "",
        system="Be brief.",
        messages=(("user", ("A", None)), ("assistant", ("B",)), ("user", (None, "C"))),
    )
    setting = Then(Options(detail="low"), Options({"seed": 1}))
    request, call = Request(turn, setting, Greedy(7)), Call("e", "m", body={"max_tokens": None, "logprobs": None})
    body = wire.body_of(request, backend.call_for(setting, call), list(turn.images))
    system, first, reply, second = (message["content"] for message in body.pop("messages"))
    assert body == {"model": "m", "temperature": 0, "max_completion_tokens": 7, "seed": 1}
    assert (system, reply, first[0]["text"], second[1]["text"]) == ("Be brief.", "B", "A", "C")
    urls = [first[1]["image_url"], second[0]["image_url"]]
    assert [Image.open(BytesIO(b64decode(each["url"].partition(",")[2]))).getpixel((0, 0))[0] for each in urls] == [
        1,
        2,
    ]
    assert {each["detail"] for each in urls} == {"low"}


@pytest.mark.parametrize(
    ("said", "text", "mass"), [("The answer is B.", "B", 1), ("A dog.", "A dog.", 0), ("C", "C", 0)]
)
def test_a_letter_is_read_from_the_reply(said, text, mass):
    answer = {"choices": [{"message": {"content": said}, "finish_reason": "stop"}]}
    reply = wire.reply_of(answer, Request(Turn((), ""), Method(), Letter("AB")), Bill(1, 3, ""))
    assert (reply.text, reply.letter_mass) == (text, mass)


def test_replies_that_the_limit_cut_off_withhold_the_promise(serve):
    server = serve(**SLOW_TOWER)
    server.fault = lambda body, number: {"finish_reason": "length"}
    result = compare(connect(server.endpoint, "fake"), shades(20, truth=False), [Downscale(224)], retain=0.7)
    assert result.best is None and "were cut off" in result.note


def test_a_budget_may_be_typed_with_an_exponent():
    assert Budget(**yaml.safe_load("tokens: 2e6")).tokens == 2_000_000


@pytest.mark.parametrize("search", [False, True])
def test_another_endpoint_with_the_same_model_and_tokens_is_timed(serve, search):
    slow, fast = serve(seconds=0.12), serve(seconds=0.01)
    result = compare(connect(slow.endpoint, "fake"), shades(20), [Served(fast.endpoint)], retain=0.7, search=search)
    assert result.best == Served(fast.endpoint) and result.table["latency_saved"].item() > 0.5
