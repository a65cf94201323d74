"""A change reruns what depends on it, and nothing else."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tiny_models import picture
from visual_depth.cli import main
from visual_depth.study.model import OnModel
from visual_depth.workflow.jobs import RULES

# A search takes the place of the grid of methods.
MODEL_RULES = {rule.name for rule in RULES.values() if issubclass(rule.job, OnModel)} - {"search"}


def model_jobs(study, **changes):
    return {rule: count for rule, count in study.would_run(**changes).items() if rule in MODEL_RULES}


@contextmanager
def changed(path, change):
    before = path.read_bytes()
    change(path)
    try:
        yield
    finally:
        path.write_bytes(before)


def test_a_second_run_does_nothing_even_if_files_were_touched(finished):
    for path in (finished.folder / "0.png", finished.folder / "tiny" / "model.safetensors"):
        os.utime(path)
    said = finished.run()
    assert "Nothing to be done" in said and "Figures: " in said


def test_a_deleted_figure_is_drawn_without_a_model(finished):
    (finished.results / "figures" / "truncation.png").unlink()
    assert finished.would_run("fig_truncation") == {"fig_truncation": 1}
    finished.run()


def test_adding_a_cut_trains_only_that_adapter(finished):
    jobs = model_jobs(finished, recovery=finished.config["recovery"] | {"cuts": [2, 3]})
    assert (jobs["distil"], jobs.keys() - {"equal_flops_pruning", "measure_cuts"}) == (
        1,
        {"distil", "recovery", "decoding"},
    )


def test_adding_a_model_and_a_dataset_recomputes_nothing_of_the_others(finished):
    models = [{"name": "new", "source": "./tiny", "stages": ["geometry"]}, *finished.config["models"]]
    datasets = [{"name": "new", "format": "demo", "stages": ["substitution"]}, *finished.config["datasets"]]
    assert model_jobs(finished, models=models, datasets=datasets) == {"activations": 1, "substitution": 1}


def test_the_claims_count_the_cost_of_a_model_that_only_runs_truncation(finished):
    models = [{"name": "new", "source": "./tiny", "stages": ["truncation"]}, *finished.config["models"]]
    jobs = finished.would_run("results/tables/claims.parquet", models=models)
    assert jobs["measure_cuts"] == len(finished.config["datasets"])


def test_settings_rerun_only_their_own_stage(finished):
    models = [finished.config["models"][0] | {"memory_gb": 1, "resources": {"runtime": 5}}]
    changes = {"scoring": {"embedder": "other/embedder"}, "recommendation": {"retain": 0.9}, "models": models}
    assert model_jobs(finished, substitution={"step": 2}, **changes) == {"substitution": 1}


def test_a_changed_training_image_reruns_only_what_was_trained(finished):
    with changed(finished.folder / "6.png", picture(99).save):
        jobs = model_jobs(finished)
    # ShortV ranks the layers on the training samples.
    assert jobs == dict.fromkeys(
        ["teacher", "recovery", "decoding", "calibration", "methods", "measure_settings"], 1
    ) | {"distil": 2}


def test_a_changed_weight_reruns_the_model_but_not_the_samples(finished):
    def flip(path):
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")

    with changed(finished.folder / "tiny" / "model.safetensors", flip):
        jobs = finished.would_run()
    assert jobs.keys() >= MODEL_RULES and "samples" not in jobs


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"truncation": {"cut": [1]}}, "truncation: unknown key 'cut'; the nearest valid key is 'cuts'"),
        ({"truncation": {"cuts": [5]}}, "for model 'tiny': cut 5 is beyond the model's depth of 4 layers"),
        ({"models": [{"name": "tiny", "source": "./tiny", "layers": 9}]}, "states 9 layers, but has 4"),
        ({"models": [{"name": "tiny", "source": "./nowhere"}]}, "'./nowhere' is neither a folder nor a Hub id"),
        ({"datasets": [{"name": "questions", "format": "folder", "source": "./gone"}]}, "gone"),
        ({}, "0.png: not a readable image"),
    ],
)
def test_bad_input_gives_one_message_and_touches_no_result(finished, changes, message):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in finished.results.rglob("*")}

    before = stamps()
    with changed(finished.folder / "0.png", lambda path: changes or path.write_text("no picture")):
        output = finished.run(status=1, **changes)
    assert message in output and "Traceback" not in output
    assert stamps() == before


def test_a_run_records_its_config_as_clean_knows_it(finished, monkeypatch, capsys):
    monkeypatch.chdir(finished.folder)
    shutil.rmtree("results/studies")
    finished.run()
    (record,) = Path("results/studies").glob("my-*.json")
    assert json.loads(record.read_text())["config"] == "../my.yaml"
    assert main(["clean", "--config", "my.yaml"]) == 0 and "my.yaml needs is kept" not in capsys.readouterr().out
