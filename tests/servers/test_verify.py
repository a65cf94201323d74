"""`verify` as a quality gate, and throughput under load."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import polars as pl
import psutil
import pytest

from benchmarks.unseen import unseen
from decisions.scripted import Scripted, pixel
from fake_server import shade_in
from servers.helpers import answer_of, config_for, questions
from visual_depth import Method, Resolution
from visual_depth.backends.backend import Disturbed
from visual_depth.cli import main
from visual_depth.export.deployed import Deployed, resident_bytes, with_children
from visual_depth.requests import Greedy, Request, Turn


@pytest.fixture
def server(serve):
    """A server whose Downscale(224) is exported to `out`, and 60 rows of new data."""
    server = serve(seconds_a_token=6e-5)
    answer_of(config_for(server, questions(16), model={"prices": {"input": 10, "output": 0}}))
    assert main(["export", "results", "out"]) == 0
    Path("new.jsonl").write_text("\n".join(map(json.dumps, questions(60))))
    return server


@pytest.fixture
def verify(capsys):
    def verified(*options, data="new.jsonl"):
        capsys.readouterr()
        return main(["verify", "out", "--data", data, "--json", *options]), json.loads(capsys.readouterr().out)

    return verified


def test_it_stops_once_the_quality_is_confirmed_and_only_strict_fails_an_open_question(server, verify):
    status, found = verify()
    assert (status, found["quality"], found["retain"], found["against"]) == (0, "confirmed", 0.7, "truth")
    assert found["n"] == 12 and 0.7 <= found["low"] <= found["retained"] == 1 and not found["lost"]
    assert [found["alone"][side]["cost_of_1000"] for side in ("base", "setting")] == pytest.approx([2.66, 0.74])
    assert [verify("--limit", "5", *more)[0] for more in ([], ["--strict"])] == [0, 1]
    assert verify("--retain", "0.99")[1]["quality"] == "undecided"


def test_when_its_minutes_are_over_it_ends_the_round_and_reports(server, verify, capsys):
    status, found = verify("--minutes", "0")
    assert (status, found["quality"], found["n"]) == (0, "undecided", 4) and found["latency_saved"] > 0
    assert main(["verify", "out", "--data", "new.jsonl", "--minutes", "-1"]) and "minutes" in capsys.readouterr().err


def test_sides_that_had_different_threads_are_not_compared():
    class LosesACore(Scripted):
        def on_progress(self, done):
            pass

        def time(self, request, methods):
            threads = 1 if next(self.calls) == 1 else 2
            timings = super().time(request, methods).items()
            return {method: replace(each, ms=each.ms / threads, threads=threads) for method, each in timings}

    class Here(Deployed):
        def _bytes_in_use(self, setting):
            return int

    half = Resolution(0.5)
    backend, asked = Here(LosesACore()), [Request(Turn((pixel(n),), "Say 1"), Method(), Greedy(1)) for n in range(2)]
    list(backend.answer(replace(each, method=method) for each in asked for method in (Method(), half)))
    with pytest.raises(Disturbed):
        backend.time(asked[0], [Method(), half])
    assert [each.ms for each in backend.time(asked[0], [Method(), half]).values()] == [5000, 2500]
    assert [each.timing.ms for each in backend.comparable(half)] == [2500]


def test_a_regression_exits_with_1_and_names_its_samples(server, verify, capsys):
    server.sharp = 300
    status, found = verify()
    assert (status, found["quality"], found["retained"]) == (1, "regressed", 0) and found["high"] < 0.7
    assert len(found["lost"]) == found["n"] < 20
    assert all((row["sample"], row["text"]) == (f"q{row['base_text']}", "unknown") for row in found["lost"])
    assert main(["verify", "out", "--data", "new.jsonl"]) == 1
    said = capsys.readouterr().out
    assert "The quality has regressed" in said and f"'{found['lost'][0]['sample']}': " in said


def test_without_labels_a_server_that_varies_is_not_taken_for_a_regression(server, verify):
    Path("plain.jsonl").write_text("\n".join(json.dumps(row | {"answer": None}) for row in questions(40)))
    server.fault = lambda body, number: {"message": {"content": str(number % 5 < 2)}} if shade_in(body)[0] % 2 else None
    assert verify("--retain", "0.95", data="plain.jsonl")[1]["quality"] != "regressed"
    server.fault, server.sharp = lambda body, number: None, 300
    status, found = verify(data="plain.jsonl")
    assert (status, found["quality"], found["against"]) == (1, "regressed", "base")


def batching(server, seconds=0.03):
    """Has the server take in any request in the same time, one after another, and then work on all of them at once."""
    gate = threading.Lock()

    def fault(body, number):
        with gate:
            time.sleep(seconds)

    server.fault, server.seconds_a_token = fault, 2e-4
    return server


@pytest.mark.slow
def test_a_setting_that_is_faster_alone_but_not_under_load_is_not_recommended_for_throughput(serve, verify):
    server = batching(serve())
    alone, loaded = (
        answer_of(config_for(server, questions(12), recommendation={"retain": 0.6, "minimise": aim, "hourly_rate": 36}))
        for aim in ("latency", "throughput")
    )
    assert alone["recommended"] and alone["latency_saved"] > 0.25
    assert not loaded["recommended"] and server.most_in_flight == 4

    assert main(["export", "results", "out", "--setting", "Downscale(224)"]) == 0
    _, found = verify("--in-flight", "6", data="rows.jsonl")
    load = found["under_load"]
    assert found["latency_saved"] > 0.25 and abs(load["latency_saved"]) < 0.1 and server.most_in_flight == 6
    # It takes in one request every 30 ms, so each waits for the five others, and 1,000 take half a minute.
    assert load["base"]["replies_per_second"] == pytest.approx(1 / 0.03, rel=0.2)
    assert load["base"]["median_s"] == pytest.approx(0.18, rel=0.2) == load["setting"]["median_s"]
    assert load["base"]["cost_of_1000"] == pytest.approx(0.3, rel=0.2)


def test_a_saving_that_holds_under_load_is_recommended_with_its_throughput(serve):
    server, bar = serve(seconds_a_token=3e-4), {"retain": 0.6, "minimise": "throughput"}
    answer = answer_of(config_for(server, questions(10), model={"in_flight": 2}, recommendation=bar, search=None))
    assert answer["recommended"] and answer["load"].startswith("With 2 requests in flight, the replies a second go")


def test_a_servers_memory_includes_its_child_processes():
    child = "import sys; held = b'x' * 200_000_000; print(flush=True); sys.stdin.read()"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        own = [psutil.Process(process.pid)]
        assert resident_bytes(own) < 200_000_000 < resident_bytes(with_children(own))


@pytest.mark.parametrize("fields", [None, {"number": "Which?"}])
def test_the_table_of_unseen_images_has_all_that_the_search_left(serve, verify, fields):
    rows = [{"image": row["image"], "number": row["answer"]} if fields else row for row in questions(40)]
    server = serve(seconds_a_token=6e-5)
    answer = answer_of(config_for(server, rows, dataset={"limit": 30} | ({"fields": fields} if fields else {})))
    unseen(Path("my.yaml")).write_parquet("unseen.parquet")
    assert main(["export", "results", "out"]) == 0
    seen = set(pl.read_parquet("results/scores/methods/m/d.parquet").filter(control="base")["text"])
    server.fault = lambda body, number: asked.add(str(shade_in(body)[0]))
    asked = set()
    _, found = verify("--retain", "0.99", data="unseen.parquet")
    assert (found["against"], found["retained"], found["n"]) == ("truth", 1, 40 - answer["images"])
    assert not asked & seen and len(asked | seen) == 40
