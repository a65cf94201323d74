from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from in_process import jobs_of, make
from tiny_study import TinyStudy
from visual_depth import Cut, FastV
from visual_depth.requests import Adapter, Beams, Greedy, Reply, Request, Turn, key_of
from visual_depth.store.replies import ReplyStore
from visual_depth.workflow.status import Audit
from visual_depth.workflow.workers import Task, Workers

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
    job, add, waves = jobs_of(study.config).making(SHARD).but(budget_mb=1), ReplyStore.add, []

    def dying(store, replies, *more):
        if len(waves) == 2:
            raise KeyboardInterrupt
        waves.append(len(replies))
        return add(store, replies, *more)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(ReplyStore, "add", dying)
        job.make()
    assert pl.read_parquet("results/cache/replies/*/*/*.parquet").height == sum(waves)
    job.make()
    assert not pl.read_parquet("results/cache/replies/*/*/*.parquet")["key"].is_duplicated().any()
    assert_equals_an_undisturbed_run(study)


@pytest.mark.slow
def test_two_jobs_that_write_the_same_replies_at_once_do_no_harm(study):
    first, workers = jobs_of(study.config).making(SHARD).but(budget_mb=1), Workers(cores=2, roomy=True)
    second = first.but(outputs={"shard": "generations/twin.parquet"})
    with ThreadPoolExecutor() as pool, closing(workers):
        list(pool.map(workers.run, [Task(first.make), Task(second.make)]))
    assert_frame_equal(*map(pl.read_parquet, (f"results/{SHARD}", "results/generations/twin.parquet")), abs_tol=1e-4)
    assert_equals_an_undisturbed_run(study)


@pytest.mark.parametrize(
    ("device", "more", "serves"), [("cpu", {}, 0), ("cpu", {"residual": "float32"}, 1), ("H100", {}, 1)]
)
def test_a_cpus_replies_in_bfloat16_from_before_the_tuned_path_are_not_mixed_with_todays(
    tmp_path, device, more, serves
):
    identity = {"source": "model", "revision": None, "processor": {}, "dtype": "bfloat16", "device": device}
    ReplyStore(tmp_path, identity | more).add({"key": Reply([[1]], ["a"], 1, 1)})
    assert len(ReplyStore(tmp_path, identity).read({"key"})) == serves
