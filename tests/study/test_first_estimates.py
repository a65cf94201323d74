"""What `plan` says before it has timed a study's own requests."""

from pathlib import Path

import pytest

from in_process import jobs_of
from visual_depth.workflow.expected_time import expected_time
from visual_depth.workflow.gpu_hours import gpu_hours
from visual_depth.workflow.work import WorkLeft


def test_gpu_hours_follow_the_samples_and_the_gpus_and_need_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def hours(limit, **more):
        model = {"name": "m", "source": "absent/model", "layers": 32, "billions": 7, **more}
        data = {"name": "d", "format": "chartqa", "limit": limit, "stages": ["truncation"]}
        config = {"models": [model], "datasets": [data], "results": str(tmp_path)}
        return gpu_hours(WorkLeft(jobs_of(config), tmp_path))

    assert hours(640)["truncation"] == pytest.approx(10 * hours(64)["truncation"])
    assert hours(64, resources={"gpu": 3})["truncation"] == pytest.approx(3 * hours(64)["truncation"])
    assert hours(64, device="cpu") == {}


def test_a_first_estimate_comes_before_the_timing_and_not_once_that_is_kept(copied, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def estimates():
        left = WorkLeft(jobs_of(copied.config | {"results": "fresh"}), Path("scratch"))
        return [line.split(",")[0][:13] for line in expected_time(left) if line.startswith(("A first", "Expected"))]

    assert estimates() == ["A first estim", "Expected time"]
    assert estimates() == ["Expected time"]
