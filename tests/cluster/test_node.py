"""What runs on the compute node, without a cluster."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from cluster.toy_study import ToyStudy

STUCK = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: time.sleep(600))
subprocess.call([sys.executable, *sys.argv[1:]])
"""
SUPERVISOR = (
    "import sys; from snakemake_executor_plugin_submitit import node;"
    "node.SNAKEMAKE_GRACE_SECONDS = 0.1; node.supervise(sys.argv[1], max_requeues=0)"
)


def test_a_snakemake_that_hangs_on_sigterm_does_not_hold_up_the_job_and_its_stage_still_saves(tmp_path):
    (tmp_path / "snakemake.py").write_text(STUCK)
    stage, events = Path(__file__).with_name("toy") / "stage.py", tmp_path / "a.events"
    command = shlex.join([sys.executable, "-m", "snakemake", str(stage), "a", "word"])
    supervisor = subprocess.Popen(
        [sys.executable, "-c", SUPERVISOR, f"cd {shlex.quote(str(tmp_path))} && {command}"], start_new_session=True
    )
    try:
        ToyStudy.wait_until(lambda: events.exists() and events.read_text())
        supervisor.terminate()
        assert supervisor.wait(30) != 0
    except BaseException:
        os.killpg(supervisor.pid, signal.SIGKILL)
        raise
    assert events.read_text().split() == ["started", "saved"]
