"""What needs no cluster."""

import os
import re

import pytest

from cluster.toy_study import ToyStudy
from snakemake_executor_plugin_submitit.options import ExecutorSettings, ignored_resources, submitit_parameters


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
    ("resources", "qos", "ignored"),
    [
        ({"qos": "a"}, "a", []),
        ({"slurm_qos": "b", "nodes": 1, "tasks": 1, "disk_mb": 5}, "b", []),
        ({"qos": "a", "slurm_qos": "b"}, "b", ["qos"]),
        ({"nodes": 2, "mpi": "srun", "clusters": "far"}, None, ["nodes", "mpi", "clusters"]),
        (
            {"slurm_constraint": "x", "gpus": 1, "cpus_per_task": -1},
            None,
            ["slurm_constraint", "gpus", "cpus_per_task"],
        ),
    ],
)
def test_a_sites_resources_reach_slurm_or_are_warned_of(resources, qos, ignored):
    parameters = submitit_parameters(resources, 3, ExecutorSettings())
    assert (parameters["qos"], parameters["cpus_per_task"]) == (qos, 3)
    assert [re.search(r"`(\w+)`", warning)[1] for warning in ignored_resources(resources)] == ignored
