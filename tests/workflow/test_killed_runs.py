from contextlib import suppress

import psutil

from tiny_study import SHORT, SHORT_TARGETS, TinyStudy
from visual_depth.workflow.status import Audit


def kill(process):
    """The run and all its jobs, as a power cut would."""
    with suppress(psutil.NoSuchProcess):
        controller = psutil.Process(process.pid)
        controller.suspend()
        for each in [*controller.children(recursive=True), controller]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.communicate()


def test_kills_change_no_table_and_lose_only_running_jobs(unbroken, tiny_folder, tmp_path):
    study, stamps = TinyStudy(tmp_path / "study", tiny_folder("llava"), **SHORT), {}
    # While it checks, asks, trains, trains again, and scores.
    for news in ("Dataset 'questions'", "replies stored", "training from", "training from", "scores/recovery"):
        process = study.start(*SHORT_TARGETS, "--nolock", "--cores", "2")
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
    study.run(*SHORT_TARGETS, "--nolock")
    study.assert_same_results(unbroken)
