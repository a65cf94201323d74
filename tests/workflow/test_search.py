"""A search through the real command, on SmolVLM-256M, with its real replies and scores."""

import os

import pytest

from tiny_study import TinyStudy
from visual_depth.backends import contention
from visual_depth.cli import main
from visual_depth.core.latency import LatencyMeter
from visual_depth.core.schedules.search import Search
from visual_depth.workflow.progress import COUNTED

pytestmark = pytest.mark.slow
MODEL = {"name": "smol", "source": "HuggingFaceTB/SmolVLM-256M-Instruct", "processor": {"do_image_splitting": False}}
LABELS = {"name": "labels", "format": "demo", "task": "short", "subsets": ["labels"], "stages": ["methods"]}
METHODS = [{"use": "ToMe", "share": 0.5}, {"use": "Resolution", "scale": 0.125}]
# A metric's file is run in the job. There it presses Ctrl-C when told to. It also derives each reply's time from its
# size, since other tests share the machine, and their noise would decide the answer.
METRIC = """
import os, signal, time

from visual_depth.backends import contention
from visual_depth.core.latency import LatencyMeter
from visual_depth.core.schedules.search import Search

contention.is_disturbed = lambda *_: False
record, as_stored = Search.record, LatencyMeter._as_stored


def timed_by_size(*given):
    reply = as_stored(*given)
    decode_ms = 10 * reply.later_tokens
    return reply._replace(ms=2 * reply.work + decode_ms, vision_ms=reply.work, decode_ms=decode_ms)


def recorded(self, verdict):
    record(self, verdict)
    if self.race.seen > 6 and os.environ.get("STOP"):
        os.killpg(0, signal.SIGINT)
        time.sleep(60)


Search.record, LatencyMeter._as_stored = recorded, timed_by_size


def holds_the_label(text, references):
    return any(each.lower() in text.lower() for each in references)
"""


def test_a_search_is_grown_stopped_resumed_reported_and_exported(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(METRIC)
    # The audit runs that file here too.
    for owner, name in ((contention, "is_disturbed"), (Search, "record"), (LatencyMeter, "_as_stored")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    config = {"models": [MODEL], "methods": METHODS, "search": {}}
    config |= {"recommendation": {"retain": 0.7, "metric": "mine.py:holds_the_label"}, "cost": {"timed_samples": 1}}
    study = TinyStudy(tmp_path, tiny_folder("llava"), **config, datasets=[LABELS | {"limit": 40}])

    said = study.run("--cores", "1", datasets=[LABELS | {"limit": 5}])
    assert "Base scores" in said and "the 5 images" in said and "Too little evidence to tell" in said
    short = study.table("search")

    process = study.start("--cores", "1", env=os.environ | {"STOP": "yes"})
    said = process.communicate(timeout=900)[0]
    assert process.returncode and "The answer so far" in said and "Traceback" not in said and "Error" not in said
    assert "ToMe(0.5) is the best estimate" in (study.results / "report.html").read_text()

    assert "Use ToMe(0.5)" in study.run("--cores", "1")
    first_count = COUNTED.search((study.results / "logs/search/smol/labels.log").read_bytes())
    assert float(first_count[1]) < 6  # The pace, and so the time left, must not count the earlier runs' images.
    rounds, best = study.table("search"), study.table("best_setting").filter("recommended").row(0, named=True)
    assert rounds.head(len(short)).equals(short) and best["images"] < best["total_images"] == 40
    assert best["base_score"] > 0.7 and 0.1 < best["latency_saved"] < 0.6
    assert rounds.filter(setting="Resolution(0.125)")["retained"][-1] < 0.7
    assert "Use ToMe(0.5)" in study.run().partition("Nothing to be done")[2]
    assert 'id="figure-search"' in (study.results / "report.html").read_text()

    assert main(["export", "results", "best", "--best"]) == 0
    assert "ToMe(0.5)" in (study.folder / "best/README.md").read_text()
    assert main(["audit", "results", "--strict", "--config", "my.yaml"]) == 0
    assert main(["clean", "--config", "my.yaml"]) == 0
    assert "needs all that is in" in capsys.readouterr().out
