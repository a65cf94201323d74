"""A search through the real command, on a tiny model."""

import os

import pytest

from tiny_study import TinyStudy
from visual_depth.cli import main

# Random weights never end a reply, and have no quality to keep. So they answer by letter, and any reply is right.
SHAPES = {"name": "shapes", "format": "demo", "task": "choice", "limit": 30, "stages": ["methods"]}
PATCHES = """
from visual_depth.backends.backend import Timing
from visual_depth.backends.engine.vlm import VLM
from visual_depth.core import doubts, search

VLM.time = lambda _, turn, methods: {each: Timing(1e4 * getattr(each, "scale", 1) ** 2, 0, 0) for each in methods}
search.needless_image = doubts.needless_image = doubts._misread = lambda *_: ()


def right(text, references):
    return 1.0
"""


@pytest.fixture
def study(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PATCHES)
    config = {"datasets": [SHAPES], "methods": [{"use": "Resolution", "scale": 0.5}, {"use": "FastV", "share": 0.5}]}
    config |= {"search": {}, "recommendation": {"retain": 0.9, "metric": "mine.py:right"}}
    return TinyStudy(tmp_path, tiny_folder("qwen2_vl"), **config)


def test_a_search_is_stopped_grown_reported_and_exported(study, capsys):
    said = study.run()
    assert "Too little evidence to tell" in said and "FastV(0.5)" in said.partition("Under 5% of the time")[2]
    short = study.table("search")
    assert short["n"].max() == 30

    grown = {"datasets": [SHAPES | {"limit": 300}]}
    said = study.run(**grown)
    assert "Use Resolution(0.5)" in said and "100% to 100%, 10.0 s to 2.5 s a reply" in said
    rounds = study.table("search")
    assert rounds.head(len(short)).equals(short) and rounds["n"].max() <= 44
    assert "Use Resolution(0.5)" in study.run(**grown).partition("Nothing to be done")[2]
    assert 'id="figure-search"' in (study.results / "report.html").read_text()
    assert study.table("methods").filter(metric="choice_match", against="base")["n"].to_list() == [2, rounds["n"].max()]

    assert main(["export", "results", "best", "--best"]) == 0
    assert "Resolution(0.5)" in (study.folder / "best/README.md").read_text()
    assert main(["audit", "results", "--strict", "--config", "my.yaml"]) == 0
    assert main(["clean", "--config", "my.yaml"]) == 0
    assert "needs all that is in" in capsys.readouterr().out


def test_ctrl_c_prints_the_answer_so_far_and_the_same_command_goes_on(study):
    (study.folder / "mine.py").write_text(
        PATCHES
        + """
import os, signal, time
judged = search.Search._judge

def stopping(self, **final):
    if self.race.seen > 20 and os.environ.get("STOP"):
        os.killpg(0, signal.SIGINT)
        time.sleep(60)
    return judged(self, **final)

search.Search._judge = stopping
"""
    )
    large = {"datasets": [SHAPES | {"limit": 60}]}
    process = study.start(env=os.environ | {"STOP": "yes"}, **large)
    said = process.communicate(timeout=600)[0]
    assert process.returncode and "The answer so far, after" in said and "Resolution(0.5) is the best estimate" in said
    assert "Traceback" not in said
    assert "Use Resolution(0.5)" in study.run(**large)
    assert study.table("search").filter(setting="Resolution(0.5)")["n"].is_sorted()
