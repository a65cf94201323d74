"""A served model through the real command: from `init` to `verify`."""

import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import yaml

from fake_server import shade
from tiny_study import COMMAND
from visual_depth import load_cut
from visual_depth.cli import main

pytestmark = pytest.mark.slow
KEY = "sk-0123456789secret"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_KEY", KEY)
    for index in range(30):
        shade(index).save(f"{index}.png")
    Path("t.csv").write_text("\n".join(["image,question,answer", *(f"{n}.png,Which shade?,{n}" for n in range(30))]))


def run(status=0):
    done = subprocess.run([*COMMAND, "run", "--config", "my.yaml"], capture_output=True, text=True, timeout=600)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def edit(model=(), **keys):
    config = yaml.safe_load(Path("my.yaml").read_text()) | keys
    config["models"][0] |= dict(model)
    Path("my.yaml").write_text(yaml.safe_dump(config))


def test_a_search_on_a_server_ends_in_an_export_that_is_verified_there(table, serve, capsys):
    server = serve(seconds_a_token=4e-4, key=KEY)
    assert (
        main(f"init my.yaml --model fake --endpoint {server.endpoint} --api-key-env MY_KEY --data t.csv".split()) == 0
    )
    edit({"budget": {"requests": 25}, "prices": {"input": 1, "output": 2}}, recommendation={"retain": 0.7})
    assert main(["plan", "--config", "my.yaml"]) == 0
    planned = capsys.readouterr().out
    assert "requests, with its timing" in planned and "tokens, 0.0" in planned and "may stop early" in planned
    assert "`budget` of 25 in requests" in run(status=1) and len(server.requests) == 25

    edit({"budget": None})
    said = run()
    assert "Use Downscale(256)" in said and re.search(r"Options\(detail='low'\).* had no effect", said)
    best = pl.read_parquet("results/tables/best_setting.parquet").filter("recommended").row(0, named=True)
    assert best["flops_saved"] is None and best["tokens_saved"] == pytest.approx(1 - 93 / 266)
    server.requests.clear()
    assert "Nothing to be done" in run() and not server.questions

    assert main(["export", "results", "best"]) == main(["audit", "results", "--strict"]) == 0
    ran = subprocess.run([sys.executable, "best/run.py", "7.png", "--question", "Which shade?"], capture_output=True)
    assert ran.stdout == b"7\n" and load_cut("best").answer([shade(8)], "Which shade?") == "8"
    from_the_file, from_the_study = server.questions
    assert from_the_file["messages"][0]["content"][1] == from_the_study["messages"][0]["content"][1]
    assert Path("best/requirements.txt").read_text().startswith("openai==")
    assert "at most 256 pixels" in Path("best/README.md").read_text()
    assert main(["verify", "best", "--data", "t.csv", "--limit", "5"]) == 0
    assert "5 of 5 replies equal base's" in capsys.readouterr().out
    assert main(["export", "results", "idle", "--setting", "Downscale(512)"]) == 0
    assert main(["verify", "idle", "--data", "t.csv", "--limit", "2"]) == 1
    assert main(["table", "results", "methods"]) == 0
    assert not any(KEY.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())

    server.close()
    assert "Nothing to be done" in run()


def test_a_grid_goes_on_after_its_server_died_and_starts_again_for_another_model(table, serve, capsys):
    server, small = serve(seconds=0.02), serve("small")
    elsewhere = {"use": "Served", "endpoint": small.endpoint, "source": "small", "launch": "serve --small"}
    config = {
        "shard_size": 10,
        "models": [{"name": "mine", "source": "fake", "endpoint": server.endpoint, "in_flight": 3}],
        "datasets": [{"name": "d", "format": "table", "source": "t.csv"}],
        "methods": [{"use": "Cascade", "first": elsewhere, "threshold": 0.9}],
    }
    Path("my.yaml").write_text(yaml.safe_dump(config))
    server.fault = lambda body, number: (503, {"error": "gone"}, {"retry-after-ms": "1"}) if number > 40 else None
    said = run(status=1)
    assert "answered 503" in said and "Model 'mine' is left out of geometry" in said and server.most_in_flight == 3
    paid = [str(body) for body in server.questions[:40] if isinstance(body["messages"][0]["content"], list)]
    server.fault = lambda body, number: None
    server.requests.clear()
    run()
    # Base, its replica and a neighbour's wrong image make the same body.
    assert all(paid.count(body) + list(map(str, server.requests)).count(body) <= 3 for body in paid)
    assert "tokens_saved" in pl.read_parquet("results/tables/methods.parquet").columns

    label = f"Cascade(Served(small at 127.0.0.1:{small.server_port}), 0.9)"
    assert (
        main(["export", "results", "out", "--setting", label]) == 0
        and "serve --small" in Path("out/README.md").read_text()
    )
    small.sharp = 999
    ran = subprocess.run([sys.executable, "out/run.py", "7.png", "--question", "?"], capture_output=True)
    assert ran.stdout == b"7\n"
    moved = serve("small")
    main(["verify", "out", "--data", "my.yaml", "--limit", "2", "--endpoint", f"{small.endpoint}={moved.endpoint}"])
    assert len(moved.questions) >= 2

    small.pixels_a_token = 32 * 32
    run()
    scores = pl.read_parquet("results/tables/methods_samples.parquet").filter(method="Served")
    assert set(scores["text"]) == {"unknown"}


def test_a_served_model_needs_no_torch(serve):
    program = (
        "import sys; from fake_server import shades; from visual_depth import Downscale, compare, connect\n"
        f"compare(connect('{serve().endpoint}', 'fake'), shades(3), [Downscale(99)])\n"
        "import visual_depth.commands.verify, visual_depth.commands.export\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])
