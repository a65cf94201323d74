import os
import signal

from cluster.toy_study import PATIENCE_SECONDS


def test_requeued_jobs_save_and_resume(study):
    interruptions = {
        "warned": ["scancel", "--signal=USR2"],
        "preempted": ["scancel", "--signal=TERM"],
        "requeued": ["scontrol", "requeue"],
    }
    controller = study.start(*(f"{name}.done" for name in interruptions), "--retries=0")
    jobs = {name: study.await_events(name, "started") for name in interruptions}
    for name, command in interruptions.items():
        study.slurm(*command, jobs[name])
    for name in interruptions:
        assert study.await_events(name, "started", "saved", "resumed") == jobs[name]
    study.release(*interruptions)
    assert controller.wait(PATIENCE_SECONDS) == 0
    assert [study.read(f"{name}.done") for name in interruptions] == ["first"] * 3
    assert study.run(*(f"{name}.done" for name in interruptions), "--dry-run") == 0
    assert "Nothing to be done" in study.read("output")


def test_cancelled_killed_and_worn_out_jobs_are_reported(study):
    controller = study.start("a.done", "b.done", "c.done", "--retries=0", "--submitit-max-requeues=0")
    cancelled, killed, worn_out = (study.await_events(name, "started") for name in "abc")
    (stall := study.folder / "a.stall").touch()
    study.slurm("scancel", "--signal=USR2", cancelled)
    study.slurm("scancel", cancelled)  # while it saves
    stall.unlink()
    study.slurm("scancel", "--batch", "--signal=KILL", killed)
    study.slurm("scancel", "--signal=USR2", worn_out)
    assert controller.wait(PATIENCE_SECONDS) == 1
    output = study.read("output")
    assert f"job {cancelled}, resumable (name=a), ended as CANCELLED. Log: {study.folder}" in output
    assert f"job {killed}, resumable (name=b), ended as " in output
    assert f"job {worn_out}, resumable (name=c), ended as FAILED" in output
    assert study.events("a") == study.events("c") == ["started", "saved"]
    assert not list(study.folder.glob("*.done"))


def test_ctrl_c_spares_another_run_in_the_same_folder(study):
    other = study.start("other.done", "--retries=0")
    study.await_events("other", "started")
    interrupted = study.start("mine.done")
    job = study.await_events("mine", "started")
    os.killpg(interrupted.pid, signal.SIGINT)
    assert interrupted.wait(PATIENCE_SECONDS) == 1
    assert study.state(job) == "CANCELLED"
    assert study.events("mine") == ["started", "saved"]
    study.release("other")
    assert other.wait(PATIENCE_SECONDS) == 0
    assert study.events("other") == ["started", "finished"]
