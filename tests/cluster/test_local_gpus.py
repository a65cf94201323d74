"""One machine with several GPUs, which a stand-in for nvidia-smi pretends to have."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from tiny_study import TinyStudy
from visual_depth.config.entries import Model
from visual_depth.study.study import StudyModel
from visual_depth.workflow.gpus import visible
from visual_depth.workflow.resources import Site

A100, RTX_4090, V100, DISPLAY, UNTOLD = "81920, 8.0", "24564, 8.9", "32768, 7.0", "2048, 6.1", "[N/A], 12.1"
HOLDER = (
    "import logging, os, sys; from visual_depth.workflow.gpus import claim; logging.basicConfig(level='INFO');"
    "claim(int(sys.argv[1])); print(os.environ.get('CUDA_VISIBLE_DEVICES'), flush=True); sys.stdin.read()"
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def fit(*cards, **variables):
        program = tmp_path / "nvidia-smi"
        program.write_text("#!/bin/sh\n" + "".join(f"echo 'GPU-{n}f, {card}'\n" for n, card in enumerate(cards)))
        program.chmod(0o755)
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TMPDIR": str(tmp_path), **variables}.items():
            monkeypatch.setenv(name, value)

    return fit


@pytest.fixture
def holder():
    """Starts a process that claims GPUs, prints them, and keeps them."""
    started = []

    def start(count):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen([sys.executable, "-c", HOLDER, str(count)], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def said(process):
    return process.stdout.readline().strip()


def model(billions, **entry):
    return StudyModel(Model(name="m", source="m", layers=32, billions=billions, **entry))


@pytest.mark.parametrize(
    ("allowed", "names"),
    [
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("2, 0", ["2", "0"]),
        ("1,7,0", ["1"]),
        ("GPU-1", ["GPU-1f"]),
        ("MIG-a,MIG-b", ["MIG-a", "MIG-b"]),
    ],
)
def test_only_allowed_gpus_count(machine, allowed, names):
    machine(A100, A100, A100, CUDA_VISIBLE_DEVICES=allowed)
    assert [gpu.name for gpu in visible()] == names


@pytest.mark.parametrize(
    ("cards", "variables", "studied", "gpus"),
    [
        ([], {}, model(7), 0),
        ([A100] * 4, {}, model(7), 1),
        ([A100] * 4, {}, model(72), 3),
        ([A100] * 2, {}, model(72), 2),
        ([A100] * 4, {}, model(7, device="cpu"), 0),
        ([A100] * 4, {}, model(7, resources={"gpu": 2}), 2),
        ([RTX_4090] * 4, {}, model(7), 1),
        ([RTX_4090] * 4, {}, model(7, memory_gb=16), 2),
        ([RTX_4090] * 4, {}, model(13, resources={"gpu": 1}), 2),
        ([V100] * 4, {}, model(7), 2),  # float32, for want of bfloat16
        ([UNTOLD] * 2, {}, model(1), 2),
        ([DISPLAY, A100, A100], {"CUDA_VISIBLE_DEVICES": "1,2"}, model(7), 2),
        ([DISPLAY, A100, A100], {"CUDA_VISIBLE_DEVICES": "1,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, model(7), 1),
    ],
)
def test_a_model_takes_the_gpus_that_it_needs(machine, cards, variables, studied, gpus):
    machine(*cards, **variables)
    assert Site(local=True).request(studied, 60, attempt=1)["gpu"] == gpus


def test_a_job_that_loads_no_model_asks_for_nothing_of_a_gpu_node():
    resources = {"gres": "gpu:a100:2", "slurm_partition": "gpu", "mem_mb": 99000, "slurm_account": "lab"}
    request = Site(local=False).request(model(72, resources=resources), 240, 1, needs_model=False)
    assert request == {"gpu": 0, "mem_mb": 4000, "runtime": 60, "budget_mb": 0, "servers": 0, "slurm_account": "lab"}


def test_jobs_get_different_gpus_and_a_killed_job_frees_its_own(machine, holder):
    machine(A100, A100, A100, A100, CUDA_VISIBLE_DEVICES="3,1,2")
    first = holder(2)
    assert said(first) == "3,1"
    large = holder(2)
    assert "Waiting for 2 of this machine's 3 GPUs" in said(large)
    small = holder(1)
    assert "2" in (said(small) for _ in range(2))  # It may meet the waiting job's attempt.
    first.kill()
    assert said(large) == "3,1"


@pytest.mark.parametrize("jobs", [[], ["--jobs=8"]])
def test_the_workflow_starts_a_job_for_each_gpu(machine, holder, tiny_folder, tmp_path, jobs):
    machine(A100, A100, A100)
    assert said(holder(3)) == "GPU-0f,GPU-1f,GPU-2f"  # So that the jobs stop where they ask for theirs.
    study = TinyStudy(tmp_path / "study", tiny_folder("llava"), shard_size=1)
    process = study.start("fig_truncation", "--cores=4", *jobs, "--resources", "mem_mb=100000")
    watchdog = subprocess.Popen(["timeout", "600", "grep", "-c", "-m3", "Waiting for 1 of"], stdin=process.stdout)
    try:
        assert watchdog.wait() == 0
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that finds no GPU")
def test_a_job_whose_gpu_torch_cannot_use_stops_and_says_what_to_install(machine, tiny_folder, tmp_path):
    machine(A100)
    said = TinyStudy(tmp_path / "study", tiny_folder("llava")).run("fig_truncation", status=1)
    assert "was given a GPU, and torch" in said and "Install the build" in said
