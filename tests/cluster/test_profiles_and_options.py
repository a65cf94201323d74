"""What needs no cluster."""

import os
import re
import subprocess
import sys

import pytest
from snakemake_interface_common.exceptions import WorkflowError

from cluster.toy_study import ToyStudy
from snakemake_executor_plugin_submitit.options import ExecutorSettings, submitit_parameters


@pytest.mark.parametrize(("flags", "cores"), [([], len(os.sched_getaffinity(0))), (["-j1"], 1), (["-c5"], 5)])
def test_a_local_run_uses_all_cores_unless_told_otherwise(tmp_path, flags, cores):
    study = ToyStudy(tmp_path / "a study", dict(os.environ))
    assert study.run("cpu.threads", *flags, slurm=False) == 0
    assert int(study.read("cpu.threads")) == min(12, cores)
    assert "1 of 1 steps" in study.read("output")


@pytest.mark.parametrize(
    ("resources", "gres", "partition"),
    [
        ({"gpu": 0}, None, "small"),
        ({"gpu": 2, "gpu_model": "a100"}, "gpu:a100:2", "large"),
        ({"gpu": 1, "gres": "gpu:h100:4"}, "gpu:h100:4", "large"),
        ({"gpu": 1, "gres": "scratch:10G"}, "scratch:10G,gpu:1", "large"),
        ({"gpu": 1, "slurm_partition": "own"}, "gpu:1", "own"),
    ],
)
def test_gpus_choose_the_request_and_the_partition(resources, gres, partition):
    parameters = submitit_parameters(resources, 1, ExecutorSettings(partition="small", gpu_partition="large"))
    assert (parameters["gres"], parameters["partition"]) == (gres, partition)


@pytest.mark.parametrize(
    ("resources", "parameters"),
    [
        ({"partition": "own", "account": "lab", "qos": "a"}, {"partition": "own", "account": "lab", "qos": "a"}),
        ({"slurm_qos": "b", "qos": "b", "nodes": 1, "tasks": 1, "disk_mb": 5}, {"qos": "b", "cpus_per_task": 3}),
        ({"cpus_per_gpu": 6, "gpu": 2, "cpus_per_task": 4}, {"cpus_per_task": 12}),
        ({"cpus_per_gpu": 6, "gres": "gpu:a100:3", "gpu_model": "a100"}, {"cpus_per_task": 18}),
        ({"cpus_per_gpu": 6, "gpu_model": "a100"}, {"cpus_per_task": 3, "gres": None}),
    ],
)
def test_a_sites_resources_reach_slurm(resources, parameters):
    assert submitit_parameters(resources, 3, ExecutorSettings(partition="small")).items() >= parameters.items()


@pytest.mark.parametrize(
    ("resources", "refused"),
    [
        ({"account": "a", "slurm_account": "b"}, ["account"]),
        ({"time": "12:00:00", "runtime": 60, "gpus": 1}, ["time", "gpus"]),
        ({"nodes": 2, "mpi": "srun", "clusters": "far"}, ["nodes", "mpi", "clusters"]),
        ({"slurm_reservation": "x", "cpus_per_task": -1}, ["slurm_reservation", "cpus_per_task"]),
        ({"gres": "gpu:2", "gpu_model": "a100"}, ["gpu_model"]),
    ],
)
def test_a_resource_that_would_not_reach_slurm_is_refused(resources, refused):
    with pytest.raises(WorkflowError) as raised:
        submitit_parameters(resources, 3, ExecutorSettings())
    assert re.findall(r"resource `(\w+)=", str(raised.value)) == refused


def test_a_later_jobs_resource_is_refused_before_the_first_is_submitted(tmp_path):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text("#!/bin/sh\ntouch submitted\necho invalid >&2\nexit 1")
    sbatch.chmod(0o755)
    (tmp_path / "Snakefile").write_text(
        'rule second:\n input: "a"\n output: "b"\n resources: time=5\n shell: "touch b"\n'
        'rule first:\n output: "a"\n shell: "touch a"\n'
    )
    command = [sys.executable, "-m", "snakemake", "--executor", "submitit", "--jobs", "1"]
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
    assert "`time=5` cannot be honoured: call it `runtime`" in run.stdout + run.stderr
    assert run.returncode and not (tmp_path / "submitted").exists()
