"""What reruns is told from the footers, and what a model has answered is never computed again."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from in_process import make, outdated
from tiny_models import picture
from tiny_study import QUESTIONS
from visual_depth.workflow.work import needs_model

TRUNCATION = "tables/truncation_samples.parquet"


def rules(study, **changes):
    return {job.rule for job in outdated(study.config | changes, *study.tables)}


def replies(folder="results"):
    return pl.read_parquet(f"{folder}/{TRUNCATION}").select("sample", "cut", "token_ids").sort("sample", "cut")


def test_a_moved_study_reruns_nothing(study):
    shutil.move("results", "elsewhere")
    assert not rules(study, results="elsewhere")


def test_a_moved_study_reruns_what_changed(study):
    assert rules(study, substitution={"step": 2}) == {"substitution", "score", "tables"}
    picture(99).save("6.png")
    assert rules(study) == {"samples", "teacher", "distil", "recovery", "decoding", "score", "tables"}
    weights = Path("tiny/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert rules(study) >= {"model", "activations", "truncation", "substitution", "cost", "cut_costs"}


def test_corrected_answers_are_scored_and_load_no_model(study):
    questions = Path("questions.csv")
    questions.write_text(questions.read_text().replace(",00", ",corrected "))
    assert not make(study.config, *study.tables)
    assert all(truth.startswith("corrected") for (truth,) in pl.read_parquet(f"results/{TRUNCATION}")["truth"])
    assert_frame_equal(replies(), replies(study.results))
    assert not rules(study)


@pytest.mark.parametrize("changes", [{"shard_size": 2}, {"truncation": {"cuts": [1, 3]}}])
def test_other_shards_or_fewer_cuts_load_no_model(study, changes):
    jobs = [job for job in outdated(study.config | changes, TRUNCATION) if job.rule == "truncation"]
    assert jobs and not any(map(needs_model, jobs))
    assert not make(study.config | changes, TRUNCATION)


def test_what_could_change_a_reply_computes_it_again(study):
    for changes in (
        {"datasets": [QUESTIONS | {"max_new_tokens": 4}]},
        {"datasets": [QUESTIONS | {"system": "Be brief."}]},
        {"models": [{"name": "tiny", "source": "./tiny", "dtype": "bfloat16"}]},
    ):
        config = study.config | changes | {"shard_size": 64}
        assert make(config, "generations/truncation/tiny/questions/0.parquet")["loads"] == 1, changes


def test_a_grown_study_computes_only_what_is_new_and_equals_a_fresh_one(study):
    def config(results, limit, cuts):
        datasets = [{"name": "shapes", "format": "demo", "task": "short", "limit": limit, "max_new_tokens": 5}]
        return study.config | {"results": results, "datasets": datasets, "truncation": {"cuts": cuts}, "shard_size": 64}

    make(config("grown", 10, [0, 1, 2]), TRUNCATION)
    more_samples = make(config("grown", 11, [0, 1, 2]), TRUNCATION)["tokens"]
    another_cut = make(config("grown", 11, [0, 1, 2, 3]), TRUNCATION)["tokens"]
    fresh = make(config("fresh", 11, [0, 1, 2, 3]), TRUNCATION)["tokens"]
    assert 0 < more_samples < 0.25 * fresh and 0 < another_cut < 0.5 * fresh
    assert_frame_equal(replies("grown"), replies("fresh"))


def test_base_is_computed_once_for_all_stages(study):
    stored = pl.read_parquet("results/cache/replies/tiny/questions/*.parquet")
    bases = [pl.read_parquet(path).filter(control="base") for path in Path("results/generations").glob("*/*/*/0.*")]
    assert sum(not rows.is_empty() for rows in bases) >= 4
    assert not stored["key"].is_duplicated().any()


def test_a_process_loads_the_model_once_for_all_its_jobs(study):
    assert make(study.config | {"results": "fresh"}, TRUNCATION, "tables/geometry.parquet")["loads"] == 1
