import re
from pathlib import Path

from cluster.toy_study import PATIENCE_SECONDS


def test_resources_reach_slurm(study):
    with (study.package / "slurm/config.yaml").open("a") as profile:
        profile.write(
            "submitit-gpu-partition: gpu\n"
            "set-resources:\n"
            "  resumable:\n"
            "    {slurm_partition: gpu, slurm_account: lab, runtime: 90, mem_mb: 321, cpus_per_task: 3,\n"
            "     qos: high,\n"
            """     gres: "gpu:2", constraint: fast, slurm_extra: "'--comment=\\"a b\\" --nice=7'"}\n"""
        )
    study.release("named")
    assert study.run("gpu.threads", "cpu.threads", "named.done") == 0
    gpu, cpu, named = (
        set(study.slurm("scontrol", "show", "job", job).split())
        for name in ("gpu", "cpu", "named")
        for job in re.findall(rf"name={name}\) as SLURM job (\d+)", study.read("output"))
    )
    assert {"Partition=gpu", "TresPerNode=gres:gpu:1", "CPUs/Task=12", "TimeLimit=01:00:00"} <= gpu
    assert "Partition=main" in cpu
    assert not any("gres" in field for field in cpu)
    assert {"Partition=gpu", "Account=lab", "TimeLimit=01:30:00", "MinMemoryNode=321M"} <= named
    assert {"CPUs/Task=3", "TresPerNode=gres:gpu:2", "Features=fast", "Comment=a", "Nice=7"} <= named
    assert study.read("named.done") == "first"
    # A cluster without accounting does not show a job's QOS.
    assert sum("--qos=high" in script.read_text() for script in study.folder.rglob("*_submission.sh")) == 1


def test_a_failing_job_is_reported_and_retried_with_more_memory(study):
    assert study.run("failing") == 1
    logs = re.findall(r"failing, ended as FAILED\. Log: (.+)", study.read("output"))
    memory = [re.search(r"no luck with (\d+) MB", Path(log).read_text())[1] for log in logs]
    assert memory == ["100", "200", "300"]


def test_a_refused_request_fails_with_the_reason(study):
    assert study.run("cpu.threads", "--submitit-partition=nowhere", "--retries=0") == 1
    assert re.search(r"did not accept threads \(name=cpu\): .*invalid partition", study.read("output"))
    assert "trying again" not in study.read("output")
    assert study.run("cpu.threads", "--retries=0", "--set-resources", "threads:mem_mb=300000") == 1
    assert "300000 MB, and the most on offer is 256000. Ask for less `mem_mb`" in study.read("output")


def test_passing_failures_of_sbatch_and_squeue_leave_one_writer(study):
    timeout = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1"
    study.shim("sbatch", f'if ((call == 1)); then exit 1; elif ((call == 2)); then $real "$@" >stray; {timeout}; fi')
    study.shim("squeue", f"if ((call % 2)); then {timeout}; fi")
    controller = study.start("a.done", "--retries=0")
    study.await_events("a", "started")
    study.wait_until(lambda: study.state(study.read("stray").split()[-1]) == "CANCELLED")
    study.release("a")
    assert controller.wait(PATIENCE_SECONDS) == 0
    assert study.events("a") == ["started", "finished"]


def test_jobs_that_slurm_has_forgotten_are_judged_by_their_results(study):
    study.shim("squeue", '$real "$@" | grep -v -e COMPLETED -e FAILED; exit 0')
    assert study.run("cpu.threads", "failing", "--retries=0") == 1
    assert (study.folder / "cpu.threads").exists()
    assert re.findall(r"job \d+, (\w+).* ended as (\w+)", study.read("output")) == [("failing", "UNKNOWN")]
