"""Jobs that wait, and how often we trouble SLURM meanwhile."""

import re
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from cluster.toy_study import PATIENCE_SECONDS
from snakemake_executor_plugin_submitit import slurm, waiting
from snakemake_executor_plugin_submitit.options import ExecutorSettings, submitit_parameters
from snakemake_executor_plugin_submitit.submission import Submission

SMALL = ("--submitit-partition=small", "--submitit-hopeless-seconds=2")


def test_a_job_with_too_many_cpus_ends_the_run_and_the_advice_cures_it(study):
    memory = ("--resources", "mem_mb=100")
    assert study.run("cpu.threads", "held.done", *SMALL, *memory) == 1
    assert re.search(
        r"threads \(name=cpu\), can never start in partition small \(PartitionConfig\)\. "
        r"It asks for 12 CPUs, and the most on offer is 2\. Ask for fewer CPUs, with --max-threads",
        study.read("output"),
    )
    assert [study.state(*study.await_submissions(name)) for name in ("cpu", "held")] == ["CANCELLED"] * 2
    assert study.run("cpu.threads", *SMALL, *memory, "--max-threads=2") == 0
    assert int(study.read("cpu.threads")) <= 2


def test_a_retry_that_outgrows_the_nodes_fails_alone_and_long_waits_are_reported(study):
    controller = study.start("failing", "held.done", *SMALL, "--retries=1", "--submitit-report-seconds=2")
    study.wait_until(lambda: "can never start" in study.read("output"))
    assert re.search(r"\(MaxMemPerLimit\)\. It asks for 1 CPUs, 200 MB.* less `mem_mb`", study.read("output"))
    (held,) = study.await_submissions("held")
    study.wait_until(lambda: f"Still queued: 1 for JobHeldUser. SLURM job {held}, resumable" in study.read("output"))
    assert study.state(held) == "PENDING"
    study.slurm("scancel", held)
    study.slurm("scancel", study.await_submissions("held", 2)[1])
    assert controller.wait(PATIENCE_SECONDS) == 1


def test_by_default_submissions_are_spaced_and_do_not_hasten_the_polling(study):
    for program in ("sbatch", "squeue"):
        study.shim(program, f"date +%s.%N >>{program}.times")
    names = [f"held{number}" for number in range(3)]
    study.start(*(f"{name}.done" for name in names), brisk=False)
    for name in names:
        study.await_submissions(name)
    for program, least_seconds in (("sbatch", 1), ("squeue", 30)):
        times = map(float, study.read(f"{program}.times").split())
        assert all(later - earlier >= least_seconds for earlier, later in pairwise(times))


@pytest.mark.parametrize(
    ("reason", "partition", "resources", "advice"),
    [
        ("PartitionTimeLimit", "short", {"runtime": 91}, "91 minutes, and the most on offer is 90. Ask for a shorter"),
        ("PartitionTimeLimit", "short,long", {"runtime": 3000}, "3000 minutes, and the most on offer is 2880"),
        ("PartitionTimeLimit", "short,long", {"runtime": 91}, None),
        ("PartitionConfig", "long", {"gpu": 7}, "7 GPUs, and the most on offer is 6. Ask for fewer GPUs"),
        ("PartitionConfig", "short", {"mem_mb_per_cpu": 9000}, "18000 MB, and the most on offer is 16000"),
        ("BadConstraints", "long", {}, "`constraint`"),
        ("QOSMaxWallDurationPerJobLimit", "long", {}, "`runtime`"),
        ("AssocMaxCpuPerJobLimit", "long", {}, "--max-threads"),
        ("QOSMaxMemoryPerNode", "long", {}, "`mem_mb`"),
        ("QOSMinGRES", "long", {}, "this few GPUs"),
        ("Job's account not permitted to use this partition (long allows a not b)", "long", {}, "`slurm_account`"),
        ("QOSMaxGRESPerUser", "long", {}, None),
        ("AssocGrpCpuLimit", "long", {}, None),
        ("PartitionDown", "long", {}, None),
        ("ReqNodeNotAvail, Reserved for maintenance", "long", {}, None),
        ("Resources", "long", {}, None),
    ],
)
def test_only_reasons_that_cannot_pass_are_hopeless(monkeypatch, reason, partition, resources, advice):
    sinfo = "short*|8|UNLIMITED|16000|1:30:00|(null)\nlong|64|32|512000|2-00:00:00|gpu:a100:4(S:0,1),gpu:2080:2,tmp:9"
    monkeypatch.setattr(slurm, "_call", lambda *_: sinfo)
    monkeypatch.setattr(slurm, "node_kinds", slurm.node_kinds.__wrapped__)
    job = SimpleNamespace(name="rule", get_target_spec=list)
    parameters = submitit_parameters(resources, 2, ExecutorSettings())
    submission = Submission(job, external_jobid="1", name="rule", folder=Path(), parameters=parameters)
    entry = slurm.QueueEntry("1", "PENDING", partition, "", reason, "rule")
    submission.observe(entry)
    assert waiting.why_hopeless(submission, entry, patience_seconds=60) is None
    message = waiting.why_hopeless(submission, entry, patience_seconds=0)
    assert advice in message if advice else message is None
