"""A request that fails is an outcome, a passing fault is waited out, and an outage stops the run."""

import time
from pathlib import Path

import polars as pl
import pytest

from fake_server import is_probe, shade, shade_in, shades
from in_process import make
from servers.helpers import AT_ONCE, answer_of, asked, config_for, questions
from visual_depth import Downscale, Options, Sample, compare, connect
from visual_depth.backends.server import client, faults
from visual_depth.cli import main

FILTER = (400, {"error": {"code": "content_filter", "message": "the prompt was filtered"}}, {})
FAILURES = [
    (FILTER, "filtered"),
    ({"finish_reason": "content_filter"}, "filtered"),
    ({"message": {"content": None, "refusal": "I cannot"}}, "refused by the model"),
    (
        {"message": {"content": None, "reasoning_content": "Hm"}, "finish_reason": "length"},
        "out of tokens before its answer",
    ),
    ((400, {"error": {"message": "the prompt is too long"}}, {}), "rejected by the server"),
    ((500, {"error": "cannot read this image"}, AT_ONCE), "server error"),
]


def compared(server, samples, settings=None, **options):
    return compare(
        connect(server.endpoint, "fake"),
        samples,
        settings or [Downscale(224)],
        retain=0.7,
        minimise="tokens",
        **options,
    )


@pytest.mark.parametrize(("fault", "cause"), FAILURES)
def test_a_sample_that_base_cannot_answer_is_left_out_named_and_paid_for_once(serve, fault, cause):
    server = serve()
    server.fault = lambda body, number: fault if shade_in(body)[0] == 7 else None
    result = compared(server, shades(20), store="store")
    assert result.best == Downscale(224) and result.table["n", "retained"].row(0) == (19, 1)
    assert f"base could not answer: 1 {cause} (7)" in result.note and "right 100%" in result.note
    assert result.table["tokens_saved"].item() == pytest.approx(1 - 74 / 266)
    server.requests.clear()
    assert compared(server, shades(20), store="store").best and 7 not in {
        shade_in(body)[0] for body in server.questions
    }


@pytest.mark.parametrize("truth", [True, False])
@pytest.mark.parametrize("fault", [FILTER, {"message": {"content": ""}}])
def test_a_setting_that_fails_where_base_answered_loses_those_samples(serve, fault, truth):
    server = serve()
    server.fault = lambda body, number: fault if shade_in(body)[1] == 224 and shade_in(body)[0] % 2 else None
    result = compared(server, shades(20, truth), [Downscale(224), Downscale(336)])
    assert result.best == Downscale(336) and result.table["n", "retained"].row(0) == (20, 0.5)
    assert result.table["tokens_saved"][0] == pytest.approx(1 - 74 / 266)


def test_a_setting_that_always_fails_does_not_hold_up_the_others_of_its_method(serve):
    server = serve()
    server.fault = lambda body, number: (400, {"error": "too small"}, {}) if shade_in(body)[1] == 9 else None
    assert compared(server, shades(20), [Downscale(9), Downscale(224)]).best == Downscale(224)


def test_an_empty_reply_is_right_where_bases_is_empty(serve):
    server = serve()
    server.fault = lambda body, number: {"message": {"content": ""}} if shade_in(body)[0] in range(6) else None
    result = compared(server, shades(20, truth=False))
    assert result.best and result.table["n", "retained"].row(0) == (20, 1)


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("share", [0.4, 1])
def test_too_many_of_bases_failures_withhold_the_answer(serve, share, search):
    server = serve()
    server.fault = lambda body, number: FILTER if shade_in(body)[0] in range(round(50 * share)) else None
    result = compared(server, shades(50), search=search)
    assert result.best is None and "No answer. Base could not answer" in result.note


@pytest.mark.parametrize("seed", [0, 3, 4])
def test_a_search_comes_to_its_answer_though_base_fails_on_its_first_images(serve, seed):
    server, samples = serve(), shades(40, truth=seed % 2)
    compared(server, samples, search=True, seed=seed)
    first = list(dict.fromkeys(shade_in(body)[0] for body in server.questions if shade_in(body)[0] is not None))
    failing = first[: 1 + seed // 2]
    server.fault = lambda body, number: FILTER if shade_in(body)[0] in failing else None
    assert compared(server, samples, search=True, seed=seed).best == Downscale(224)


@pytest.mark.parametrize("search", [{}, None])
def test_a_study_goes_on_past_failures_and_its_tables_and_report_say_so(serve, capsys, search):
    server, bad = serve(), {"use": "Options", "body": {"strange": 1}}
    unknown = (400, {"error": "Unrecognized request argument: strange"}, {})
    server.fault = lambda body, number: FILTER if shade_in(body)[0] == 7 else unknown if "strange" in body else None
    config = config_for(server, questions(30), [{"use": "Downscale", "longest_edge": 224}, bad], search=search)
    answer = answer_of(config)
    assert (
        answer["setting"] == "Downscale(224)"
        and "Options(strange=1) lost samples that base answered" in answer["others"][0]
    )
    make(config, "report.html")
    means = dict(
        pl.read_parquet("results/tables/methods.parquet")
        .filter(metric="exact_match", against="base")["setting", "mean"]
        .rows()
    )
    assert means == {"Downscale(224)": 1, "Options(strange=1)": 0}
    assert search is not None or "1 filtered (q7)" in Path("results/report.html").read_text()
    assert main(["export", "results", "out"]) == 0
    main(["verify", "out", "--data", "rows.jsonl", "--limit", "30", "--retain", "0.99"])
    assert "29 of 29 replies equal base" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((500, {"error": "out of memory"}, AT_ONCE), "answered 500.*out of memory"),
        ((503, {"error": "loading"}, AT_ONCE), "answered 503"),
        ((429, {"error": {"code": "insufficient_quota"}}, {}), "insufficient_quota"),
        ((400, {"error": "Unsupported parameter: 'store'"}, {}), "'store'.*drop_fields"),
        ((200, {"usage": {"prompt_tokens": 1}}, {}), "no chat completion"),
    ],
)
def test_what_would_fail_for_every_sample_stops_the_run_and_is_not_stored(serve, fault, cause):
    server = serve()
    server.quirk = lambda body, answer: fault if server.asked > 3 else None
    replies, error = asked(server, in_flight=1)
    assert [reply.failure for reply in replies.values()] == [None] * 3
    with pytest.raises(ValueError, match=f"sample '.', under base: .*{cause}"):
        raise ValueError(error)


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [
        ((200, {"error": {"code": 429, "message": "busy"}}, {}), faults.FIRST_PAUSE),
        ((200, {"error": {"message": "Rate limit reached. Please try again in 1m3.5s."}}, {}), 63.5),
        ((429, [{"error": {"details": [{"retryDelay": "37s"}]}}], {}), 37),
        ((429, {"error": "Try again in 20ms"}, {}), 0.02),
        ((429, {}, {"Retry-After": "41"}), 41),
    ],
)
def test_a_rate_limit_is_waited_out_for_as_long_as_it_says(serve, monkeypatch, fault, seconds):
    server, waits = serve(), []
    monkeypatch.setattr(client, "time", type("Clock", (), {"sleep": waits.append, "monotonic": time.monotonic}))
    server.fault = lambda body, number: fault if number < 9 else None
    replies, error = asked(server, 2, in_flight=1)
    assert (len(replies), error, len(waits), waits[0]) == (2, None, 8, seconds)


@pytest.mark.parametrize("hangs", [1, 99])
def test_a_hung_request_is_given_up_at_the_pace_of_the_others(serve, monkeypatch, hangs):
    monkeypatch.setattr(client, "LEAST_SECONDS", 0.3)
    monkeypatch.setattr(client, "SECONDS_A_TOKEN", 0)
    server, hung = serve(), []

    def hang(body, number):
        if shade_in(body)[0] == 2 and len(hung) < hangs:
            hung.append(number)
            while not server.is_closed:
                time.sleep(0.05)

    server.fault = hang
    replies, error = asked(server, 4, in_flight=1)
    outcomes = [reply.failure or reply.text for reply in replies.values()]
    assert (outcomes, error) == (["0", "1", "2" if hangs == 1 else "timed out", "3"], None)


def test_a_failure_does_not_pass_for_a_quick_and_cheap_reply(serve):
    server = serve(seconds=0.03)
    server.fault = lambda body, number: FILTER if "quick" in body else None
    result = compare(connect(server.endpoint, "fake"), shades(6), [Options({"quick": 1})])
    assert result.table["latency_saved", "tokens_saved", "ignored"].row(0) == (None, 0, False)


def test_a_thinking_model_gets_room_for_a_choice(serve):
    server = serve()
    thinking = {"message": {"content": ""}, "finish_reason": "length"}
    letter = lambda body: {"message": {"content": "AB"[(shade_in(body)[0] or 0) % 2]}}  # noqa: E731
    server.fault = lambda body, number: thinking if body["max_tokens"] < 900 and not is_probe(body) else letter(body)
    samples = [Sample(str(n), shade(n), "Odd?", ["no", "yes"], "AB"[n % 2]) for n in range(20)]
    assert "Raise `max_new_tokens`" in compared(server, samples, store="store").note
    assert compared(server, samples, store="store", max_new_tokens=1000).best == Downscale(224)
