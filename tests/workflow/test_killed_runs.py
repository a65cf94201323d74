import random
import time
from contextlib import suppress

import psutil

from tiny_study import SHORT, SHORT_TARGETS, TinyStudy
from visual_depth.store.audit import Audit


def kill(process):
    """The run and all its jobs, as a power cut would."""
    with suppress(psutil.NoSuchProcess):
        controller = psutil.Process(process.pid)
        controller.suspend()
        for each in [*controller.children(recursive=True), controller]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.communicate()


def test_ten_kills_change_no_table_and_lose_only_running_jobs(unbroken, tiny_folder, tmp_path):
    study, moments = TinyStudy(tmp_path / "study", tiny_folder("llava"), **SHORT), random.Random(0)
    stamps = {}
    for _ in range(10):
        process = study.start(*SHORT_TARGETS, "--nolock", "--cores", "2")
        time.sleep(moments.uniform(2, 16))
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
