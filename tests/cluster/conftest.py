import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from cluster.toy_study import ToyStudy

SCRIPT = Path(__file__).with_name("local-slurm.sh")
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ss")


@pytest.fixture(scope="session")
def cluster():
    """The environment in which SLURM's commands reach a private one-node cluster with two GPUs."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    if os.geteuid() != 0 or not all(shutil.which(program, path=path) for program in PROGRAMS):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs root and SLURM: run `tests/cluster/local-slurm.sh install`")
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "SBATCH_", "SNAKEMAKE_"))
    }
    # Not pytest's own folder, whose path can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        try:
            subprocess.run([SCRIPT, "start", folder], env=env, check=True)
            yield env | {"SLURM_CONF": f"{folder}/slurm.conf"}
        finally:
            subprocess.run([SCRIPT, "stop", folder], env=env, check=True)


@pytest.fixture
def study(cluster, tmp_path):
    toy = ToyStudy(tmp_path / "Ann's toy study", cluster)
    yield toy
    toy.stop()
    toy.slurm("scancel", "--user=root")
