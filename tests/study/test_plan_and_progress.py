"""What `plan` expects of a study, and what a run shows of it. Clocks are stand-ins, so nothing here is timed."""

import logging
import re
from functools import partial
from pathlib import Path

import pytest
import yaml

from in_process import jobs_of, make, steady_clock
from tiny_models import picture
from tiny_study import QUESTIONS, TinyStudy
from visual_depth import Method, load_model
from visual_depth.cli import main
from visual_depth.paper.stages import what_can_be_confirmed
from visual_depth.requests import Greedy, Request, Turn
from visual_depth.workflow import timing
from visual_depth.workflow.progress import OverallProgress
from visual_depth.workflow.work import WorkLeft

TRUNCATION = "generations/truncation/tiny/questions/0.parquet"


@pytest.fixture
def config(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "cache_folder", lambda: tmp_path / "cache")
    dataset = QUESTIONS | {"stages": ["truncation"]}
    return TinyStudy(tmp_path, tiny_folder("llava"), datasets=[dataset], truncation={"cuts": [1, 2]}).config


def plan(config, capsys, *options):
    Path("my.yaml").write_text(yaml.safe_dump(config))
    assert main(["plan", "--config", "my.yaml", *options]) == 0
    return capsys.readouterr().out


def test_plan_times_every_stage_and_stores_nothing(config, capsys):
    every = config | {"datasets": [QUESTIONS | {"train_limit": 2}], "recovery": {"cuts": [2]}}
    every["methods"] = [{"use": "ShortV", "frozen": 2, "distil": True}, {"use": "VisionZip", "share": 0.5}]
    said = plan(every, capsys)
    assert "Expected time for 'tiny' on this machine: about" in said
    shares = said.partition("Its shares:")[2]
    assert all(stage in shares for stage in ("geometry", "substitution", "distillation", "decoding", "cost", "timing"))
    assert all(part in shares for part in ("base", "controls", "settings")) and "GB of RAM" in said
    assert not list(Path("results").rglob("*.parquet"))


def test_a_plan_of_a_search_says_what_it_can_confirm_and_keeps_its_timing(config, capsys, monkeypatch):
    charts = {"name": "charts", "format": "demo", "task": "short", "limit": 200, "stages": ["methods"]}
    racing = config | {"datasets": [charts], "search": None}
    said = plan(racing, capsys)
    assert re.search("needs 90 images if no reply changes; 'charts' has 200 images, which can confirm 9[78]%", said)
    assert "ShortV is left out" in said and "if its search confirms a setting early" in said
    monkeypatch.setattr(timing, "load_model", lambda *_, **__: pytest.fail("the model was loaded"))
    assert plan(racing, capsys).partition("Its shares")[2] == said.partition("Its shares")[2] != ""


def test_plan_loads_no_model_if_asked_not_to_or_if_the_work_is_done(config, capsys, monkeypatch):
    monkeypatch.setattr(timing, "load_model", None)
    assert "Expected time" not in plan(config, capsys, "--no-timing")
    stated = config | {"models": [config["models"][0] | {"layers": 4}]}
    assert "'tiny' is not timed: its entry states `layers`" in plan(stated, capsys)
    with steady_clock():
        make(config, "tables/recommendation.parquet")
    assert "No model has anything left to do" in plan(config, capsys)


def test_the_tower_is_paid_for_once_and_stored_replies_not_at_all(config, tmp_path, monkeypatch):
    """A sample takes the tower 10 s, and the rest 1 s."""
    monkeypatch.setattr(timing._Timer, "_rate", lambda *_: timing.Seconds(10, 1))

    def seconds(config):
        left = WorkLeft(jobs_of(config), tmp_path / "scratch")
        timer = timing._Timer(partial(timing.load_model, "tiny"), left)
        return sum(timer.seconds(job, work) for job, work in left.of_model_jobs if work.generations)

    both = config | {"datasets": [QUESTIONS | {"stages": ["truncation", "substitution"]}]}
    assert (seconds(config), seconds(both), seconds(both | {"shard_size": 2})) == (44, 48, 48)
    make(config, TRUNCATION)
    assert seconds(config) == 0


def test_a_samples_time_is_scaled_up_from_the_requests_that_were_tried(config, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "MOST_REQUESTS", 2)
    monkeypatch.setattr(timing._Timer, "_run", lambda _, requests: (10, len(requests)))
    left = WorkLeft(jobs_of(config), tmp_path)
    (planned,) = (each for each in left.of_model_jobs if each[1].generations)
    # Two cuts, base, the noise floor and no image; a lone sample has no wrong image.
    assert timing._Timer(partial(timing.load_model, "tiny"), left).seconds(*planned) == 4 * (10 + 5)


def test_an_images_tower_time_is_the_same_for_every_job_that_is_timed_on_it(tiny_folder, monkeypatch):
    monkeypatch.setattr(timing, "timed", lambda work: (work(), 1000))
    timer = timing._Timer(partial(load_model, tiny_folder("llava")), None)
    requests = [Request(Turn((picture(0),), "What?"), Method(), Greedy(1))]
    # A second to count the tower's FLOPs, which runs it, and one to hand over its features.
    assert [timer._run(requests)[0] for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(
    ("limit", "target", "needed"),
    [(66, {}, 67), (67, {}, None), (15, {"retain": 0.8}, 16), (16, {"retain": 0.8}, None)],
)
def test_too_few_samples_are_told_beforehand(config, limit, target, needed):
    charts = {"name": "charts", "format": "demo", "task": "short", "limit": limit}
    said = list(what_can_be_confirmed(jobs_of(config | {"datasets": [charts], "recommendation": target}).study))
    assert len(said) == bool(needed)
    assert all(f"'charts' has {limit} images," in line and f"takes {needed} images" in line for line in said)


def test_questions_that_share_images_count_as_their_images(config, tmp_path):
    for index in range(40):
        picture(index).save(tmp_path / f"{index}.png")
    (tmp_path / "t.csv").write_text("image,question\n" + "".join(f"{n // 2}.png,What is {n}?\n" for n in range(80)))
    table = {"name": "t", "format": "table", "source": str(tmp_path / "t.csv"), "stages": ["truncation"]}
    (said,) = what_can_be_confirmed(jobs_of(config | {"datasets": [table]}).study)
    assert "'t' has 40" in said and "takes 67 images" in said


def test_more_methods_need_more_samples_and_more_settings_do_not(config):
    def said(*methods):
        charts = {"name": "charts", "format": "demo", "task": "short", "limit": 70, "stages": ["methods"]}
        return " ".join(what_can_be_confirmed(jobs_of(config | {"datasets": [charts], "methods": list(methods)}).study))

    assert not said("FastV")
    assert "a setting: 'charts' has 70" in (three := said("FastV", "Cut", "Dart")) and "takes 90 images" in three


def test_the_bar_follows_work_within_jobs_and_counts_down(config, tmp_path, caplog):
    small, large, now = tmp_path / "small.log", tmp_path / "large.log", [0]
    finished, running = [], [small]
    bar = OverallProgress({small: 1, large: 99}, lambda: (finished, running), lambda: now[0])
    assert bar.line().startswith("  0%") and "left" not in bar.line()

    with caplog.at_level(logging.DEBUG, "visual_depth"):
        jobs_of(config).making(TRUNCATION).counter(99, "replies")(24)
    large.write_text(caplog.text)
    finished[:], running[:], now[0] = [small], [large], 600
    assert bar.line().startswith(" 25%") and bar.line().endswith("1 of 2 jobs, 10 min gone, about 30 min left")
    now[0] = 900
    assert bar.line().endswith("about 25 min left")
    running.clear()  # The log of a job that is not running may be an earlier run's.
    assert bar.line().startswith("  1%")


def test_the_bar_gives_no_time_left_while_only_small_jobs_have_run(tmp_path):
    small = [tmp_path / f"{index}.log" for index in range(4)]
    work = dict.fromkeys(small, 1)
    assert "left" in OverallProgress(work, lambda: (small[:2], [])).line()
    assert "left" not in OverallProgress(work | {tmp_path / "model.log": 50}, lambda: (small, [])).line()


def test_a_job_counts_by_its_samples_and_requests(config, tmp_path):
    def work(path, **changes):
        jobs = jobs_of(config | changes)
        return WorkLeft(jobs, tmp_path).size_of(jobs.making(path))

    assert work("tables/truncation.parquet") < work(TRUNCATION, shard_size=1) < work(TRUNCATION)
    assert work(TRUNCATION) < work(TRUNCATION, truncation={"cuts": "all"})
