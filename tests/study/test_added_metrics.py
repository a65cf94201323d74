"""The config's `metrics`, in the tables and in decisions."""

import sys
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import numpy as np
import polars as pl
import pytest
from rapidfuzz.distance import Levenshtein

from in_process import jobs_of, make, outdated
from tiny_study import QUESTIONS
from visual_depth import InputError
from visual_depth.cli import main
from visual_depth.config.files import parse_config
from visual_depth.config.metrics import AddedMetric
from visual_depth.scoring.added import Added
from visual_depth.stats.corpus import jackknife
from visual_depth.study.model import OnModel
from visual_depth.workflow.preflight import check_config
from visual_depth.workflow.status import Audit
from walk_through import save_the_extension

OWN = """
def same_start(text, references):
    return any(text[:1] == each[:1] for each in references)

def length(text, references, unit=1):
    return len(text) / unit
"""
METRICS = ["mine.py:same_start", {"use": "mine.py:length", "options": {"unit": 0.5}}, "evaluate:./char_error"]


@pytest.fixture
def config(copied):
    save_the_extension(Path())
    Path("mine.py").write_text(OWN)
    return copied.config | {"metrics": METRICS}


def table(name):
    return pl.read_parquet(f"results/tables/{name}.parquet")


def test_they_reach_every_table_of_scores_and_run_no_model(config, copied):
    targets = [*copied.tables, "report.html"]
    before = table("truncation")
    assert not any(isinstance(job, OnModel) and job.cores != "all" for job in outdated(config, *targets))
    make(config, *targets)
    names = {"same_start", "length", "char_error"}
    for name in (
        "truncation",
        "substitution",
        "substitution_gaps",
        "recovery",
        "decoding",
        "stability",
        "frontier",
        "controls",
    ):
        assert names <= set(table(name)["metric"]), name
    assert table("truncation").filter(~pl.col("metric").is_in(names)).equals(before)
    assert table("recovery").filter(metric="length", adapted=True)["gain"].null_count() == 0

    replies, summary = table("truncation_samples").filter(cut=0), table("truncation").filter(cut=0, against="base")
    edits, lengths = np.array(
        [(Levenshtein.distance(*row), len(row[1])) for row in replies["text", "base_text"].rows()]
    ).T
    assert replies["char_error"].to_list() == pytest.approx(edits / lengths)
    assert edits.sum() / lengths.sum() != pytest.approx(np.mean(edits / lengths))
    means = dict(summary["metric", "mean"].rows())
    assert means["char_error"] == pytest.approx(edits.sum() / lengths.sum())
    assert means["length"] == pytest.approx(2 * replies["text"].str.len_chars().mean())
    assert summary.filter(metric="length")["high"].item() >= means["length"] > 1

    assert {finding.state for finding in Audit(Path("results")).everything()} == {"sound"}
    assert main(["pack", "results", "pack"]) == main(["audit", "pack", "--strict"]) == 0
    assert "char_error_truth" in pl.read_parquet_schema("pack/scores/truncation/tiny/questions.parquet")
    Path("mine.py").write_text(OWN + "# An edit.")
    assert {job.rule for job in outdated(config, "tables/truncation.parquet")} == {"score", "tables"}


@pytest.mark.parametrize(("named", "shown"), [("same_start", "same_start"), ("char_error", "1 - char_error")])
def test_one_can_decide_and_an_error_rate_is_turned_round(config, named, shown):
    make(config | {"recommendation": {"metric": named}}, "tables/recommendation.parquet")
    assert set(table("recommendation")["metric"]) == {shown}
    quality = Added(AddedMetric(use="evaluate:./char_error")).as_quality()
    assert [quality(text, ["abcd"]) for text in ("abcd", "abcx", "x" * 9)] == [1, 0.75, 0]


def test_a_change_of_one_tasks_metric_leaves_the_others_scores_and_search_alone(config):
    def settings(caption):
        datasets = [QUESTIONS, {"name": "photos", "format": "demo"}]
        own = {"metrics": {"Caption": [f"mine.py:{caption}"]}, "datasets": datasets, "search": {}, "methods": "Cut"}
        jobs = jobs_of(config | own | {"recommendation": {"metric": {"caption": caption, "short": "anls"}}})
        paths = ("scores/truncation/tiny/{}.parquet", "searches/tiny/{}/answers.parquet")
        return [jobs.making(path.format(name)).settings for name in ("questions", "photos") for path in paths]

    assert [one == other for one, other in zip(settings("length"), settings("same_start"), strict=True)] == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ("cer", "not of the form"),
        (["evaluate:./absent"], "there is no folder"),
        (["mine.py:absent"], "has no function 'absent'"),
        ([{"use": "mine.py:length", "options": {"units": 1}}], "and its options"),
        ([{"use": "mine.py:length", "name": "text"}], "the name 'text' is taken"),
        ("mine.py:length, mine.py:length", "the name 'length' is taken"),
    ],
)
def test_a_bad_entry_is_explained_before_any_job(config, metrics, message):
    with pytest.raises(InputError, match=message):
        check_config(jobs_of(config | {"metrics": metrics}).study)


def test_a_metric_of_evaluate_is_named_apart_from_ours_and_imported_only_when_it_scores(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "evaluate", None)
    config |= {"metrics": ["evaluate:bleu", "evaluate:cer", {"use": "evaluate:rouge", "key": "rougeLsum"}]}
    check_config(jobs_of(config).study)
    parsed = parse_config(config)
    assert [each.name for each in parsed.metrics_of("short")] == ["evaluate_bleu", "cer", "rougeLsum"]
    assert parse_config(parsed.model_dump(mode="json")) == parsed


@pytest.mark.parametrize("images", [30, 100])
def test_the_interval_of_an_error_rate_over_a_corpus_covers_its_true_value(images):
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        lengths = 1 + random.poisson(random.gamma(2, 15, images))
        by_image = [[pair] for pair in zip(random.binomial(lengths, random.beta(2, 6, images)), lengths, strict=True)]
        _, low, high = jackknife(lambda pairs: sum(a for a, _ in pairs) / sum(b for _, b in pairs), by_image)
        covered.append(low <= 0.25 <= high)
    assert 0.92 <= np.mean(covered) <= 0.97


def test_a_metric_of_evaluate_is_fetched_by_its_name(tmp_path, monkeypatch):
    import evaluate

    save_the_extension(tmp_path)
    (tmp_path / "evaluate-metric").mkdir()
    (tmp_path / "char_error").rename(tmp_path / "evaluate-metric" / "char_error")
    monkeypatch.chdir(tmp_path)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            evaluate.config, "HUB_EVALUATE_URL", f"http://127.0.0.1:{hub.server_port}/{{path}}/{{name}}"
        )
        try:
            assert Added(AddedMetric(use="evaluate:char_error")).of_reply("abcd", ["abxd"]) == 0.25
            with pytest.raises(InputError, match="cannot be loaded"):
                Added(AddedMetric(use="evaluate:char_eror")).check()
        finally:
            hub.shutdown()


@pytest.mark.parametrize(("best", "is_a_share"), [(1.0, True), (100.0, False)])
def test_the_interval_of_a_corpus_stays_within_a_shares_range(best, is_a_share):
    mean, low, high = jackknife(np.mean, [[best]] * 9 + [[0.0]])
    assert 0 < low < mean and (high == 1 if is_a_share else high > best)
