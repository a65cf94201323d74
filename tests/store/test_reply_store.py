import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from in_process import counting, jobs_of, make
from tiny_study import TinyStudy
from visual_depth import Cut, FastV
from visual_depth.experiments.older_shards import take_in
from visual_depth.requests import Adapter, Beams, Greedy, Request, Turn, key_of
from visual_depth.stages import dispatch
from visual_depth.store.audit import Audit
from visual_depth.store.job import stored_job
from visual_depth.store.replies import ReplyStore

SHARD = "generations/truncation/tiny/questions/0.parquet"
TURN = Turn((b"an image",), "What is it?")
REQUEST = Request(TURN, Cut(3), Greedy(8), reference=TURN)


@pytest.fixture
def study(tiny_folder, tmp_path, monkeypatch):
    study = TinyStudy(tmp_path / "study", tiny_folder("llava"))
    monkeypatch.chdir(study.folder)
    make(study.config, "models/tiny.parquet", "samples/questions/evaluation.parquet")
    return study


def assert_equals_an_undisturbed_run(study):
    make(study.config | {"results": "undisturbed"}, SHARD)
    assert_frame_equal(pl.read_parquet(f"results/{SHARD}"), pl.read_parquet(f"undisturbed/{SHARD}"), abs_tol=1e-4)
    assert {finding.state for finding in Audit(study.results).everything()} == {"sound"}


def test_a_key_is_the_same_in_every_release():
    """Another key would have users compute their stored replies again."""
    assert key_of(REQUEST) == "50c08b9f1667aa45363b"


def test_all_that_decides_a_reply_is_in_its_key_and_the_samples_name_is_not():
    turns = [replace(TURN, **{part: "other"}) for part in ("text", "reply_start", "system")]
    turns += [replace(TURN, **{part: (b"another image",)}) for part in ("images", "donor")]
    others = [
        *(replace(REQUEST, turn=turn) for turn in turns),
        *(replace(REQUEST, method=method) for method in (Cut(4), FastV(0.5), FastV(0.25))),
        *(replace(REQUEST, strategy=strategy) for strategy in (Greedy(9), Beams(8, 4))),
        *(replace(REQUEST, adapter=Adapter(Path("adapter"), digest)) for digest in "ab"),
        replace(REQUEST, replica=1),
    ]
    assert len({key_of(request) for request in [REQUEST, *others]}) == len(others) + 1
    assert key_of(replace(REQUEST, turn=replace(TURN, name="renamed"))) == key_of(REQUEST)


def test_a_job_that_dies_loses_only_its_running_wave(study, monkeypatch):
    job, add, waves = replace(jobs_of(study.config).making(SHARD), budget_mb=1), ReplyStore.add, []

    def dying(store, replies, *more):
        if len(waves) == 2:
            raise KeyboardInterrupt
        waves.append(len(replies))
        return add(store, replies, *more)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(ReplyStore, "add", dying)
        dispatch.run(job)
    assert pl.read_parquet("results/cache/replies/*/*/*.parquet").height == sum(waves)
    dispatch.run(job)
    assert not pl.read_parquet("results/cache/replies/*/*/*.parquet")["key"].is_duplicated().any()
    assert_equals_an_undisturbed_run(study)


def test_two_jobs_that_write_the_same_replies_at_once_do_no_harm(study):
    command = [sys.executable, "-m", "visual_depth.stages", *jobs_of(study.config).making(SHARD).arguments]
    jobs = [
        subprocess.Popen([*command, "--budget-mb=1", f"--log={name}.log", "--output", "shard", output])
        for name, output in (("first", SHARD), ("second", "generations/twin.parquet"))
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    assert_frame_equal(*map(pl.read_parquet, (f"results/{SHARD}", "results/generations/twin.parquet")), abs_tol=1e-4)
    assert_equals_an_undisturbed_run(study)


def test_the_shards_of_format_1_are_taken_in_and_written_again_without_a_model(tmp_path):
    kept = Path(__file__).with_name("format-1")
    results = shutil.copytree(kept, tmp_path / "results")
    take_in(results)
    shards = sorted(results.glob("generations/*/*/*/*.parquet"))
    with counting() as counts:
        for job in [stored_job(results, path) for path in shards]:
            job.output().unlink()
            dispatch.run(job)
    assert len(shards) == 6 and not counts
    for path in shards:
        before = pl.read_parquet(kept / path.relative_to(results))
        assert_frame_equal(pl.read_parquet(path, columns=before.columns), before, check_row_order=False, abs_tol=1e-5)
