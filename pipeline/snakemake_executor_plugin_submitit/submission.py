"""Tracks a Snakemake job in SLURM's queue, and adopts a dead run's jobs where they do this run's work."""

import hashlib
import json
import pickle
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.jobs import JobExecutorInterface

from snakemake_executor_plugin_submitit import slurm
from snakemake_executor_plugin_submitit.runs import Run

if TYPE_CHECKING:
    from submitit.core.utils import JobPaths

# A login node should not read gigabytes of activations: a larger input is known by its size and time.
LARGEST_READ_BYTES = 64 * 2**20


@dataclass(kw_only=True)
class Submission(SubmittedJobInfo):
    external_jobid: str
    name: str
    folder: Path
    parameters: dict[str, Any]
    state: str = "PENDING"
    state_since: float = field(default_factory=time.monotonic)
    reason: str = ""
    reason_since: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return f"SLURM job {self.external_jobid}, {describe(self.job)}"

    @property
    def paths(self) -> "JobPaths":
        from submitit.core.utils import JobPaths

        return JobPaths(self.folder, self.external_jobid)

    def observe(self, entry: slurm.QueueEntry) -> None:
        if entry.state != self.state:
            self.state, self.state_since = entry.state, time.monotonic()
        if entry.reason != self.reason:
            self.reason, self.reason_since = entry.reason, time.monotonic()

    def state_after_leaving(self) -> str:
        """Returns the final state of a job that has left the queue, as each does some minutes after its end."""
        with suppress(FileNotFoundError):
            outcome, _ = pickle.loads(self.paths.result_pickle.read_bytes())
            if outcome == "success":
                return "COMPLETED"
        return slurm.recorded_state(self.external_jobid) or f"UNKNOWN (last seen {self.state})"


def describe(job: JobExecutorInterface) -> str:
    wildcards = [f"{name}={value}" for spec in job.get_target_spec() for name, value in spec.wildcards_dict.items()]
    return f"{job.name} ({', '.join(wildcards)})" if wildcards else job.name


def leave_record(submission: Submission) -> None:
    """Writes what a later run must know to adopt this job."""
    job: Any = submission.job
    if job.is_group():
        return
    record = {"work": _work(job), "attempt": job.attempt, "parameters": submission.parameters}
    path = _record_path(submission.folder, submission.external_jobid)
    path.with_suffix(".new").write_text(json.dumps(record))
    path.with_suffix(".new").rename(path)


def remove_record(submission: Submission) -> None:
    _record_path(submission.folder, submission.external_jobid).unlink(missing_ok=True)


def adopt(run: Run, ready_jobs: Iterable[Any], parameters_of: Callable[[Any], dict[str, Any]]) -> dict[Any, Submission]:
    """Returns the run's SLURM jobs that do the work of some of these Snakemake jobs, by Snakemake job."""
    wanted = {_work(job): job for job in ready_jobs if not job.is_group() and not job.is_local}
    adopted = {}
    for entry in run.jobs():
        path = _record_path(run.folder, entry.id)
        # A job that is completing may have been cancelled.
        if entry.state == "COMPLETING" or not path.exists():
            continue
        record = json.loads(path.read_text())
        if not (job := wanted.pop(record["work"], None)):
            continue
        first_attempt, job.attempt = job.attempt, record["attempt"]
        # Other resources are no reason to stop a job that runs, but may be the fix for one that waits.
        if entry.state == "PENDING" and parameters_of(job) != record["parameters"]:
            job.attempt = first_attempt
            continue
        adopted[job] = Submission(
            job, external_jobid=entry.id, name=entry.name, folder=run.folder, parameters=record["parameters"]
        )
    return adopted


def _record_path(folder: Path, job_id: str) -> Path:
    return folder / f"{job_id}_work.json"


def _work(job: Any) -> str:
    """Returns a digest of all that decides a job's outputs."""
    facts = [
        [sys.executable, str(job.dag.workflow.main_snakefile)],
        [job.rule.name, job.rule.shellcmd, sorted(job.wildcards_dict.items())],
        [list(job.params.keys()), list(job.params)],
        [str(path) for path in job.output],
        [(str(path), _content(Path(path))) for path in job.input],
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _content(path: Path) -> str:
    status = path.stat()
    if path.is_file() and status.st_size <= LARGEST_READ_BYTES:
        return _digest(path, status.st_size, status.st_mtime_ns)
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


@cache
def _digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
