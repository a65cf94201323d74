import os
import signal
from contextlib import suppress

import psutil

from tiny_study import SHORT, SHORT_TARGETS, TinyStudy
from visual_depth.cli import main
from visual_depth.workflow.status import Audit


def kill(process):
    """The run and all its jobs, as a power cut would."""
    with suppress(psutil.NoSuchProcess):
        controller = psutil.Process(process.pid)
        controller.suspend()
        for each in [*controller.children(recursive=True), controller]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.stdout.close()
    process.wait()


def test_kills_change_no_table_and_lose_only_running_jobs(unbroken, tiny_folder, tmp_path):
    study, stamps = TinyStudy(tmp_path / "study", tiny_folder("llava"), **SHORT), {}
    # While it checks, asks, trains, trains again, and scores.
    for news in ("Dataset 'questions'", "replies stored", "training from", "training from", "scores/recovery"):
        process = study.start(*SHORT_TARGETS, "--cores", "2", "--verbose")
        assert any(news in line for line in process.stdout), news
        kill(process)
        assert "damaged" not in {finding.state for finding in Audit(study.results).everything()}
        shards = [
            *study.results.glob("generations/*/*/*/*.parquet"),
            *study.results.glob("adapters/*/*/cut-*/loss.parquet"),
        ]
        now = {path: path.stat().st_mtime_ns for path in shards}
        assert sum(now.get(path) != stamp for path, stamp in stamps.items()) <= 2
        stamps = now
    study.run(*SHORT_TARGETS)
    study.assert_same_results(unbroken)


def test_a_run_keeps_others_out_of_its_results_and_says_how_to_go_on_after_ctrl_c(
    tiny_folder, tmp_path, monkeypatch, capsys
):
    settings = SHORT | {"results": str(tmp_path / "results"), "recovery": SHORT["recovery"] | {"epochs": 10_000}}
    first, second = (TinyStudy(tmp_path / name, tiny_folder("llava"), **settings) for name in ("first", "second"))
    process = first.start(*SHORT_TARGETS, "--verbose")
    try:
        assert any("training from" in line for line in process.stdout)
        assert "a run is writing to" in second.run(*SHORT_TARGETS, status=1)
        monkeypatch.chdir(second.folder)
        assert main(["clean", "--config", "my.yaml", "--yes"]) == main(["audit", settings["results"], "--repair"]) == 1
        assert capsys.readouterr().err.count("a run is writing to") == 2
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=600)[0]
    finally:
        kill(process)
    assert "The same command goes on from there" in said
