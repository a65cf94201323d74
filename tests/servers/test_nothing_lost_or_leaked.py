"""Paid replies stay, a budget holds, and prompts, addresses and keys go only where their owner said."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest

from fake_server import is_probe, shade, shades
from in_process import make
from servers.helpers import ANSWER, answer_of, asked, config_for, logged, questions
from visual_depth import Downscale, InputError, Served, compare, connect, load_cut
from visual_depth.backends.server import faults
from visual_depth.cli import main
from visual_depth.store import parquet

PRICES = {"input": 2, "output": 2}


def stored_keys():
    return set(pl.read_parquet("results/cache/replies/m/d/*.parquet")["key"])


@pytest.mark.parametrize("search", [{}, None])
@pytest.mark.parametrize("change", ["down", "another model", "retain"])
def test_clean_keeps_the_replies_that_it_cannot_show_to_be_unwanted(serve, next_run, monkeypatch, change, search):
    server = serve()
    answer_of(config_for(server, questions(12), search=search))
    paid, bar = stored_keys(), {"retain": 0.9 if change == "retain" else 0.7}
    config_for(server, questions(12), model={"prices": PRICES}, search=search, recommendation=bar)
    server.pixels_a_token += 99 * (change == "another model")
    if change == "down":
        server.close()
        monkeypatch.setattr("openai._base_client.time.sleep", lambda seconds: None)
    next_run()
    assert main(["clean", "--config", "my.yaml", "--yes"]) == 0 and stored_keys() == paid


def contents(folder):
    files = sorted(Path(folder).rglob("*.parquet"))
    return "".join(
        str(pl.read_parquet(path).rows()) + json.dumps(parquet.read_footer(path).provenance) for path in files
    )


@pytest.mark.parametrize("search", [{}, None])
def test_a_pack_holds_no_prompt_no_body_and_no_address(serve, monkeypatch, search):
    monkeypatch.setenv("SECRET_VARIABLE", "k")
    server, other = serve(), serve("small")
    rows = [logged(n, stop=["secret stop"]) for n in range(8)]
    for row in rows:
        row["messages"].insert(0, {"role": "system", "content": "secret system prompt"})
    elsewhere = {"use": "Served", "endpoint": other.endpoint, "source": "small", "launch": "serve --token secret"}
    model = {"body": {"user": "secret user", "tenant": 987654321}, "api_key_env": "SECRET_VARIABLE"}
    methods = [elsewhere, {"use": "Cascade", "first": elsewhere, "threshold": 0.5}]
    make(
        config_for(server, rows, methods, model, {"prompt": "secret words"}, search=search),
        ANSWER,
        "tables/methods.parquet",
    )
    assert main(["pack", "results", "packed"]) == main(["audit", "packed", "--strict"]) == 0
    packed = contents("packed")
    assert "Served(small at server " in packed and main(["table", "packed", "methods"]) == 0
    for private in ("secret", "987654321", "127.0.0.1", "which?"):
        assert private in contents("results").lower() and private not in packed.lower()


def test_neither_do_the_published_packs():
    packed = contents(Path(__file__).parents[2] / "docs" / "results")
    assert not [private for private in ('"body":', '"endpoint"', '"system": "', "127.0.0.1") if private in packed]


def test_an_export_sends_a_key_only_where_its_owner_has_sent_it_or_says_that_it_may_go(serve, monkeypatch, capsys):
    monkeypatch.setenv("MINE", "sk-mine")
    monkeypatch.setenv("CLOUD", "sk-cloud")
    server, stranger = serve(key="sk-mine"), serve()
    answer_of(config_for(server, questions(20), model={"api_key_env": "MINE"}))
    assert main(["export", "results", "out"]) == 0 and load_cut("out").answer([shade(3)], "?") == "3"
    record = json.loads(Path("out/visual_depth.json").read_text())
    served = {"use": "Served", "endpoint": stranger.endpoint, "api_key_env": "CLOUD"}
    for changes in ({"endpoint": stranger.endpoint}, {"api_key_env": "CLOUD"}, {"method": served}):
        Path("out/visual_depth.json").write_text(json.dumps(record | changes))
        with pytest.raises(InputError, match="would send the key in"):
            load_cut("out")
        assert main(["verify", "out", "--data", "rows.jsonl"]) == 1 and "--key" in capsys.readouterr().err
    assert not stranger.headers and "sk-cloud" not in str(server.headers)

    Path("out/visual_depth.json").write_text(json.dumps(record))
    shutil.rmtree("cache")  # As on another machine.
    with pytest.raises(InputError, match="would send the key in MINE"):
        load_cut("out")
    assert load_cut("out", keys={server.endpoint: "MINE"}).answer([shade(3)], "?") == "3"


def test_the_clients_own_headers_reach_only_the_endpoint_that_they_were_set_for(serve, monkeypatch):
    server, gateway = serve(key="sk-mine"), serve("gate")
    monkeypatch.setenv("MINE", "sk-mine")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer secret\nX-Gateway: secret\nUser-Agent: secret")
    monkeypatch.setenv("OPENAI_BASE_URL", gateway.endpoint)
    compare(connect(server.endpoint, "fake", api_key_env="MINE"), shades(2), [Served(gateway.endpoint, "gate")])
    assert "'x-gateway': 'secret'" in str(gateway.headers).lower() and "sk-mine" not in str(gateway.headers)
    answer_of(config_for(server, questions(20), model={"api_key_env": "MINE"}))
    shade(7).save("7.png")
    assert main(["export", "results", "out"]) == 0
    ran = subprocess.run(
        [sys.executable, "out/run.py", "7.png", "--question", "?"], capture_output=True, env=os.environ
    )
    assert ran.stdout == b"7\n" and "secret" not in str(server.headers)


def test_a_budget_holds_when_thinking_is_counted_only_in_the_total_and_exceeds_the_limit(serve):
    server, billed = serve(), []

    def thinking(body, answer):
        answer["usage"]["total_tokens"] = answer["usage"]["prompt_tokens"] + 9000
        billed.append(2e-6 * answer["usage"]["total_tokens"])

    server.quirk = thinking
    replies, error = asked(server, 40, in_flight=8, prices=PRICES, budget={"money": 0.2})
    assert replies and 0.12 < sum(billed) <= 0.2 and "`budget` of 0.2 in money" in error


def test_a_budget_holds_when_attempts_time_out_and_are_billed(serve, monkeypatch):
    monkeypatch.setattr(faults, "FIRST_PAUSE", 0)
    server = serve()
    server.quirk = lambda body, answer: time.sleep(0.3) if not is_probe(body) and server.asked % 3 else None
    _, error = asked(server, 60, in_flight=1, timeout=0.1, budget={"tokens": 12_000})
    assert "`budget` of 12,000 in tokens" in error and server.tokens <= 12_000


def test_a_model_with_prices_has_a_budget_unless_its_owner_lifts_it(serve):
    server, dear = serve(), {"input": 500, "output": 500}
    replies, error = asked(server, 60, prices=dear)
    assert replies and 500e-6 * server.tokens <= 5 and "that is the default" in error
    assert asked(server, 60, prices=dear, budget={})[1] is None
    with pytest.raises(InputError, match="that is the default"):
        compare(connect(server.endpoint, "fake"), shades(60), [Downscale(99), Served(source="b", prices=dear)])
