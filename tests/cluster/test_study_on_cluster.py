import os
import re
import signal
import subprocess
from contextlib import chdir

from cluster.toy_study import BRISK, ToyStudy
from in_process import make
from tiny_study import SHORT, TinyStudy


def training_job(controller, verb):
    """Reads a controller's output until it names the SLURM job that trains cut 2."""
    said = ""
    while not (found := re.search(rf"{verb} distil \(.*cut-2\) as SLURM job (\d+)", said)):
        said += (line := controller.stdout.readline())
        assert line, said
    return found[1]


def test_a_study_that_loses_a_node_and_its_controller_in_mid_training_equals_a_local_one(
    cluster, unbroken, tiny_folder, tmp_path
):
    study = TinyStudy(tmp_path / "my study", tiny_folder("llava"), **SHORT)
    with chdir(study.folder):
        make(study.config, "tables/truncation.parquet")  # Recovery has jobs of the same kinds.
    # One thread each, since the pretend node claims more cores than there are.
    arguments = ["results/tables/recovery.parquet", "--profile=slurm", "--max-threads=1", "--retries=0", *BRISK]
    log = study.results / "logs/distil/tiny/questions/cut-2.log"

    def slurm(*command):
        return subprocess.check_output(command, env=cluster, text=True).strip()

    dead = study.start(*arguments, env=cluster)
    job = training_job(dead, "Submitted")
    os.killpg(dead.pid, signal.SIGKILL)
    dead.communicate()
    assert slurm("squeue", "-h", "-j", job, "-o", "%b").endswith("gpu:1")
    ToyStudy.wait_until(lambda: log.exists() and "from step 1 of" in log.read_text())
    slurm("scontrol", "requeuehold", job)
    ToyStudy.wait_until(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")

    heir = study.start(*arguments, "--nolock", env=cluster)
    assert training_job(heir, "Adopted") == job
    slurm("scontrol", "release", job)
    output = heir.communicate(timeout=900)[0]
    assert heir.returncode == 0, output
    assert int(re.search(r"from step (\d+) of", log.read_text())[1]) > 1
    study.assert_same_results(unbroken)
