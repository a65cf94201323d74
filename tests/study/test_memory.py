"""What a model weighs, and what memory a job really has."""

import psutil
import pytest

from oracle import Oracle
from visual_depth import machine as memory
from visual_depth.config.entries import Model
from visual_depth.study.study import StudyModel

GB = 2**30


def test_a_models_parameters_are_counted_from_its_weights(tiny_folder):
    folder = tiny_folder("qwen2_5_vl")
    counted = sum(weight.numel() for weight in Oracle.load(folder).model.parameters())
    assert StudyModel(Model(name="m", source=str(folder))).billions == counted / 1e9


def test_a_guess_for_a_model_that_may_not_be_fetched_is_not_too_small():
    assert 8.3 <= StudyModel(Model(name="m", source="nobody/qwen2.5-vl-7b", layers=28, width=3584)).billions < 10


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": GB,
                "job/memory.current": GB // 2,
                "job/memory.stat": f"inactive_file {GB // 4}",
            },
        ),
        ("4:cpu,memory:/docker/1", {"memory/memory.limit_in_bytes": GB, "memory/memory.usage_in_bytes": GB // 4}),
    ],
)
def test_the_limit_of_a_job_or_a_container_counts(tmp_path, monkeypatch, own, files):
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    assert (memory.total_memory(), memory.available_memory()) == (GB, 3 * GB // 4)


def test_so_does_slurms_where_no_cgroup_enforces_it(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "512")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert memory.available_memory() < memory.total_memory() == GB < psutil.virtual_memory().total
