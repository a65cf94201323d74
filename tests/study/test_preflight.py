"""What would fail hours in is found before the first job."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

from in_process import jobs_of, outdated
from tiny_study import QUESTIONS
from visual_depth import InputError
from visual_depth.store.parquet import read_footer
from visual_depth.study.experiment import lengths_of
from visual_depth.workflow.preflight import before_running


def check(study, **changes):
    config = study.config | {"results": "fresh"} | changes
    here = SimpleNamespace(run=lambda task: task.work(), prepare=lambda task: None)
    before_running(jobs_of(config), outdated(config, "tables/geometry.parquet", "tables/truncation.parquet"), here)


def test_a_sound_study_passes_and_nothing_is_written(study):
    check(study)
    assert not Path("fresh").exists()


def test_an_embedder_that_cannot_be_had_offline_is_named(study, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"scoring\.embedder: .*nobody/nothing"):
        check(study, datasets=[{"name": "photos", "format": "demo"}], scoring={"embedder": "nobody/nothing"})


def test_a_results_folder_that_cannot_be_made_is_named(study):
    with pytest.raises(InputError, match=r"results: .*questions\.csv is not a folder that you can write to"):
        check(study, results="questions.csv/results")


def test_a_full_disk_is_named(study, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(InputError, match=r"fresh has 0\.0 GB free"):
        check(study)


def test_a_prompt_beyond_the_context_is_named_by_its_sample(study):
    questions = Path("questions.csv")
    questions.write_text(questions.read_text().replace("What is number 2?", "Why? " * 9000))
    with pytest.raises(InputError, match=r"sample 'row-3' of 'questions' has .* the model takes 2,048"):
        check(study)


def test_the_replies_that_reached_max_new_tokens_are_counted(study):
    shards = {path: read_footer(path) for path in Path("results/generations/truncation").rglob("*.parquet")}
    base = pl.read_parquet(list(shards)).filter(control="base")
    stopped = (base["token_ids"].list.len() == QUESTIONS["max_new_tokens"]).sum()
    assert f"{base['image_tokens'][0]} image tokens a sample; {stopped} of 4 replies of base" in lengths_of(shards)
